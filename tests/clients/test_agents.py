"""Agent libraries, unmodified, against a model that is trained to call tools."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.clients.conftest import BIN
from tests.servers import EngineServer

BLOCK = 16
# Each loop asks about a city of its own, so that it finds only the system prompt cached by the others.
LOOPS = {
    "openai_responses": ("Paris", "Berlin"),
    "openai_agents": ("Madrid", "Rome"),
    "anthropic_messages": ("London", "Tokyo"),
    "langchain_chat": ("Cairo", "Sydney"),
    "langchain_responses": ("Dublin", "Vienna"),
}
RESTARTED = ("openai_agents", "anthropic_messages", "langchain_chat")  # one for each API


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = snapshot_download("HuggingFaceTB/SmolLM2-1.7B-Instruct", allow_patterns=["*.json", "model.safetensors"])
    options = ["--served-model-name", "smol", "--kv-cache-memory-bytes", 2**31]
    options += ["--kv-store", tmp_path_factory.mktemp("kv").as_uri()]
    options += ["--override-generation-config", '{"temperature": 0}']
    with EngineServer(model, *options) as server:
        yield server


@pytest.mark.timeout(900)
@pytest.mark.parametrize("mode", ["whole", "streamed"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_tool_loop_completes_and_its_later_step_is_cached(server, offline, loop, mode):
    city = LOOPS[loop][mode == "streamed"]
    environment = offline | {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
    environment |= {"OPENAI_API_KEY": "key", "ANTHROPIC_API_KEY": "key"}
    environment |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
    command = [BIN / "python", Path(__file__).with_name("tool_loops.py"), loop, f"What is the weather in {city}?", mode]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
        assert json.loads(client.stdout.readline()) == {"city": city}
        if mode == "streamed" and loop in RESTARTED:
            server.restart()
        result = json.loads(client.communicate("17 degrees and cloudy\n")[0])
    (first_prompt, _), (_, cached) = result["steps"]
    assert "17" in result["answer"]
    assert cached >= first_prompt - BLOCK


@pytest.mark.timeout(900)
def test_the_example_of_an_agent_answers(server):
    program = Path(__file__).parents[2] / "examples" / "agent_loop.py"
    printed = subprocess.check_output([sys.executable, program, f"{server.url}/v1"], text=True).splitlines()
    assert printed[1] == 'get_weather({"city": "Oslo"}): 4 degrees and raining'
    assert "4" in printed[3]
