"""Makes an engine's parts and connects them. Only this file sees all of `AsyncEngineArgs`."""

import logging
import math
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from prometheus_client import CollectorRegistry

from asyncllm.checkpoints.hub_access import HubAccess
from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.config.generation_overrides import read_overrides
from asyncllm.config.quantization import check_agreement
from asyncllm.config.speculative import DraftSettings
from asyncllm.connectors.formats.sealed import SealedFormat
from asyncllm.connectors.objects import ObjectFormat
from asyncllm.connectors.registry import display_name
from asyncllm.connectors.secret import VARIABLE as SECRET_VARIABLE
from asyncllm.connectors.secret import Secret
from asyncllm.connectors.sizes import format_size
from asyncllm.connectors.store import ChunkSpec
from asyncllm.connectors.tiers.copier import ChunkCopier
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.adapter_loader import AdapterLoader
from asyncllm.engine.core import EngineCore
from asyncllm.engine.generation_defaults import GenerationDefaults, choose_defaults
from asyncllm.engine.headroom import STATES, Headroom
from asyncllm.engine.loop import EngineLoop
from asyncllm.engine.metrics.collector import CacheInfo, MetricsCollector
from asyncllm.engine.metrics.recorder import MetricsRecorder
from asyncllm.engine.offload.kv_offload import KVOffload, OffloadSettings
from asyncllm.engine.offload.race import RaceRules, grace_seconds
from asyncllm.engine.request_tracker import GuideTable, RequestTracker
from asyncllm.engine.requests.factory import RequestFactory
from asyncllm.engine.requests.input_checker import InputChecker
from asyncllm.engine.scheduling.cost_model import StepCostModel
from asyncllm.engine.scheduling.draft_model_proposer import DraftModelProposer
from asyncllm.engine.scheduling.grammar_proposer import GrammarProposer
from asyncllm.engine.scheduling.ngram_proposer import NgramProposer
from asyncllm.engine.scheduling.scheduler import Scheduler
from asyncllm.engine.scheduling.speculation import LONGEST_DRAFT, Proposer, Speculator
from asyncllm.engine.shutdown import Shutdown
from asyncllm.engine.tuning import Tuning
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.kvcache.groups.manager import CacheManager
from asyncllm.kvcache.groups.recurrent.manager import HybridManager
from asyncllm.kvcache.groups.recurrent.policy import SnapshotPolicy
from asyncllm.kvcache.paged import PagedKV
from asyncllm.kvcache.spans import SpanGrid
from asyncllm.lora.registry import AdapterRegistry
from asyncllm.lora.stacks import AdapterStacks
from asyncllm.lora.targets import Targets
from asyncllm.models.config import ModelConfig
from asyncllm.models.cost import ModelCost
from asyncllm.models.decoder import Decoder
from asyncllm.models.draft import check_architectures, check_tokenizers
from asyncllm.models.loader import Loader
from asyncllm.models.spec import ModelSpec
from asyncllm.models.stored import GgufModel, StoredModel, find_model, find_tokenizer
from asyncllm.ops.backend import Ops
from asyncllm.ops.batch import StepLimits
from asyncllm.ops.formats import scaled_kv
from asyncllm.ops.formats.plain import PLAIN
from asyncllm.ops.host import Memory
from asyncllm.ops.profile import DeviceProfile
from asyncllm.ops.select import select_device, select_ops
from asyncllm.structured.guides import Guides
from asyncllm.text.prompt_encoder import PromptEncoder
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import StartupError, VLLMValidationError
from asyncllm.worker import memory, quantization, startup
from asyncllm.worker.executor import ThreadExecutor
from asyncllm.worker.logits_processors import MaskSource
from asyncllm.worker.runner import Runner

logger = logging.getLogger(__name__)


class Engine(NamedTuple):
    """The parts that `AsyncLLM` calls."""

    config: ModelConfig
    kv_layout: PoolLayout
    generation_defaults: dict[str, Any]
    exact: bool
    checker: InputChecker
    guides: Guides
    requests: RequestFactory
    core: EngineCore
    adapters: AdapterRegistry | None
    offload: KVOffload | None
    metrics: CollectorRegistry
    shutdown: Shutdown


