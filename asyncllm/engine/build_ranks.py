"""Opens the back end, and for tensor parallelism starts the other ranks, each of which then builds its own worker."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from asyncllm.checkpoints.hub_access import HubAccess
from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.engine.build_encoder import build_encoder_worker
from asyncllm.engine.build_worker import build_worker
from asyncllm.engine.tuning import Tuning
from asyncllm.models.config import ModelConfig
from asyncllm.models.spec import ModelSpec
from asyncllm.models.stored import StoredModel, find_model
from asyncllm.ops.backend import Ops
from asyncllm.ops.rank_group import uses_nccl
from asyncllm.ops.select import select_device, select_ops
from asyncllm.ranks import local
from asyncllm.ranks.channels import Channels
from asyncllm.ranks.follower import Follower
from asyncllm.ranks.follower_main import Fail, Job
from asyncllm.ranks.launcher import Launcher, Placement
from asyncllm.ranks.leader import Leader
from asyncllm.ranks.ray_cluster import find_cluster
from asyncllm.ranks.role import Role
from asyncllm.worker import startup
from asyncllm.worker.executor import Executor


@contextmanager
def start_ranks(
    args: AsyncEngineArgs,
    tuning: Tuning,
    stored: StoredModel,
    spec: ModelSpec,
    on_rank_failure: Callable[[Exception], None],
) -> Iterator[tuple[Role, Ops]]:
    """Build the worker within it. If that fails, all is closed again. Otherwise every rank is ready at its end."""
    with ExitStack() as on_failure, ExitStack() as while_starting:
        role, placement = Role(), Placement(args.device)
        if args.tensor_parallel_size > 1:
            role = leader = Leader(_choose_launcher(args, tuning, spec), on_rank_failure)
            on_failure.callback(leader.close)
            make_job = partial(_follower_job, args, stored.path.absolute())
            while_starting.enter_context(leader.starting(make_job, args.distributed_timeout_seconds))
            placement = leader.placement
        ops = _select_ops(args, spec.config, placement)
        on_failure.callback(ops.close)
        yield role, ops
        while_starting.close()
        on_failure.pop_all()


def _choose_launcher(args: AsyncEngineArgs, tuning: Tuning, spec: ModelSpec) -> Launcher:
    size = args.tensor_parallel_size
    if args.distributed_executor_backend == "ray" and find_cluster():
        from asyncllm.ranks.on_ray import RayLauncher

        return RayLauncher(size, args.device, spec.rank_counts)
    device = select_device(args.device)
    if device.type == "cuda" and not tuning.ranks_share_gpu:
        local.check_gpus(size, device, spec.rank_counts)
    return local.LocalLauncher(local.place(size, device, tuning.ranks_share_gpu))


def _select_ops(args: AsyncEngineArgs, config: ModelConfig, placement: Placement) -> Ops:
    device = select_device(placement.device)
    dtype = startup.choose_dtype(args.dtype, config, device)
    uses_gloo = args.tensor_parallel_size > 1 and not uses_nccl(device, placement.ranks_on_device)
    graphs = not (args.enforce_eager or uses_gloo)
    return select_ops(args.backend, device, dtype, exact=args.exact, graphs=graphs, threads=placement.threads)


def _follower_job(args: AsyncEngineArgs, path: Path, rank: int, placement: Placement) -> Job:
    """The stores and the profile are the leader's alone, so a follower is not sent their settings or passwords."""
    return partial(_follow, replace(args, kv_store=None, profile=False), path, rank, placement)


def _follow(args: AsyncEngineArgs, path: Path, rank: int, placement: Placement, channels: Channels, fail: Fail) -> None:
    """Another machine may not have the leader's files at the same path. It then finds the model by its name."""
    access, tuning = HubAccess(args.download_dir, args.hf_token), Tuning()
    stored = find_model(path if path.exists() else args.model, args.revision, args.load_format, access=access)
    spec, role = ModelSpec(stored.read_config()), Follower(rank, args.tensor_parallel_size, placement, channels, fail)
    with startup.explained_failures(args.enable_lora):
        ops = _select_ops(args, spec.config, placement)
        if spec.config.bidirectional:
            executor: Executor = build_encoder_worker(args, tuning, stored, spec, ops, role).executor
        else:
            executor = build_worker(args, tuning, stored, spec, None, ops, role).executor
    try:
        role.run_steps(executor)
    finally:
        executor.close()
        role.close()
