"""What Ray Serve is asked to do: route by prefix, scale on the queue, and replace what dies."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.replicas.fleet import Fleet, Resources
from asyncllm.replicas.replica import Replica
from asyncllm.types.errors import StartupError

_REMEMBERED_CHARS = 2**22  # of prompts, for each replica: about a million tokens
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}
_DRAIN_SECONDS = 600  # for the streams of a replica that is no longer needed


@contextmanager
def deploy(
    name: str, fleet: Fleet, share: Resources, args: AsyncEngineArgs, app_options: Mapping[str, Any]
) -> Iterator[DeploymentHandle[Any]]:
    """Enters once `fleet.replicas` are ready, and leaves once all have flushed their stores and gone."""
    queue = app_options["max_num_queued_reqs"]
    deployment = serve.deployment(
        ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
        max_ongoing_requests=2 * queue,  # never reached: the engine queues, by priority, and the app refuses
        max_queued_requests=queue,  # while no replica is up
        autoscaling_config=_autoscaling(fleet),
        request_router_config=_routing(fleet),
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        max_constructor_retry_count=1,
        logging_config=_LOGGING,
    )(Replica)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(proxy_location="Disabled", logging_config=_LOGGING)
    try:
        try:
            application = deployment.bind(args, app_options, share.cpus, fleet.max_size)
            handle = serve.run(application, name=name, route_prefix=None)
        except RuntimeError as error:
            raise StartupError(f"A replica failed to start: {_cause(name) or error}") from error
        try:
            handle.check_health.remote().result()  # starts the router, which the first request would wait for
            yield handle
        finally:
            handle.shutdown()
    finally:
        serve.delete(name)
        with suppress(ValueError):  # the router's memory, which would outlive us on the user's cluster
            ray.kill(ray.get_actor("LlmPrefixTreeActor", namespace=f"serve::{name}::{Replica.__name__}"))


def _cause(name: str) -> str:
    """The last line of the traceback, which only Ray's status has."""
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
    # Its public name, in ray.serve.llm, needs all of ray[llm]. Importing it takes over the root logger.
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
