"""The routes for probes and scrapers: /health, /ping, /load, /metrics and /version."""

from typing import TypedDict

import prometheus_client
from starlette.responses import PlainTextResponse

from asyncllm.llm import AsyncLLM
from asyncllm.server.http.admission import Admission
from asyncllm.server.http.routes import METRICS_TYPE, Routes


class ServerLoad(TypedDict):
    server_load: int


class Version(TypedDict):
    version: str


def add_status_routes(routes: Routes, llm: AsyncLLM, admission: Admission, release: str) -> None:
    @routes.get("/ping", also_post=True)
    @routes.get("/health")
    async def health() -> None:
        """200 while the engine runs; 503 once it has stopped or failed."""
        await llm.check_health()

    @routes.get("/load")
    async def load() -> ServerLoad:
        """How many requests are open."""
        return {"server_load": admission.requests}

    @routes.get("/metrics")
    async def metrics() -> PlainTextResponse:
        """The engine's Prometheus metrics."""
        return PlainTextResponse(prometheus_client.generate_latest(llm.registry), media_type=METRICS_TYPE)

    @routes.get("/version")
    async def version() -> Version:
        """The release of asyncllm."""
        return {"version": release}