class _Draft(NamedTuple):
    """A draft model before its weights are read."""

    settings: DraftSettings
    stored: StoredModel
    spec: ModelSpec


class _Loaded(NamedTuple):
    model: Decoder
    loader: Loader
    weights: str  # their format, for the log
    kv_digest: str  # covers all that shapes the KV besides the tokens; empty without a store


class _Worker(NamedTuple):
    executor: ThreadExecutor
    kv: PagedKV
    limits: StepLimits
    adapter_targets: Targets | None
    kv_digest: str
    draft_digest: str  # likewise, for a draft model's KV
    has_head: bool
    profile: DeviceProfile
    cost: ModelCost


def build_engine(args: AsyncEngineArgs, tuning: Tuning) -> Engine:
    """`args` must have passed their `check`. Whatever else can be refused is refused before the weights are read."""
    rules = RaceRules(args.kv_chunk_size, args.block_size, grace_seconds(), tuning.first_step_rows)
    access = HubAccess(args.download_dir, args.hf_token)
    read_settings = partial(_read_settings, args, access)
    stored = find_model(args.model, args.revision, args.load_format, check=read_settings, access=access)
    config, (defaults, max_new_tokens, suppressed), tokenizer = read_settings(stored)
    draft = _find_draft(args, args.draft, access, config, tokenizer) if args.draft else None
    ends = {*config.eos_token_ids, tokenizer.eos_token_id}
    eos_token_ids = [token for token in ends if token is not None and 0 <= token < config.vocab_size]

    spec, guide_table = ModelSpec(config), GuideTable()
    with startup.explained_failures(args.enable_lora), ExitStack() as on_failure:
        ops = _select_ops(args, config)
        on_failure.callback(ops.close)
        worker = _build_worker(args, tuning, stored, spec, draft, ops, guide_table.mask)
        on_failure.callback(worker.executor.stop)
        adapters = _build_adapter_registry(args, worker.adapter_targets) if worker.adapter_targets else None
        on_failure.pop_all()
    executor, limits = worker.executor, worker.limits

    # The core is made of parts that need the loop, so the loop must come first. Its lambdas find `core` later.
    loop = EngineLoop(lambda: core.turn(), lambda: core.fail_all(), tuning.backstop_seconds)
    blocks, layout = BlockPool(worker.kv.num_blocks), worker.kv.layout
    cache = _build_cache(args, blocks, layout, eos_token_ids)
    kv_tokens = cache.longest_sequence(limits.context)
    if layout.state_blocks:
        _log_states(args, layout, blocks.num_blocks, min(kv_tokens, limits.context))
    _log_windows(layout, min(kv_tokens, limits.context))
    cost_model = StepCostModel(worker.cost, worker.profile)
    recorder = MetricsRecorder(limits.context, [display_name(url) for url in args.kv_stores])
    offload = _build_offload(args, tuning, rules, worker, cache, loop, cost_model, recorder) if args.kv_stores else None
    drafter, draft_model, grammars = _build_drafter(args, tuning, cost_model, offload) if ops.exact else (None,) * 3
    scheduler = Scheduler(
        limits,
        cache,
        prefix_caching=args.enable_prefix_caching,
        chunked_prefill=args.enable_chunked_prefill,
        offload=offload,
        prefill_limiter=cost_model,
        drafter=drafter,
        draft_model=draft_model,
        lookahead=grammars,
    )
    adapter_loader = AdapterLoader(adapters, executor, loop) if adapters else None
    tracker = RequestTracker(scheduler, recorder, guide_table, adapter_loader, args.max_loras if adapters else 0)
    headroom = _build_headroom(args, tuning, worker, cache)
    profiler = executor.runner.profiler
    core = EngineCore(loop, scheduler, tracker, executor, cost_model, headroom, recorder, profiler, draft_model)

    whole_blocks = blocks.num_blocks // len(layout.groups)
    cache_info = CacheInfo(
        args.block_size, args.kv_cache_dtype, whole_blocks, args.enable_prefix_caching, args.gpu_memory_utilization
    )
    tier_stats = [tier.stats for tier in offload.tiers] if offload else []
    metrics = CollectorRegistry(auto_describe=False)
    name = args.served_model_names[0]
    metrics.register(MetricsCollector(name, cache_info, recorder, loop, scheduler, tracker.slots, ops, tier_stats))

    encoder = PromptEncoder(tokenizer, limits.context)
    checker = InputChecker(
        *(encoder, config.vocab_size, args.max_logprobs, eos_token_ids, kv_tokens, worker.has_head, max_new_tokens),
        has_state=layout.state_blocks > 0,
    )
    guides = Guides(tokenizer, config.vocab_size, eos_token_ids, loop.wake_from_thread, tuning.sandbox)
    by_priority = args.scheduling_policy == "priority"
    requests = RequestFactory(tokenizer, limits.block_size, eos_token_ids, suppressed, args.seed, by_priority)
    shutdown = Shutdown(loop, offload, [part.close for part in (guides, adapters, headroom, executor) if part])
    return Engine(
        config, layout, defaults, ops.exact, checker, guides, requests, core, adapters, offload, metrics, shutdown
    )


