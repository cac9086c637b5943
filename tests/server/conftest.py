import asyncio
import json
import socket
from contextlib import asynccontextmanager
from typing import NamedTuple

import httpx
import openai
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from asyncllm import AsyncLLM, LoRARequest
from asyncllm.server import create_app
from tests.adapters import write_adapter
from tests.tiny_models import write_tiny_llama

CONTEXT = 65536
# No test waits for this to end.
ENDLESS = {"model": "tiny", "prompt": "a", "max_tokens": CONTEXT, "ignore_eos": True}


class Served(NamedTuple):
    llm: AsyncLLM
    client: openai.AsyncOpenAI
    http: httpx.AsyncClient

    async def events(self, route, **body):
        """A streamed response, parsed strictly."""
        response = await self.http.post(route, json=body | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, end = response.text.split("\n\n")
        assert (done, end) == ("data: [DONE]", "")
        return [strict_json(event.removeprefix("data: ")) for event in events]

    async def metric(self, name):
        families = text_string_to_metric_families((await self.http.get("/metrics")).text)
        (value,) = [sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}"]
        return value

    async def until(self, **metrics):
        async with asyncio.timeout(20):
            while {name: await self.metric(name) for name in metrics} != metrics:
                pass

    async def until_aborted(self):
        """Wait for an idle engine, and check that no endless request got there by running to its end."""
        await self.until(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)
        assert await self.metric("generation_tokens_total") < CONTEXT // 2


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@asynccontextmanager
async def serving(model, app_options=None, make_app=create_app, **settings):
    """The app on a real uvicorn, on the test's own loop."""
    async with AsyncLLM(str(model), **{"served_model_name": ["tiny", "alias"], **settings}) as llm:
        config = uvicorn.Config(make_app(llm, **app_options or {}), lifespan="off", ws="none", log_config=None)
        config.timeout_graceful_shutdown = 1
        server = uvicorn.Server(config)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            running = asyncio.create_task(server.serve([listener]))
            try:
                async with (
                    openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client,
                    httpx.AsyncClient(base_url=url, timeout=60, verify=False) as http,
                ):
                    yield Served(llm, client, http)
            finally:
                server.should_exit = True
                await running


@pytest.fixture(scope="session")
def long_tiny_model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("served"), max_position_embeddings=CONTEXT)


@pytest.fixture
async def served(long_tiny_model):
    async with serving(long_tiny_model) as served:
        yield served


@pytest.fixture
def engine(tiny_model, mock_server):
    """Makes an engine with an empty local cache, whose store is the mock server."""
    return lambda **args: AsyncLLM(tiny_model, **({"kv_store": mock_server.url, "kv_chunk_size": 16} | args))


@pytest.fixture
def adapter(tiny_model, tmp_path):
    return LoRARequest("first", 1, write_adapter(tmp_path, tiny_model, 0))
