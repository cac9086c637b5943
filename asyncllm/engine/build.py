"""Makes an engine's parts and connects them. Only the `build` files see all of `AsyncEngineArgs`."""

import logging
import math
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry

from asyncllm.checkpoints.hub_access import HubAccess
from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.config.generation_overrides import read_overrides
from asyncllm.config.quantization import check_agreement
from asyncllm.config.speculative import DraftSettings
from asyncllm.connectors.registry import display_name
from asyncllm.connectors.sizes import format_size
from asyncllm.engine.adapter_loader import AdapterLoader
from asyncllm.engine.build_encoder import EncoderWorker, build_encoder_worker, check_encoder_settings
from asyncllm.engine.build_offload import build_offload
from asyncllm.engine.build_ranks import start_ranks
from asyncllm.engine.build_worker import FoundDraftModel, Worker, build_worker
from asyncllm.engine.core import EngineCore
from asyncllm.engine.generation_defaults import GenerationDefaults, choose_defaults
from asyncllm.engine.headroom import STATES, Headroom
from asyncllm.engine.loop import EngineLoop
from asyncllm.engine.metrics.collector import CacheInfo, MetricsCollector
from asyncllm.engine.metrics.recorder import MetricsRecorder
from asyncllm.engine.offload.kv_offload import KVOffload
from asyncllm.engine.offload.race import RaceRules, grace_seconds
from asyncllm.engine.request_tracker import GuideTable, RequestTracker
from asyncllm.engine.requests.factory import RequestFactory
from asyncllm.engine.requests.input_checker import InputChecker
from asyncllm.engine.requests.pooling import Pooling
from asyncllm.engine.requests.tasks import Tasks
from asyncllm.engine.scheduling.cost_model import StepCostModel
from asyncllm.engine.scheduling.draft_model_proposer import DraftModelProposer
from asyncllm.engine.scheduling.grammar_proposer import GrammarProposer
from asyncllm.engine.scheduling.interfaces import StepScheduler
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
from asyncllm.kvcache.spans import SpanGrid
from asyncllm.lora.registry import AdapterRegistry
from asyncllm.lora.targets import Targets
from asyncllm.models.classifier import Classifier
from asyncllm.models.config import ModelConfig
from asyncllm.models.draft import check_architectures, check_tokenizers
from asyncllm.models.spec import ModelSpec
from asyncllm.models.stored import GgufModel, StoredModel, find_model, find_tokenizer
from asyncllm.ops.backend import Ops
from asyncllm.ranks.role import Role
from asyncllm.structured.guides import Guides
from asyncllm.text.prompt_encoder import PromptEncoder
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import StartupError, VLLMValidationError
from asyncllm.types.sampling_params import MAX_COUNT
from asyncllm.worker import startup
from asyncllm.worker.executor import Executor
from asyncllm.worker.profiler import Profiler

logger = logging.getLogger(__name__)


class Engine(NamedTuple):
    """The parts that `AsyncLLM` calls."""

    config: ModelConfig
    kv_layout: PoolLayout | None  # an encoder has none
    generation_defaults: dict[str, Any]
    exact: bool
    tasks: Tasks
    checker: InputChecker
    pooling: Pooling
    guides: Guides
    requests: RequestFactory
    core: EngineCore
    adapters: AdapterRegistry | None
    offload: KVOffload | None
    metrics: CollectorRegistry
    shutdown: Shutdown
    role: Role


class _Parts(NamedTuple):
    """What differs between a decoder's engine and an encoder's."""

    executor: Executor
    profiler: Profiler | None
    scheduler: StepScheduler
    cost_model: StepCostModel
    recorder: MetricsRecorder
    classifier: Classifier | None
    context: int
    # An encoder has none of the rest.
    has_head: bool = False
    layout: PoolLayout | None = None
    pool_blocks: int = 0  # of every layer
    kv_tokens: int = MAX_COUNT  # the longest sequence that the pool holds
    adapters: AdapterRegistry | None = None
    offload: KVOffload | None = None
    headroom: Headroom | None = None
    draft_model: DraftModelProposer | None = None


