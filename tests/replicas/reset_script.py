"""Resets two stand-ins for replicas, which can disagree, refuse, hang and drain on demand. Prints what comes of it."""

import asyncio
import json

from asyncllm.replicas.cluster import connect
from asyncllm.replicas.fleet import Fleet
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.outputs import CacheReset


class StandIn:
    """The salt says how the replica with the lower rank behaves. The other always clears everything."""

    async def reset(self, running_requests, connector, salt):
        from ray import serve

        if serve.get_replica_context().rank.rank == 0:
            if salt == "keep":
                return CacheReset(False, ("local",), ("store",))
            if salt == "refuse":
                return VLLMValidationError("no", parameter="cache_salt")
            if salt == "hang":
                await asyncio.Event().wait()
        return CacheReset(True, ("local", "store"), ())


async def main(handle, scale_down):
    from ray import serve

    from asyncllm.replicas import reset

    async def erase(salt):
        try:
            result = await reset.FleetReset(handle, ["store"]).reset_prefix_cache(False, False, cache_salt=salt)
        except VLLMValidationError as error:
            return error.parameter
        return [result.success, result.cleared, result.kept]

    results = {salt: await erase(salt) for salt in ("clear", "keep", "refuse")}
    usual, reset.RESET_SECONDS = reset.RESET_SECONDS, 1
    results["hang"] = await erase("hang")
    reset.RESET_SECONDS = usual
    await asyncio.to_thread(scale_down)
    while len(await handle.broadcast("reset", False, False, "clear").results_async()) == 2:
        await asyncio.sleep(0.05)
    results["drain"] = await erase("clear")
    assert "STOPPING" in serve.status().applications["default"].deployments["StandIn"].replica_states
    print(json.dumps(results))


if __name__ == "__main__":
    with connect(Fleet(replicas=2)):
        from ray import serve

        def application(replicas):
            # A replica drains for at least one wait loop, even if it has no request.
            options = {"graceful_shutdown_wait_loop_s": 600, "graceful_shutdown_timeout_s": 600}
            deployment = serve.deployment(StandIn, num_replicas=replicas, ray_actor_options={"num_cpus": 0}, **options)
            return serve.RunTarget(deployment.bind(), route_prefix=None)

        serve.start(proxy_location="Disabled")
        (handle,) = serve.run_many([application(2)])
        asyncio.run(main(handle, lambda: serve.run_many([application(1)], wait_for_applications_running=False)))
