"""Checks `--tensor-parallel-size` against the model before Ray starts. A replica would refuse it only much later."""

from asyncllm.checkpoints.hub_access import HubAccess
from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.models.spec import ModelSpec
from asyncllm.models.stored import find_model


def check_rank_count(args: AsyncEngineArgs) -> list[int]:
    """Returns all the sizes that the model allows."""
    load_format = "gguf" if args.load_format == "gguf" else "dummy"  # which downloads no safetensors
    stored = find_model(args.model, args.revision, load_format, access=HubAccess(args.download_dir, args.hf_token))
    spec = ModelSpec(stored.read_config())
    spec.check_rank_count(args.tensor_parallel_size)
    return spec.rank_counts
