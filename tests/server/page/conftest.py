"""One browser and one server for all the tests, since starting them takes far longer than a test does."""

import pytest_asyncio

from asyncllm import AsyncLLM
from asyncllm.server import create_app
from tests.programs import chromium
from tests.server.page.support import CONTEXT, MODEL, Proxy

shared = pytest_asyncio.fixture(scope="package", loop_scope="session")


@shared
async def browser():
    async with chromium() as browser:
        yield browser


@shared
async def llm(tiny_model):
    async with AsyncLLM(tiny_model, served_model_name=[MODEL], max_model_len=CONTEXT) as llm:
        async for _ in llm.generate("a"):  # it starts the engine's threads, which a test would be blamed for
            pass
        yield llm


@pytest_asyncio.fixture(loop_scope="session")
async def site(browser, llm):
    async with Proxy(create_app(llm)).serving(browser) as site:
        yield site


@pytest_asyncio.fixture(loop_scope="session")
async def page(site):
    return await site.visit()
