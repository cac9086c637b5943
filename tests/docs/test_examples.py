"""Runs each Python example of the manual as written, but on the tiny model and on this test's own servers."""

import ast
import asyncio
import inspect
import re
from contextlib import ExitStack

import openai
import pydantic
import pytest
from fastapi.testclient import TestClient

import asyncllm
from asyncllm.mocks import MockLmcacheServer
from tests.adapters import write_adapter
from tests.docs.pages import PAGES, fences
from tests.servers import EngineServer
from tests.tiny_models import REAL_MODEL

EXAMPLES = {f"{page}:{fence.map[0] + 1}": fence.content for page in PAGES for fence in fences(page, "python")}
ADDRESS = re.compile(r"""(?<=["'])(\w+)://([^/"']*)""")


class Person(pydantic.BaseModel):
    is_adult: bool


@pytest.fixture(scope="module")
def server(tiny_model):
    with EngineServer(tiny_model) as server:
        yield server


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def localize(request, tiny_model, tmp_path, cleanup, monkeypatch):
    """Replaces an example's model, folders and URLs with the test's own. An unknown URL scheme fails the test."""
    monkeypatch.chdir(tmp_path)

    def address(match):
        match match[1]:
            case "mem":
                return match[0]
            case "file":
                return tmp_path.as_uri()
            case "lm" | "lmcache" as scheme:
                return cleanup.enter_context(MockLmcacheServer(scheme=scheme)).url
            case "http":
                return request.getfixturevalue("server").url
        pytest.fail(f"no server here stands in for {match[0]}")

    def localize(source):
        for folder in re.findall(r'"(adapters/\w+)"', source):
            write_adapter(tmp_path / folder, tiny_model, targets=["k_proj"])
        return ADDRESS.sub(address, source).replace(REAL_MODEL, tiny_model)

    return localize


def taken_for_granted(source, request, model):
    """Makes the objects that an example uses without defining them, such as `llm` or `client`."""
    names = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)]
    missing = {node.id for node in names} - {node.id for node in names if isinstance(node.ctx, ast.Store)}
    makers = {
        "model": lambda: model,
        "MODEL": lambda: model,
        "document": lambda: "A long document. " * 40,
        "messages": lambda: [{"role": "user", "content": "Hello"}],
        "Person": lambda: Person,
        "llm": lambda: asyncllm.AsyncLLM(model),
        "client": lambda: openai.OpenAI(base_url=f"{request.getfixturevalue('server').url}/v1", api_key="none"),
    }
    if not re.search(r"^from asyncllm import", source, re.MULTILINE):
        makers |= {name: lambda name=name: getattr(asyncllm, name) for name in asyncllm.__all__}
    return {name: make() for name, make in makers.items() if name in missing}


@pytest.mark.parametrize("where", EXAMPLES)
def test_an_example_runs(where, localize, request, tiny_model):
    source = localize(EXAMPLES[where])
    names = {"__name__": "__main__"} | taken_for_granted(source, request, tiny_model)
    try:
        result = eval(compile(source, where, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(result):
            asyncio.run(result)
        if "app" in names:
            with TestClient(names["app"]) as client:  # runs its lifespan
                assert client.get(f"{names['app'].routes[-1].path}/health").status_code == 200
    finally:
        for value in names.values():
            if isinstance(value, asyncllm.AsyncLLM):
                value.shutdown()
            elif isinstance(value, openai.OpenAI):
                value.close()


@pytest.mark.usefixtures("certain_hits")
def test_the_quick_start_hits_its_store(localize, capsys):
    (example,) = (fence.content for fence in fences("docs/quick-start.md", "python") if "kv_store" in fence.content)
    exec(localize(example), {})
    first, second = map(int, re.findall(r"^(\d+) of \d+ tokens came from", capsys.readouterr().out, re.MULTILINE))
    assert first == 0 < second
