import httpx
import pytest

from tests.servers import EngineServer

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance,ignored_auth"


@pytest.mark.timeout(900)
def test_no_request_gets_a_5xx_or_an_answer_of_another_shape(tool, tiny_model):
    """Without the adapter routes, which would look random names up on the hub."""
    with EngineServer(tiny_model, "--max-model-len", 128, "--api-key", "key") as server:
        options = ["--checks", CHECKS, "--header", "Authorization: Bearer key", "--seed", 0, "--max-examples", 100]
        options += ["--phases", "examples,coverage,fuzzing", "--suppress-health-check", "all", "--no-shrink"]
        tool("schemathesis", "run", f"{server.url}/openapi.json", *options, "--continue-on-failure")
        metrics = httpx.get(f"{server.url}/metrics").text.splitlines()
    ended = sum(float(line.split()[-1]) for line in metrics if line.startswith("vllm:request_success_total"))
    assert ended > 100, "too few requests got past the checks, and reached the engine"
