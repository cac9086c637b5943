"""Resets the prefix cache of every replica, and merges their answers."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.outputs import CacheReset

logger = logging.getLogger(__name__)

RESET_SECONDS = 150  # how long the replicas get to answer, which is more than each gives a store to erase a salt


class FleetReset:
    """Has `AsyncLLM.reset_prefix_cache` for all the replicas at once.

    A replica may write to a shared store after another has erased it. So each one erases the stores itself, after it
    has emptied its own write queues, and a tier counts as cleared only if every replica has said so.
    """

    def __init__(self, handle: DeploymentHandle[Any], store_names: Sequence[str]) -> None:
        self._handle = handle
        self._tiers = ("local", *store_names)

    async def reset_prefix_cache(
        self, reset_running_requests: bool, reset_connector: bool, *, cache_salt: str | None
    ) -> CacheReset:
        try:
            async with asyncio.timeout(RESET_SECONDS):
                # Ray's broadcast silently skips a replica that is draining or can't be reached, so we count them.
                before = await self._count_replicas()
                asked = self._handle.broadcast("reset", reset_running_requests, reset_connector, cache_salt)
                answers = await asked.results_async(return_exceptions=True)
                expected = max(before, len(answers), await self._count_replicas())
        except (TimeoutError, RayError, RayServeException) as error:
            return self._unconfirmed(f"the replicas could not all be asked in time ({type(error).__name__})")
        for answer in answers:
            if isinstance(answer, VLLMValidationError):
                raise answer
        resets = [answer for answer in answers if isinstance(answer, CacheReset)]
        if len(resets) < expected:
            return self._unconfirmed(f"only {len(resets)} of {expected} replicas answered")
        cleared = tuple(name for name in self._tiers if all(name in reset.cleared for reset in resets))
        return CacheReset(all(resets), cleared, tuple(name for name in self._tiers if name not in cleared))

    async def _count_replicas(self) -> int:
        """The replicas that may hold KV, which is all but those that have not started yet."""
        application = (await asyncio.to_thread(serve.status)).applications[self._handle.app_name]
        states = application.deployments[self._handle.deployment_name].replica_states
        return sum(count for state, count in states.items() if state != "STARTING")

    def _unconfirmed(self, cause: str) -> CacheReset:
        logger.warning("The prefix cache may not be reset: %s", cause)
        return CacheReset(False, (), self._tiers)
