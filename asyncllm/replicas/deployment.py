"""Deploys the replicas on Ray Serve, which routes by prompt prefix, scales with the load, and replaces the dead."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.config.log_settings import LogSettings
from asyncllm.config.trace_settings import TraceSettings
from asyncllm.ranks.ray_cluster import Resources
from asyncllm.replicas.fleet import Fleet
from asyncllm.replicas.replica import Replica
from asyncllm.types.errors import StartupError

_REMEMBERED_CHARS = 2**18  # how much of each replica's prompts the router remembers: about four million tokens
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}
_DRAIN_SECONDS = 600  # how long a replica that is being removed may take to finish its streams
_FAILED_CHECKS = 3  # after this many health checks in a row have failed or timed out, Ray replaces a replica
# Ray would otherwise give an unhealthy replica the time to drain too, and one that hangs would hold its devices for it.
_CONTROLLER = {"runtime_env": {"env_vars": {"RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1"}}}


@contextmanager
def deploy(
    name: str,
    fleet: Fleet,
    share: Resources,
    args: AsyncEngineArgs,
    app_options: Mapping[str, Any],
    logs: LogSettings,
    traces: TraceSettings,
) -> Iterator[DeploymentHandle[Any]]:
    """Entering waits until the first replicas are ready. Leaving waits until all have flushed their KV and exited."""
    queue = app_options["max_num_queued_reqs"]
    deployment = serve.deployment(
        **fleet.placement(share),
        # Ray's limit is set out of reach, so that requests wait in the engine's queue, which knows their priorities.
        max_ongoing_requests=2 * queue,
        max_queued_requests=queue,  # Ray queues requests only while no replica is up
        autoscaling_config=_autoscaling(fleet),
        request_router_config=_routing(fleet),
        health_check_period_s=1,
        health_check_timeout_s=args.distributed_timeout_seconds / _FAILED_CHECKS,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        max_constructor_retry_count=1,
        logging_config=_LOGGING,
    )(Replica)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(proxy_location="Disabled", logging_config=_LOGGING, controller_options=_CONTROLLER)
    try:
        try:
            application = deployment.bind(args, app_options, logs, traces, share.cpus, fleet.max_size)
            handle = serve.run(application, name=name, route_prefix=None)
        except RuntimeError as error:
            raise StartupError(f"A replica failed to start: {_cause(name) or error}") from error
        try:
            handle.check_health.remote().result()  # starts the router now, so that no request waits for it
            yield handle
        finally:
            handle.shutdown()
    finally:
        serve.delete(name)
        # The router keeps its tree of prompts in an actor, which would otherwise outlive us on the user's cluster.
        with suppress(ValueError):
            ray.kill(ray.get_actor("LlmPrefixTreeActor", namespace=f"serve::{name}::{Replica.__name__}"))


def _cause(name: str) -> str:
    """Why a replica failed to start: the last line of its traceback, which only Ray's status report has."""
    application = serve.status().applications.get(name)
    report = "".join(each.message for each in application.deployments.values()) if application else ""
    return report.strip().rpartition("\n")[2].removeprefix("asyncllm.types.errors.StartupError: ")


def _autoscaling(fleet: Fleet) -> AutoscalingConfig:
    """A replica starts in seconds and warms from the store, so one is added sooner than Ray's defaults would."""
    return AutoscalingConfig(
        min_replicas=fleet.replicas,
        max_replicas=fleet.max_size,
        target_ongoing_requests=fleet.target_ongoing_requests,
        metrics_interval_s=1,
        look_back_period_s=5,
        upscale_delay_s=5,
        downscale_delay_s=300,
    )


def _routing(fleet: Fleet) -> RequestRouterConfig:
    # The router is imported by its private path, since the public one in ray.serve.llm needs all of ray[llm]. The
    # import reconfigures the root logger, so that is restored afterwards.
    handlers, level = logging.root.handlers, logging.root.level
    from ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router import PrefixCacheAffinityRouter

    logging.root.handlers = handlers
    logging.root.setLevel(level)
    options = {
        "imbalanced_threshold": max(fleet.target_ongoing_requests // 2, 1),
        "do_eviction": True,
        "eviction_threshold_chars": _REMEMBERED_CHARS,
        "eviction_target_chars": _REMEMBERED_CHARS * 9 // 10,
    }
    config: dict[str, Any] = {"request_router_class": PrefixCacheAffinityRouter, "request_router_kwargs": options}
    return RequestRouterConfig(**config)
