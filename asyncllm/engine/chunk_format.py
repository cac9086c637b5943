"""Which format an engine's chunks have."""

import logging
import os

from asyncllm.args import AsyncEngineArgs
from asyncllm.connectors.chunk import ChunkFormat
from asyncllm.connectors.sealed_format import SealedFormat
from asyncllm.connectors.store import ChunkSpec
from asyncllm.engine.runner import Runner

logger = logging.getLogger(__name__)


def choose_format(args: AsyncEngineArgs, runner: Runner) -> ChunkFormat:
    layout = runner.kv.layout
    dtype = str(layout.dtype).removeprefix("torch.")
    spec = ChunkSpec(runner.fingerprint.hex(), dtype, layout.chunk_shape(args.kv_chunk_size))
    if not args.kv_share_with_vllm:
        return SealedFormat(spec)
    from asyncllm.connectors.vllm_format import VllmFormat

    logger.warning(
        "Sharing KV with vLLM: chunks have no checksum and their keys no digest of the weights, so whatever is "
        "stored under the model name %r is taken on trust",
        name := os.fspath(args.model),
    )
    return VllmFormat(spec, name, args.kv_hash_algorithm)