def build_engine(args: AsyncEngineArgs, tuning: Tuning) -> Engine:
    """`args` must have passed their `check`. Whatever else can be refused is refused before the weights are read."""
    rules = RaceRules(args.kv_chunk_size, args.block_size, grace_seconds(), tuning.first_step_rows)
    access = HubAccess(args.download_dir, args.hf_token)
    read_settings = partial(_read_settings, args, access)
    stored = find_model(args.model, args.revision, args.load_format, check=read_settings, access=access)
    config, (defaults, max_new_tokens, suppressed), tokenizer = read_settings(stored)
    draft = _find_draft(args, args.draft_model, access, config, tokenizer) if args.draft_model else None
    ends = {*config.eos_token_ids, tokenizer.eos_token_id}
    eos_token_ids = [token for token in ends if token is not None and 0 <= token < config.vocab_size]

    # The core is made of parts that need the loop, so the loop must come first. Its lambdas find `core` later.
    loop = EngineLoop(lambda: core.turn(), lambda: core.fail_all(), tuning.backstop_seconds)
    spec, guide_table = ModelSpec(config), GuideTable()
    with (
        startup.explained_failures(args.enable_lora),
        start_ranks(args, tuning, stored, spec, loop.fail_from_thread) as (role, ops),
        ExitStack() as on_failure,
    ):
        if config.bidirectional:
            parts = _encoder_parts(build_encoder_worker(args, tuning, stored, spec, ops, role), spec, ops)
        else:
            worker = build_worker(args, tuning, stored, spec, draft, ops, role, guide_table.mask)
            on_failure.callback(worker.executor.stop)
            parts = _decoder_parts(args, tuning, rules, worker, loop, eos_token_ids, ops.exact)
        on_failure.pop_all()
    executor, profiler, scheduler, cost_model, recorder, classifier, context, *_ = parts
    adapters, offload, headroom = parts.adapters, parts.offload, parts.headroom

    adapter_loader = AdapterLoader(adapters, executor, loop) if adapters else None
    tracker = RequestTracker(scheduler, recorder, guide_table, adapter_loader, args.max_loras if adapters else 0)
    core = EngineCore(loop, scheduler, tracker, executor, cost_model, headroom, recorder, profiler, parts.draft_model)

    caches_prefixes = args.enable_prefix_caching and parts.layout is not None
    cache_info = CacheInfo(
        args.block_size, args.kv_cache_dtype, parts.pool_blocks, caches_prefixes, args.gpu_memory_utilization
    )
    tier_stats = [tier.stats for tier in offload.tiers] if offload else []
    metrics = CollectorRegistry(auto_describe=False)
    name = args.served_model_names[0]
    metrics.register(MetricsCollector(name, cache_info, recorder, loop, scheduler, tracker.slots, ops, tier_stats))

    encoder, tasks = PromptEncoder(tokenizer, context), Tasks.of(config, parts.has_head)
    checker = InputChecker(
        *(encoder, config.vocab_size, args.max_logprobs, eos_token_ids, parts.kv_tokens, max_new_tokens),
        has_state=config.recurrent is not None,
    )
    pooling = Pooling(config, classifier, tasks, checker.without_answer())
    guides = Guides(tokenizer, config.vocab_size, eos_token_ids, loop.wake_from_thread, tuning.sandbox)
    by_priority = args.scheduling_policy == "priority"
    requests = RequestFactory(tokenizer, args.block_size, eos_token_ids, suppressed, args.seed, by_priority)
    shutdown = Shutdown(loop, offload, [part.close for part in (guides, adapters, headroom, executor, role) if part])
    return Engine(
        *(config, parts.layout, defaults, ops.exact, tasks, checker, pooling),
        *(guides, requests, core, adapters, offload, metrics, shutdown),
        role,
    )


def _encoder_parts(worker: EncoderWorker, spec: ModelSpec, ops: Ops) -> _Parts:
    executor, scheduler, classifier, context = worker
    cost_model, recorder = StepCostModel(spec.cost, ops.profile()), MetricsRecorder(context, [])
    return _Parts(executor, executor.runner.profiler, scheduler, cost_model, recorder, classifier, context)