def _read_settings(
    args: AsyncEngineArgs, access: HubAccess, stored: StoredModel
) -> tuple[ModelConfig, GenerationDefaults, Tokenizer]:
    """Reads all but the weights, so it can refuse a model before those are downloaded."""
    source = args.generation_config
    config = stored.read_config(generation_folder=None if source in ("auto", "vllm") else Path(source))
    defaults = choose_defaults(config, source, read_overrides(args.override_generation_config))
    startup.choose_context(args.max_model_len, config)
    _check_quantization(args.quantization, args, stored)
    if args.kv_share_with_vllm and (config.latent or config.reorders_keys):
        raise StartupError(
            f"can't share KV with vLLM for {config.family.model_type} models, whose KV it lays out in another way: "
            "leave out kv_share_with_vllm"
        )
    if args.tokenizer or args.tokenizer_revision:
        stored = find_tokenizer(args.tokenizer or args.model, args.tokenizer_revision, access)
    return config, defaults, stored.load_tokenizer(args.chat_template)


def _find_draft(
    args: AsyncEngineArgs, settings: DraftSettings, access: HubAccess, target: ModelConfig, tokenizer: Tokenizer
) -> _Draft:
    def check(stored: StoredModel) -> ModelConfig:
        config = stored.read_config()
        check_architectures(config, target, startup.choose_context(args.max_model_len, target))
        check_tokenizers(stored.load_tokenizer(), tokenizer)
        _check_quantization(settings.quantization, args, stored)
        return config

    load_format = "dummy" if args.load_format == "dummy" else "auto"
    with startup.about_draft_model(settings.model):
        stored = find_model(settings.model, settings.revision, load_format, check=check, access=access)
        return _Draft(settings, stored, ModelSpec(check(stored)))


def _check_quantization(name: str | None, args: AsyncEngineArgs, model: StoredModel) -> None:
    stored = model.read_quantization()
    is_its_container = name == "gguf" and isinstance(model, GgufModel)  # whose weights may be floats
    check_agreement(None if is_its_container else name, stored, args.kv_share_with_vllm)
    if stored and args.load_format == "dummy":
        raise StartupError(f"load_format dummy makes floats, but the checkpoint is {stored}: name its float model")


def _check_sharing(args: AsyncEngineArgs, layout: PoolLayout) -> None:
    if args.kv_share_with_vllm and layout.state_blocks:
        raise StartupError(
            "can't share KV with vLLM for a model with recurrent layers, whose state it stores in another way: "
            "leave out kv_share_with_vllm"
        )
    if args.kv_share_with_vllm and not layout.is_uniform:
        raise StartupError(
            "can't share KV with vLLM for a model whose layers differ in their KV's shape, or read each other's KV: "
            "leave out kv_share_with_vllm"
        )


