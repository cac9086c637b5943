import json

import pytest

from tests.servers import EngineServer


@pytest.fixture(scope="module")
def server(tiny_model):
    with EngineServer(tiny_model) as server:
        yield server


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_a_benchmark_runs_to_its_end(tool, server, tmp_path, route):
    options = {
        "--backend": f"kind=openai_http,target={server.url},request_format={route}",
        "--profile": "kind=concurrent,streams=4",
        "--constraint": "kind=max_requests,count=12",
        "--data": "kind=synthetic_text,prompt_tokens=64,output_tokens=16",
        "--output": "kind=json,path=report.json",
    }
    tool("guidellm", "run", *(word for option in options.items() for word in option), "--disable-progress")
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"], totals["incomplete"]) == (12, 0, 0)
    assert benchmark["metrics"]["output_token_count"]["successful"]["mean"] == 16