def _decoder_parts(
    args: AsyncEngineArgs,
    tuning: Tuning,
    rules: RaceRules,
    worker: Worker,
    loop: EngineLoop,
    eos_token_ids: list[int],
    is_exact: bool,
) -> _Parts:
    adapters = _build_adapter_registry(args, worker.adapter_targets) if worker.adapter_targets else None
    executor, limits = worker.executor, worker.limits
    blocks, layout = BlockPool(worker.kv.num_blocks), worker.kv.layout
    cache = _build_cache(args, blocks, layout, eos_token_ids)
    kv_tokens = cache.longest_sequence(limits.context)
    if layout.state_blocks:
        _log_states(args, layout.of_rank(), blocks.num_blocks, min(kv_tokens, limits.context))
    _log_windows(layout, min(kv_tokens, limits.context))
    cost_model = StepCostModel(worker.cost, worker.profile)
    recorder = MetricsRecorder(limits.context, [display_name(url) for url in args.kv_stores])
    offload = build_offload(args, tuning, rules, worker, cache, loop, cost_model, recorder) if args.kv_stores else None
    drafter, draft_model, grammars = _build_drafter(args, tuning, cost_model, offload) if is_exact else (None,) * 3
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
    return _Parts(
        *(executor, executor.runner.profiler, scheduler, cost_model, recorder, worker.classifier, limits.context),
        *(worker.has_head, layout, blocks.num_blocks // len(layout.groups), kv_tokens),
        *(adapters, offload, _build_headroom(args, tuning, worker, cache), draft_model),
    )


def _read_settings(
    args: AsyncEngineArgs, access: HubAccess, stored: StoredModel
) -> tuple[ModelConfig, GenerationDefaults, Tokenizer]:
    """Reads all but the weights, so it can refuse a model before those are downloaded."""
    source = args.generation_config
    config = stored.read_config(generation_folder=None if source in ("auto", "vllm") else Path(source))
    defaults = choose_defaults(config, source, read_overrides(args.override_generation_config))
    startup.choose_context(args.max_model_len, config)
    ModelSpec(config).check_rank_count(args.tensor_parallel_size)
    _check_quantization(args.quantization, args, stored)
    if config.bidirectional:
        check_encoder_settings(args)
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
) -> FoundDraftModel:
    def check(stored: StoredModel) -> ModelConfig:
        config = stored.read_config()
        check_architectures(config, target, startup.choose_context(args.max_model_len, target))
        check_tokenizers(stored.load_tokenizer(), tokenizer)
        _check_quantization(settings.quantization, args, stored)
        return config

    load_format = "dummy" if args.load_format == "dummy" else "auto"
    with startup.about_draft_model(settings.model):
        stored = find_model(settings.model, settings.revision, load_format, check=check, access=access)
        return FoundDraftModel(settings, stored, ModelSpec(check(stored)))


def _check_quantization(name: str | None, args: AsyncEngineArgs, model: StoredModel) -> None:
    stored = model.read_quantization()
    is_its_container = name == "gguf" and isinstance(model, GgufModel)  # whose weights may be floats
    check_agreement(None if is_its_container else name, stored, args.kv_share_with_vllm)
    if stored and args.load_format == "dummy":
        raise StartupError(f"load_format dummy makes floats, but the checkpoint is {stored}: name its float model")


def _build_cache(args: AsyncEngineArgs, blocks: BlockPool, layout: PoolLayout, end_tokens: list[int]) -> CacheManager:
    retentions = layout.retentions(args.kv_chunk_size if args.kv_stores else 0)
    if not layout.state_blocks:
        return CacheManager(blocks, retentions)
    # Without a store, the chunk size need not be a multiple of the block size.
    grid = SpanGrid(math.lcm(args.kv_chunk_size, layout.block_size), layout.block_size)
    return HybridManager(blocks, retentions, layout.state_blocks, SnapshotPolicy(grid, layout.state_pages, end_tokens))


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


def _build_drafter(
    args: AsyncEngineArgs, tuning: Tuning, cost_model: StepCostModel, offload: KVOffload | None
) -> tuple[Speculator | None, DraftModelProposer | None, GrammarProposer | None]:
    """Only for an exact engine: in any other, a draft's extra rows would change the answer's bits."""
    if not args.speculation:
        return None, None, None
    quotes, slowdown, draft_model = NgramProposer(), cost_model.draft_slowdown, None
    grammars = GrammarProposer(slowdown)
    proposers: list[Proposer] = [quotes, grammars]
    if settings := args.draft_model:
        most = min(settings.most_tokens or LONGEST_DRAFT, LONGEST_DRAFT)
        on_dropped = offload.drop_draft_model if offload else lambda: None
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


def _build_headroom(args: AsyncEngineArgs, tuning: Tuning, worker: Worker, cache: CacheManager) -> Headroom:
    loads = args.kv_stores and args.kv_role != "kv_producer"
    blocks = (cache.most_blocks(worker.limits.context) if loads else 0) + STATES * worker.kv.layout.state_blocks
    headroom = Headroom(worker.kv, cache.pool, blocks, tuning.headroom_idle_seconds)
    headroom.fill()
    return headroom
