"""Opens the stores, in the format that the engine's KV and settings call for."""

import logging
import os
from functools import partial

from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.connectors.formats.sealed import SealedFormat
from asyncllm.connectors.objects import ObjectFormat
from asyncllm.connectors.registry import display_name
from asyncllm.connectors.secret import VARIABLE as SECRET_VARIABLE
from asyncllm.connectors.secret import Secret
from asyncllm.connectors.store import ChunkSpec
from asyncllm.connectors.tiers.copier import ChunkCopier
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.build_worker import Worker
from asyncllm.engine.loop import EngineLoop
from asyncllm.engine.metrics.recorder import MetricsRecorder
from asyncllm.engine.offload.kv_offload import KVOffload, OffloadSettings
from asyncllm.engine.offload.race import RaceRules
from asyncllm.engine.scheduling.cost_model import StepCostModel
from asyncllm.engine.tuning import Tuning
from asyncllm.kvcache.groups.manager import CacheManager

logger = logging.getLogger(__name__)


def build_offload(
    args: AsyncEngineArgs,
    tuning: Tuning,
    rules: RaceRules,
    worker: Worker,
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


def _choose_format(args: AsyncEngineArgs, worker: Worker) -> ObjectFormat:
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
