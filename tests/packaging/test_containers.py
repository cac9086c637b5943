"""What can be checked of the Dockerfile and the Kubernetes example without a container engine."""

import json
import re
from dataclasses import replace

import pytest
import yaml

from asyncllm import AsyncLLM
from asyncllm.server.http.auth import is_open
from tests.cli.test_operations import invoke
from tests.isolation import ROOT
from tests.lmcache_server import real_zmq_server

DOCKERFILE = (ROOT / "Dockerfile").read_text()
OBJECTS = yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text())
SPECS = {(one["kind"], one["metadata"]["name"]): one["spec"] for one in OBJECTS}
ENGINE, LMCACHE = (SPECS["Deployment", name]["template"]["spec"]["containers"][0] for name in ("asyncllm", "lmcache"))


@pytest.fixture(autouse=True)
def _logging_is_left_alone(monkeypatch):
    """JSON logs would take over pytest's own streams."""
    monkeypatch.setattr("asyncllm.config.logs.log_as_json", lambda _: None)
    monkeypatch.setattr("asyncllm.config.logs.start_logging", lambda _: None)


def instruction(name):
    return re.search(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)[1]


def plan_in_image(arguments):
    entry = json.loads(instruction("ENTRYPOINT"))
    return invoke(*entry[entry.index("serve") + 1 :], *arguments)


def test_the_image_serves_on_its_port_and_is_built_from_the_whole_package():
    plan = plan_in_image(json.loads(instruction("CMD")))
    assert (plan.host, str(plan.port), instruction("USER")) == ("0.0.0.0", instruction("EXPOSE"), "1000")
    assert f"TORCH ?= {re.search('ARG TORCH=(.*)', DOCKERFILE)[1]}\n" in (ROOT / "Makefile").read_text()
    kept = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert {path.name for path in (ROOT / "asyncllm").iterdir() if path.is_symlink()} < set(kept)


async def test_the_manifests_engine_stores_kv_in_the_manifests_lmcache(tiny_model, monkeypatch):
    for variable in ENGINE["env"]:
        monkeypatch.setenv(variable["name"], "0123456789abcdef" * 4)
    plan = plan_in_image(ENGINE["args"])
    assert plan.api_keys
    assert plan.port == ENGINE["ports"][0]["containerPort"]
    assert all(
        is_open("GET", ENGINE[f"{kind}Probe"]["httpGet"]["path"]) for kind in ("startup", "readiness", "liveness")
    )
    port = SPECS["Service", "lmcache"]["ports"][0]["port"]
    assert list(plan.engine.kv_stores) == [f"lmcache://lmcache:{port}"]
    assert f"--port={port}" in LMCACHE["args"]
    assert "--supported-transfer-mode=auto" in LMCACHE["args"]  # on one host, the default mode would pass too
    on_loopback = [flag for flag in LMCACHE["args"] if not flag.startswith(("--host=", "--port="))]
    with real_zmq_server(*on_loopback, "--l1-size-gb=1", mode="") as server:
        async with AsyncLLM.from_engine_args(replace(plan.engine, model=str(tiny_model), kv_store=server.url)) as llm:
            assert await llm.prefetch({"prompt_token_ids": [5] * 300}) == 1
