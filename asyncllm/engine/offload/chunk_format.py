"""Which format an engine's chunks have."""

import logging
import os

from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.connectors.chunk import ChunkFormat
from asyncllm.connectors.formats.sealed import SealedFormat
from asyncllm.connectors.store import ChunkSpec
from asyncllm.worker.runner import Runner

logger = logging.getLogger(__name__)


def choose_format(args: AsyncEngineArgs, runner: Runner) -> ChunkFormat:
    layout = runner.kv.layout
    dtype = str(layout.dtype).removeprefix("torch.")
    spec = ChunkSpec(runner.fingerprint.hex(), dtype, layout.chunk_shape(args.kv_chunk_size))
    if not args.kv_share_with_vllm:
        return SealedFormat(spec)
    from asyncllm.connectors.formats.vllm import VllmFormat

    logger.warning(
        "Sharing KV with vLLM: chunks have no checksum and their keys no digest of the weights, so whatever is "
        "stored under the model name %r is taken on trust",
        name := os.fspath(args.model),
    )
    return VllmFormat(spec, name, args.kv_hash_algorithm)
