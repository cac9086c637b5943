"""POST /reset_prefix_cache."""

import logging
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Protocol, TypedDict

import msgspec
from starlette.types import Send

from asyncllm.server.api.fields import MAX_SALT_LENGTH
from asyncllm.server.http.body import RequestBody
from asyncllm.server.http.routes import Routes
from asyncllm.server.http.trace import current_trace
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.outputs import CacheReset

logger = logging.getLogger(__name__)


class Resettable(Protocol):
    """An engine, or all the replicas."""

    async def reset_prefix_cache(
        self, reset_running_requests: bool, reset_connector: bool, *, cache_salt: str | None
    ) -> CacheReset: ...


class ResetRequest(RequestBody, forbid_unknown_fields=True):
    """With no salt the whole cache is reset, so a null salt or an unknown field is refused."""

    nullable: ClassVar = ("cache_salt",)
    # The salt is a secret, and proxies log URLs, so it is not among these.
    query_fields: ClassVar = ("reset_running_requests", "reset_external")

    cache_salt: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_SALT_LENGTH)] | msgspec.UnsetType = (
        msgspec.UNSET
    )
    reset_running_requests: bool = False
    reset_external: bool = False

    @classmethod
    def check_fields(cls, given: Mapping[str, Any]) -> None:
        for name in given:
            if name not in cls.__struct_fields__:
                raise VLLMValidationError(f"{reprlib.repr(name)} is not one of {', '.join(cls.__struct_fields__)}")

    def parameter_aliases(self) -> dict[str, str]:
        return {"reset_connector": "reset_external"}


class ResetResponse(TypedDict):
    success: bool
    cleared: list[str]
    kept: list[str]


def add_cache_routes(routes: Routes, engine: Resettable) -> None:
    @routes.post("/reset_prefix_cache")
    async def reset(body: ResetRequest, _: Send) -> ResetResponse:
        """Empty the local prefix cache, or erase one cache_salt from it and from every store that can delete."""
        salt = None if body.cache_salt is msgspec.UNSET else body.cache_salt
        result = await engine.reset_prefix_cache(body.reset_running_requests, body.reset_external, cache_salt=salt)
        scope = "the prefix cache" if salt is None else "one salt"
        cleared, kept = (", ".join(names) or "nothing" for names in (result.cleared, result.kept))
        trace = current_trace.get()
        logger.info("Request %s reset %s: cleared %s; kept %s", trace, scope, cleared, kept, extra=trace.log_fields)
        return {"success": result.success, "cleared": list(result.cleared), "kept": list(result.kept)}
