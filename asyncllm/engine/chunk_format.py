"""Which format an engine's chunks have."""

from asyncllm.args import AsyncEngineArgs
from asyncllm.connectors.chunk import ChunkFormat
from asyncllm.connectors.sealed_format import SealedFormat
from asyncllm.connectors.store import ChunkSpec
from asyncllm.engine.runner import Runner


def choose_format(args: AsyncEngineArgs, runner: Runner) -> ChunkFormat:
    layout = runner.kv.layout
    dtype = str(layout.dtype).removeprefix("torch.")
    return SealedFormat(ChunkSpec(runner.fingerprint.hex(), dtype, layout.chunk_shape(args.kv_chunk_size)))