def _build_cache(args: AsyncEngineArgs, blocks: BlockPool, layout: PoolLayout, end_tokens: list[int]) -> CacheManager:
    retentions = layout.retentions(args.kv_chunk_size if args.kv_stores else 0)
    if not layout.state_blocks:
        return CacheManager(blocks, retentions)
    # Without a store, the chunk size need not be a multiple of the block size.
    grid = SpanGrid(math.lcm(args.kv_chunk_size, layout.block_size), layout.block_size)
    return HybridManager(blocks, retentions, layout.state_blocks, SnapshotPolicy(grid, layout.state_blocks, end_tokens))


def _log_states(args: AsyncEngineArgs, layout: PoolLayout, pool_blocks: int, longest: int) -> None:
    blocks = layout.state_blocks
    logger.info(
        "Each running sequence and each snapshot takes %s of the pool for its recurrent state, as much as %d tokens. "
        "So the pool holds at most %d at once, and a sequence may have %d tokens",
        *(format_size(blocks * layout.block_bytes), blocks * layout.block_size, pool_blocks // (blocks + 1), longest),
    )
    longest_hit = max(pool_blocks - 2 * blocks, 0) * layout.block_size
    if (args.enable_prefix_caching or args.kv_stores) and longest_hit < longest // 2:
        logger.warning(
            "%s get a cache hit, since the pool has no room for a snapshot beside its own state and KV: "
            "raise --kv-cache-memory-bytes to %d or more",
            f"No prompt of more than {longest_hit} tokens can" if longest_hit else "No prompt can",
            (2 * blocks + -(-longest // layout.block_size)) * layout.block_bytes,
        )


def _log_windows(layout: PoolLayout, longest: int) -> None:
    if layers := sum(len(group.layers) for group in layout.groups[: layout.target_groups.stop] if group.window):
        logger.info(
            "%d of the %d layers with KV free it as it leaves their window, so a sequence may have %d tokens",
            *(layers, len(layout.whole.layers), longest),
        )


def _select_ops(args: AsyncEngineArgs, config: ModelConfig) -> Ops:
    device = select_device(args.device)
    dtype, graphs = startup.choose_dtype(args.dtype, config, device), not args.enforce_eager
    return select_ops(args.backend, device, dtype, exact=args.exact, graphs=graphs)


def _build_worker(
    args: AsyncEngineArgs,
    tuning: Tuning,
    stored: StoredModel,
    spec: ModelSpec,
    draft: _Draft | None,
    ops: Ops,
    masks: MaskSource,
) -> _Worker:
    config = spec.config
    limits = startup.step_limits(
        startup.choose_context(args.max_model_len, config),
        args.block_size,
        ops.profile().step_rows,
        rows=args.max_num_batched_tokens,
        sequences=args.max_num_seqs,
        chunked=args.enable_chunked_prefill,
    )
    kv_dtype = startup.choose_kv_dtype(args.kv_cache_dtype, ops.dtype)
    layout, before_loading = spec.kv_layout(limits.block_size, kv_dtype, draft.spec if draft else None), ops.memory()
    _check_sharing(args, layout)
    memory.check_pool_size(args.num_gpu_blocks_override, args.kv_cache_memory_bytes, layout)
    model, loader, weights, kv_digest = _load_model(args, stored, spec, args.quantization, ops, limits, kv_dtype)
    draft_model, draft_digest = _load_draft(args, draft, ops, limits, kv_dtype) if draft else (None, "")
    # The adapters' slots are made before the KV pool is sized, since the pool gets the memory that is left.
    stacks = None
    if args.enable_lora:
        stacks = AdapterStacks(model, loader, args.max_loras, args.max_lora_rank, limits.rows, args.lora_target_modules)

    logger.info("Warming up")

    make_runner = partial(Runner, model, stacks, draft_model=draft_model)

    def peak() -> Memory:
        trial = ThreadExecutor(ops, partial(make_runner, PagedKV(ops, layout, 1), limits))
        return memory.memory_after_largest_step(trial, ops, limits)

    pool = memory.PoolSettings(
        args.num_gpu_blocks_override,
        args.kv_cache_memory_bytes,
        args.gpu_memory_utilization,
        chunk_tokens=args.kv_chunk_size if args.kv_stores else 0,
        adapter_bytes=stacks.nbytes if stacks else 0,
    )
    whole_blocks = memory.count_blocks(pool, ops, layout, before_loading, peak)
    memory.check_state_fits(layout, whole_blocks)
    kv = PagedKV(ops, layout, whole_blocks * len(layout.groups))
    seconds = tuning.profile_seconds if args.profile else None
    executor = ThreadExecutor(ops, partial(make_runner, kv, limits, masks=masks, profile_seconds=seconds))
    # The experts have most of the arithmetic, or else the MLPs do.
    main_format = (list(loader.stacked_modules) or model.layers[0].feed_forward.matrices)[-1].segments[0].format
    kv_tokens = whole_blocks * limits.block_size
    logger.info(
        "Loaded on %s (%s back end, %s%s%s): the weights take %.2f GiB, and the KV pool %.2f GiB for %d tokens",
        *(ops.device, ops.name, weights),
        *(f", {args.kv_cache_dtype} KV" * (kv_dtype != ops.dtype), ", exact" * ops.exact),
        *(loader.weight_bytes / memory.GIB, kv_tokens * layout.padded_token_bytes / memory.GIB, kv_tokens),
    )
    targets = stacks.targets if stacks else None
    cost = spec.cost._replace(expert_weight_size=loader.stacked_weight_size)
    cost = cost._replace(state_size=layout.state_bytes * cost.weight_reads(math.inf) / loader.weight_bytes)
    return _Worker(
        executor, kv, limits, targets, kv_digest, draft_digest, model.has_head, ops.profile(main_format), cost
    )


def _load_model(
    args: AsyncEngineArgs,
    stored: StoredModel,
    spec: ModelSpec,
    quantization_name: str | None,
    ops: Ops,
    limits: StepLimits,
    kv_dtype: torch.dtype,
) -> _Loaded:
    config = spec.config
    for shape in spec.kv_layout(limits.block_size, kv_dtype).shapes:
        ops.prepare(shape, config.heads, beyond_llama=args.enable_lora or not config.is_plain_llama)
    source = startup.open_weights(args.load_format, stored, args.seed or 0, ops.device)
    source, float_format = quantization.apply_flag(quantization_name, source, spec, ops)
    memory.check_weights_fit(
        ops, source.quantized_bytes or memory.estimate_weight_bytes(spec.matrix_elements, float_format)
    )

    rounding = f"{ops.dtype}{float_format.kv_identity}{scaled_kv.kv_identity(kv_dtype)}"
    identity = config.describe_kv(limits.context) + rounding.encode()
    digest = xxhash.xxh3_128(identity) if args.kv_stores else None
    with startup.progress_bar(spec.matrix_elements) as advance:
        loader = Loader(source, ops, limits.context, digest, advance, format_of=lambda module: float_format.name)
        model = Decoder(spec, loader)
    weights = source.quantization or (str(ops.dtype) if float_format.name == PLAIN else float_format.name)
    return _Loaded(model, loader, weights.removeprefix("torch."), digest.hexdigest() if digest else "")


def _load_draft(
    args: AsyncEngineArgs, draft: _Draft, ops: Ops, limits: StepLimits, kv_dtype: torch.dtype
) -> tuple[Decoder, str]:
    """Returns the model and its KV digest. Rounding its weights may cost a guess, but changes no answer."""
    name, quantization_name = draft.settings.model, draft.settings.quantization or quantization.fastest(ops)
    with startup.about_draft_model(name):
        loaded = _load_model(args, draft.stored, draft.spec, quantization_name, ops, limits, kv_dtype)
        if not loaded.model.has_head:
            raise StartupError("it is an embedding model, with no head to guess tokens with")
    gibibytes = loaded.loader.weight_bytes / memory.GIB
    logger.info("The draft model is %s (%s), whose weights take %.2f GiB", name, loaded.weights, gibibytes)
    return loaded.model, loaded.kv_digest


def _build_drafter(
    args: AsyncEngineArgs, tuning: Tuning, cost_model: StepCostModel, offload: KVOffload | None
) -> tuple[Speculator | None, DraftModelProposer | None, GrammarProposer | None]:
    """Only for an exact engine: in any other, a draft's extra rows would change the answer's bits."""
    if not args.speculation:
        return None, None, None
    quotes, slowdown, draft_model = NgramProposer(), cost_model.draft_slowdown, None
    grammars = GrammarProposer(slowdown)
    proposers: list[Proposer] = [quotes, grammars]
    if settings := args.draft:
        most = min(settings.most_tokens or LONGEST_DRAFT, LONGEST_DRAFT)
        on_dropped = offload.drop_draft if offload else lambda: None
        draft_model = DraftModelProposer(slowdown, quotes, args.block_size, most, on_dropped, tuning.slow_draft_share)
        proposers.append(draft_model)
    return Speculator(slowdown, proposers), draft_model, grammars


def _build_adapter_registry(args: AsyncEngineArgs, targets: Targets) -> AdapterRegistry:
    registry = AdapterRegistry(targets, args.max_cpu_loras or args.max_loras, args.served_model_names)
    try:
        for request in args.lora_requests:
            registry.add_at_start(request)
    except VLLMValidationError as error:
        registry.close()
        raise StartupError(str(error)) from error
    return registry


def _build_headroom(args: AsyncEngineArgs, tuning: Tuning, worker: _Worker, cache: CacheManager) -> Headroom:
    loads = args.kv_stores and args.kv_role != "kv_producer"
    blocks = (cache.most_blocks(worker.limits.context) if loads else 0) + STATES * worker.kv.layout.state_blocks
    headroom = Headroom(worker.kv, cache.pool, blocks, tuning.headroom_idle_seconds)
    headroom.fill()
    return headroom


def _build_offload(
    args: AsyncEngineArgs,
    tuning: Tuning,
    rules: RaceRules,
    worker: _Worker,
    cache: CacheManager,
    loop: EngineLoop,
    cost_model: StepCostModel,
    recorder: MetricsRecorder,
) -> KVOffload:
    object_format = _choose_format(args, worker)
    tiers = {_open_tier(url, args, tuning, object_format, recorder): url for url in args.kv_stores}
    reads, writes = args.kv_role != "kv_producer", args.kv_role != "kv_consumer"
    settings = OffloadSettings(rules, reads, writes, tuning.hedge_share, tuning.idle_buffer_seconds)
    copier = ChunkCopier(object_format, worker.kv, tuning.tier.parallel_calls)
    offload = KVOffload(settings, object_format, tiers, copier, cache.pool, loop, lambda: cost_model.token_seconds)
    offload.start()
    return offload


def _choose_format(args: AsyncEngineArgs, worker: _Worker) -> ObjectFormat:
    layout = worker.kv.layout
    shape = layout.whole.chunk_shape(args.kv_chunk_size)
    spec = ChunkSpec(worker.kv_digest, str(layout.dtype).removeprefix("torch."), shape)
    draft = None
    if layout.draft_whole:
        draft = ChunkSpec(worker.draft_digest, spec.dtype, layout.draft_whole.chunk_shape(args.kv_chunk_size))
    if secret := Secret.from_environment():
        from asyncllm.connectors.formats.encrypted import EncryptedFormat

        logger.info("Stored KV is encrypted, since %s is set", SECRET_VARIABLE)
        return EncryptedFormat(spec, args.served_model_names[0], secret, draft)
    if not args.kv_share_with_vllm:
        return SealedFormat(spec, args.served_model_names[0], draft)
    from asyncllm.connectors.formats.vllm import VllmFormat

    logger.warning(
        "Sharing KV with vLLM: chunks have no checksum and their keys no digest of the weights, so whatever is "
        "stored under the model name %r is taken on trust",
        name := os.fspath(args.model),
    )
    return VllmFormat(spec, name, args.kv_hash_algorithm)


def _open_tier(
    url: str, args: AsyncEngineArgs, tuning: Tuning, object_format: ObjectFormat, recorder: MetricsRecorder
) -> Tier:
    name = display_name(url)
    budget = (args.kv_write_budget_bytes or tuning.lm_write_budget_bytes) if name.startswith("lm://") else None
    time_call = partial(recorder.record_store_call, name)
    return Tier(name, object_format.source(url), object_format.chunk_bytes, budget, tuning.tier, time_call)
