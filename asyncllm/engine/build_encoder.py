"""Loads a bidirectional model, and starts the thread that runs steps on it. It has no KV pool to size."""

import logging
from functools import partial
from typing import NamedTuple

from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.engine.build_worker import describe_ranks, load_model
from asyncllm.engine.scheduling.encoder_scheduler import EncoderScheduler
from asyncllm.engine.tuning import Tuning
from asyncllm.models.classifier import Classifier
from asyncllm.models.decoder import Decoder
from asyncllm.models.encoder import Encoder
from asyncllm.models.loader import Loader
from asyncllm.models.spec import ModelSpec
from asyncllm.models.stored import StoredModel
from asyncllm.ops.backend import Ops
from asyncllm.ranks.role import Role
from asyncllm.types.errors import StartupError
from asyncllm.worker import memory, startup
from asyncllm.worker.encoder_runner import EncoderRunner
from asyncllm.worker.executor import ThreadExecutor

logger = logging.getLogger(__name__)


class EncoderWorker(NamedTuple):
    executor: ThreadExecutor[EncoderRunner]
    scheduler: EncoderScheduler
    classifier: Classifier | None
    context: int


def check_encoder_settings(args: AsyncEngineArgs) -> None:
    """The pool's size and the prefix cache's switch are accepted, since they change nothing."""
    refused = {
        "kv_store": (args.kv_stores, "it keeps no KV to store"),
        "kv_cache_dtype": (args.kv_cache_dtype != "auto", "it keeps no KV"),
        "speculative_config": (args.draft_model, "it generates no tokens"),
        "enable_lora": (args.enable_lora, "it takes no adapters, unless they are merged into its weights"),
    }
    for name, (is_set, why) in refused.items():
        if is_set:
            raise StartupError(f"{name} is set, but this model is an encoder, so {why}: leave it out")


def build_encoder_worker(
    args: AsyncEngineArgs, tuning: Tuning, stored: StoredModel, spec: ModelSpec, ops: Ops, role: Role
) -> EncoderWorker:
    context = startup.choose_context(args.max_model_len, spec.config)
    asked = {"rows": args.max_num_batched_tokens, "sequences": args.max_num_seqs}
    usual = startup.step_limits(context, args.block_size, ops.profile().step_rows, **asked, chunked=True)
    # A text can't be spread over steps, so the buffers must hold the longest. Any of its rows may be pooled.
    rows = max(usual.rows, context)
    limits = usual._replace(rows=rows, logit_rows=rows)
    loaded = load_model(_make_model, args, stored, spec, args.quantization, ops, limits, ops.dtype, role.ranks)
    role.join(ops, loaded.loader.fingerprint.hexdigest())
    logger.info("Warming up")
    seconds = tuning.profile_seconds if args.profile else None
    make_runner = partial(EncoderRunner, loaded.model, spec, limits, profile_seconds=seconds)
    executor = ThreadExecutor(ops, make_runner, role.wrap_runner)
    logger.info(
        "Loaded an encoder on %s (%s back end, %s%s): %sthe weights take %.2f GiB",
        *(ops.device, ops.name, loaded.weights, ", exact" * ops.exact, describe_ranks(role.ranks)),
        loaded.loader.weight_bytes / memory.GIB,
    )
    return EncoderWorker(executor, EncoderScheduler(usual.rows, usual.sequences), loaded.classifier, context)


def _make_model(spec: ModelSpec, loader: Loader) -> Encoder | Decoder:
    return Encoder(spec, loader) if spec.config.encoder else Decoder(spec, loader)
