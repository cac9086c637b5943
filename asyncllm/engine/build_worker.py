"""Loads the models, sizes the KV pool, and starts the thread that runs steps on them."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
import xxhash

from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.config.speculative import DraftSettings
from asyncllm.engine.tuning import Tuning
from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.kvcache.paged import KVPool, PagedKV
from asyncllm.lora.stacks import AdapterStacks
from asyncllm.lora.targets import Targets
from asyncllm.models.classifier import Classifier
from asyncllm.models.cost import ModelCost
from asyncllm.models.decoder import Decoder
from asyncllm.models.load_classifier import load_classifier
from asyncllm.models.loader import Loader
from asyncllm.models.spec import ModelSpec
from asyncllm.models.stored import StoredModel
from asyncllm.ops.backend import Ops
from asyncllm.ops.batch import StepLimits
from asyncllm.ops.formats import scaled_kv
from asyncllm.ops.formats.plain import PLAIN
from asyncllm.ops.host import Memory
from asyncllm.ops.profile import DeviceProfile
from asyncllm.ops.rank_group import ALONE, RankGroup
from asyncllm.ranks.role import Role
from asyncllm.types.errors import StartupError
from asyncllm.worker import memory, quantization, startup
from asyncllm.worker.executor import ThreadExecutor
from asyncllm.worker.logits_processors import MaskSource
from asyncllm.worker.runner import Runner

logger = logging.getLogger(__name__)

_Model = TypeVar("_Model")


class FoundDraftModel(NamedTuple):
    """A draft model before its weights are read."""

    settings: DraftSettings
    stored: StoredModel
    spec: ModelSpec


class LoadedModel(NamedTuple, Generic[_Model]):
    model: _Model
    loader: Loader
    weights: str  # their format, for the log
    kv_digest: str  # covers all that shapes the KV besides the tokens; empty without a store
    classifier: Classifier | None


class Worker(NamedTuple):
    executor: ThreadExecutor[Runner]
    kv: KVPool
    limits: StepLimits
    adapter_targets: Targets | None
    kv_digest: str
    draft_digest: str  # likewise, for a draft model's KV
    has_head: bool
    classifier: Classifier | None
    profile: DeviceProfile
    cost: ModelCost


def build_worker(
    args: AsyncEngineArgs,
    tuning: Tuning,
    stored: StoredModel,
    spec: ModelSpec,
    draft: FoundDraftModel | None,
    ops: Ops,
    role: Role,
    masks: MaskSource = lambda sequence_id, deadline: (),
) -> Worker:
    config, ranks = spec.config, role.ranks
    limits = startup.step_limits(
        startup.choose_context(args.max_model_len, config),
        args.block_size,
        ops.profile().step_rows,
        rows=args.max_num_batched_tokens,
        sequences=args.max_num_seqs,
        chunked=args.enable_chunked_prefill,
    )
    kv_dtype = startup.choose_kv_dtype(args.kv_cache_dtype, ops.dtype)
    whole = role.agree(spec.kv_layout(limits.block_size, kv_dtype, draft.spec if draft else None, ranks.size))
    layout, before_loading = whole.of_rank(), ops.memory()
    _check_sharing(args, whole)
    memory.check_pool_size(args.num_gpu_blocks_override, args.kv_cache_memory_bytes, layout)
    loaded = load_model(Decoder, args, stored, spec, args.quantization, ops, limits, kv_dtype, ranks)
    model, loader, weights, kv_digest, classifier = loaded
    draft_model, draft_digest = _load_draft(args, draft, ops, limits, kv_dtype) if draft else (None, "")
    # The adapters' slots are made before the KV pool is sized, since the pool gets the memory that is left.
    stacks = None
    if args.enable_lora:
        stacks = AdapterStacks(model, loader, args.max_loras, args.max_lora_rank, limits.rows, args.lora_target_modules)

    role.join(ops, loader.fingerprint.hexdigest())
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
        ranks_on_device=ranks.ranks_on_device,
    )
    whole_blocks = ranks.minimum(memory.count_blocks(pool, ops, layout, before_loading, peak))
    memory.check_state_fits(layout, whole_blocks)
    kv = PagedKV(ops, layout, whole_blocks * len(layout.groups))
    seconds = tuning.profile_seconds if args.profile else None
    executor = ThreadExecutor(
        ops, partial(make_runner, kv, limits, masks=masks, profile_seconds=seconds), role.wrap_runner
    )
    # The experts have most of the arithmetic, or else the MLPs do.
    main_format = (list(loader.stacked_modules) or model.layers[0].feed_forward.matrices)[-1].segments[0].format
    kv_tokens = whole_blocks * limits.block_size
    logger.info(
        "Loaded on %s (%s back end, %s%s%s): %sthe weights take %.2f GiB, and the KV pool %.2f GiB for %d tokens",
        *(ops.device, ops.name, weights),
        *(f", {args.kv_cache_dtype} KV" * (kv_dtype != ops.dtype), ", exact" * ops.exact),
        describe_ranks(ranks),
        *(loader.weight_bytes / memory.GIB, kv_tokens * layout.padded_token_bytes / memory.GIB, kv_tokens),
    )
    targets = stacks.targets if stacks else None
    cost = spec.cost._replace(expert_weight_size=loader.stacked_weight_size)
    cost = cost._replace(state_size=layout.state_bytes * cost.weight_reads(math.inf) / loader.weight_bytes)
    return Worker(
        *(executor, role.whole_kv(ops, whole, kv), limits, targets, kv_digest, draft_digest),
        *(model.has_head, classifier, ops.profile(main_format), cost),
    )


def describe_ranks(ranks: RankGroup) -> str:
    return f"on each of {ranks.size} ranks, " if ranks.size > 1 else ""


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


def load_model(
    make: Callable[[ModelSpec, Loader], _Model],
    args: AsyncEngineArgs,
    stored: StoredModel,
    spec: ModelSpec,
    quantization_name: str | None,
    ops: Ops,
    limits: StepLimits,
    kv_dtype: torch.dtype,
    ranks: RankGroup = ALONE,
) -> LoadedModel[_Model]:
    config = spec.config
    for shape in spec.kv_layout(limits.block_size, kv_dtype, ranks=ranks.size).of_rank().shapes:
        ops.prepare(shape, config.heads // ranks.size, beyond_llama=args.enable_lora or not config.is_plain_llama)
    source = startup.open_weights(args.load_format, stored, args.seed or 0, ops.device)
    classifier = load_classifier(config, source)
    source, float_format = quantization.apply_flag(quantization_name, source, spec, ops)
    weight_bytes = source.quantized_bytes or memory.estimate_weight_bytes(spec.matrix_elements, float_format)
    # The first rank comes here before the others on its device have loaded anything, so it checks for them too.
    memory.check_weights_fit(ops, weight_bytes * (1 if ranks.rank else ranks.ranks_on_device) // ranks.size)

    kv_rounding = scaled_kv.kv_identity(kv_dtype) + ops.describe_attention_rounding(kv_dtype)
    rounding = f"{ops.dtype}{float_format.kv_identity}{kv_rounding}"
    identity = config.describe_kv(limits.context) + rounding.encode()
    digest = xxhash.xxh3_128(identity) if args.kv_stores else None
    with nullcontext(lambda _: None) if ranks.rank else startup.progress_bar(spec.matrix_elements) as advance:
        loader = Loader(source, ops, limits.context, digest, advance, lambda module: float_format.name, ranks)
        model = make(spec, loader)
    weights = source.quantization or (str(ops.dtype) if float_format.name == PLAIN else float_format.name)
    return LoadedModel(model, loader, weights.removeprefix("torch."), digest.hexdigest() if digest else "", classifier)


def _load_draft(
    args: AsyncEngineArgs, draft: FoundDraftModel, ops: Ops, limits: StepLimits, kv_dtype: torch.dtype
) -> tuple[Decoder, str]:
    """Returns the model and its KV digest. Rounding its weights may cost a guess, but changes no answer."""
    name, quantization_name = draft.settings.model, draft.settings.quantization or quantization.fastest(ops)
    with startup.about_draft_model(name):
        loaded = load_model(Decoder, args, draft.stored, draft.spec, quantization_name, ops, limits, kv_dtype)
        if not loaded.model.has_head:
            raise StartupError("it is an embedding model, with no head to guess tokens with")
    gibibytes = loaded.loader.weight_bytes / memory.GIB
    logger.info("The draft model is %s (%s), whose weights take %.2f GiB", name, loaded.weights, gibibytes)
    return loaded.model, loaded.kv_digest
