import json
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import psutil
import pytest

from asyncllm.ops.host import usable_cores
from asyncllm.server.http.body import MAX_BODY_BYTES
from tests.collector import TRACE_ID, TRACEPARENT, http_collector
from tests.replicas.conftest import (
    CHUNK,
    KEY,
    assert_only_on_loopback,
    cached,
    document,
    events,
    is_running,
    serving,
    wait_for,
)


@pytest.fixture(scope="module")
def pair(model, environment, tmp_path_factory):
    store = f"file://{tmp_path_factory.mktemp('kv')}"
    with serving(environment, model, "--replicas", 2, "--target-ongoing-requests", 4, "--kv-store", store) as served:
        yield served


def test_ray_listens_only_on_loopback_and_has_no_dashboard(pair):
    server = psutil.Process(pair.process.pid)
    family = [server, *filter(is_running, server.children(recursive=True))]
    assert {pair.process_of(replica) for replica in pair.running()} < set(family)
    for process in family:
        assert not any(word.endswith("dashboard.py") for word in process.cmdline())
    assert_only_on_loopback(family)


def test_the_cores_are_divided(pair):
    for replica in pair.running():
        assert f"is process {pair.process_of(replica).pid}, on {max(usable_cores() // 2, 1)} cores" in pair.log


def test_the_openai_client_streams_what_it_would_get_whole(pair, model):
    request = {"model": str(model), "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 30}
    with openai.OpenAI(base_url=str(pair.http.base_url.join("/v1")), api_key=KEY) as client:
        whole = client.chat.completions.create(**request).choices[0].message.content
        chunks = client.chat.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole != ""
        assert [card.id for card in client.models.list()] == [str(model)]


def test_a_browser_gets_the_page(pair):
    for path in ("/page/chat.js", "/docs/swagger-ui-bundle.js", "/v1/models"):
        assert pair.http.get(path, headers={"origin": "http://localhost"}).status_code == 200


def test_keys_limits_errors_and_ids_are_one_servers(pair):
    def post(status, **request):
        response = pair.http.post("/v1/completions", **request)
        assert response.status_code == response.json()["error"]["code"] == status
        assert len(response.headers.get_list("x-request-id")) == 1
        return response

    assert "x-replica" not in post(401, json={"prompt": "a"}, headers={"Authorization": "Bearer no"}).headers
    assert post(400, json={"prompt": "a", "top_p": 7}).json()["error"]["param"] == "top_p"
    post(400, content=b'{"prompt": ' + b"[" * 100_000)
    post(404, json={"prompt": "a", "model": "another"})
    post(413, content=iter([b" " * (MAX_BODY_BYTES + 1)]))
    response = pair.ask("a", request_id="mine")
    assert (response.headers["x-request-id"], response.json()["id"]) == ("mine", "cmpl-mine")
    for path in ("/health", "/load", "/metrics", "/version", "/"):
        assert pair.http.get(path, headers={"Authorization": ""}).status_code == 200


def test_requests_with_one_prefix_go_to_one_replica(pair):
    homes = {letter: pair.ask(document(letter)).headers["x-replica"] for letter in "abcd"}
    assert len(set(homes.values())) == 2
    for number in range(4):
        for letter, home in homes.items():
            response = pair.ask(f"{document(letter)} question {number}")
            assert (response.headers["x-replica"], cached(response)) == (home, (2 * CHUNK, 0))


def test_a_document_from_a_busy_replica_is_loaded_by_the_other_with_the_same_bits(pair):
    prompt = document("e") + " a question"
    computed = pair.store(prompt)
    with ExitStack() as stack:
        # These share too little with the document to load a chunk of it, and enough to be sent to its replica.
        crowd = [pair.open_stream(stack, prompt[:100])[0] for _ in range(3)]
        assert set(crowd) == {computed.headers["x-replica"]}
        loaded = pair.ask(prompt)
    assert loaded.headers["x-replica"] != computed.headers["x-replica"]
    assert (cached(computed), cached(loaded)) == ((0, 0), (0, 2 * CHUNK))
    assert loaded.json()["choices"] == computed.json()["choices"]


def test_a_response_is_continued_on_its_own_replica_or_on_another_if_that_is_busy(pair):
    def respond(text, **fields):
        body = {"input": text, "max_output_tokens": 4, "temperature": 0} | fields
        response = pair.http.post("/v1/responses", json=body).raise_for_status()
        return response.headers["x-replica"], response.json()

    pair.wait_until_idle()
    firsts = [respond(document(letter)) for letter in "RSTU"]
    assert len({home for home, _ in firsts}) == 2
    for home, first in firsts:
        replica, second = respond("And then?", previous_response_id=first["id"])
        assert (replica, respond("Next?", previous_response_id=second["id"])[0]) == (home, home)
        assert pair.http.get(f"/v1/responses/{second['id']}").json() == second
    with ExitStack() as stack:
        body = {"input": "a", "previous_response_id": first["id"], "ignore_eos": True, "stream": True}
        crowd = [stack.enter_context(pair.http.stream("POST", "/v1/responses", json=body)) for _ in range(3)]
        assert {response.headers["x-replica"] for response in crowd} == {home}
        replica, elsewhere = respond("And then?", previous_response_id=first["id"])
    assert replica != home
    assert elsewhere["output"][0]["content"] == second["output"][0]["content"]


def test_errors_from_the_endpoint_and_from_a_replica_have_anthropics_shape(pair):
    for headers, kind in (({"Authorization": ""}, "authentication"), ({"x-api-key": KEY}, "invalid_request")):
        response = pair.http.post("/v1/messages", json={}, headers={"Authorization": ""} | headers)
        assert (response.json()["type"], response.json()["error"]["type"]) == ("error", f"{kind}_error")


def test_a_reset_reaches_every_replica(pair):
    def reset(**request):
        return pair.http.post("/reset_prefix_cache", **request).json()

    prompts = [document(letter) + " a question" for letter in "lmnopq"]
    homes = {pair.ask(prompt, cache_salt="hunter2").headers["x-replica"] for prompt in prompts}
    assert len(homes) == 2
    pair.store(unsalted := document("r") + " a question")
    erased = reset(json={"cache_salt": "hunter2"})
    local, folder = erased["cleared"]
    assert (erased["success"], local, erased["kept"]) == (True, "local", [])
    assert {cached(pair.ask(prompt, cache_salt="hunter2")) for prompt in prompts} == {(0, 0)}
    assert cached(pair.ask(unsalted)) == (2 * CHUNK, 0)
    pair.wait_until_idle()
    assert reset() == {"success": True, "cleared": ["local"], "kept": [folder]}
    assert cached(pair.ask(unsalted)) == (0, 2 * CHUNK)
    assert reset(json={"cache_slat": "a"})["error"]["code"] == 400
    assert reset(headers={"Authorization": ""})["error"]["code"] == 401
    assert "hunter2" not in pair.log


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_aborts_its_request(pair, stream):
    def aborted():
        return sum(pair.metric("vllm:request_success_total", finished_reason="abort").values())

    pair.wait_until_idle()
    before = aborted()
    body = json.dumps({"prompt": "a", "max_tokens": None, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
    with closing(socket.create_connection(("127.0.0.1", pair.http.base_url.port))) as client:
        client.sendall((head + body).encode())
        wait_for(lambda: any(pair.running().values()))
        assert pair.http.get("/load").json() == {"server_load": 1}
    wait_for(lambda: aborted() == before + 1, timeout=20)
    assert pair.http.get("/load").json() == {"server_load": 0}


def test_a_killed_replica_fails_only_its_own_streams_and_returns_warm(pair):
    prompts = [document(letter) + " a question" for letter in "fghijk"]
    computed = [pair.store(prompt) for prompt in prompts]
    by_replica = {response.headers["x-replica"]: prompt for prompt, response in zip(prompts, computed, strict=True)}
    victim, survivor = by_replica
    with ExitStack() as stack:
        streams = [pair.open_stream(stack, prompt) for prompt in [*by_replica.values()] * 2]
        assert [replica for replica, _ in streams] == [victim, survivor] * 2
        pair.process_of(victim).kill()
        for _, lines in streams[::2]:
            rest = list(filter(None, lines))
            assert (events(rest)[-1]["error"]["code"], rest[-1]) == (503, "data: [DONE]")
        assert {pair.ask(f"{number} is new").headers["x-replica"] for number in range(5)} == {survivor}
        assert pair.http.get("/health").status_code == 200
        assert pair.running()[survivor] == 2

    (newcomer,) = wait_for(lambda: pair.running().keys() - {victim, survivor})
    pair.wait_until_idle()
    loaded = pair.ask(by_replica[victim])
    assert (loaded.headers["x-replica"], cached(loaded)) == (newcomer, (0, 2 * CHUNK))
    assert loaded.json()["choices"] == computed[prompts.index(by_replica[victim])].json()["choices"]


def test_a_hung_replica_is_killed_its_streams_end_in_their_own_apis_error_and_its_responses_stay(pair):
    endless, ask = {"ignore_eos": True, "stream": True}, [{"role": "user", "content": document("V")}]
    pair.wait_until_idle()
    first = pair.http.post("/v1/responses", json={"input": ask, "max_output_tokens": 1})
    with ExitStack() as stack:
        bodies = {"/v1/responses": {"input": ask}, "/v1/messages": {"messages": ask}}
        streams = [stack.enter_context(pair.http.stream("POST", at, json=one | endless)) for at, one in bodies.items()]
        (victim,) = {response.headers["x-replica"] for response in (first, *streams)}
        (process := pair.process_of(victim)).suspend()
        wait_for(lambda: not is_running(process), timeout=60)
        responses, messages = (list(filter(None, stream.iter_lines()))[-2:] for stream in streams)
    assert (responses[0], events(responses)[0]["code"]) == ("event: error", "server_error")
    assert (messages[0], events(messages)[0]["error"]["type"]) == ("event: error", "overloaded_error")
    going_on = {"input": "a", "max_output_tokens": 1, "previous_response_id": first.json()["id"]}
    assert pair.http.post("/v1/responses", json=going_on).status_code == 200


def test_a_root_path_json_logs_and_traces_reach_the_replicas(model, environment):
    with http_collector() as (endpoint, spans):
        flags = ["--root-path", "/llm", "--log-format", "json", "--otlp-traces-endpoint", endpoint]
        with serving(environment, model, "--replicas", 1, *flags) as served:
            http, body = served.http, {"prompt": "a", "max_tokens": 2}
            for base in (http.base_url, http.base_url.copy_with(path="/")):
                assert http.post(f"{base}v1/completions", json=body, headers=TRACEPARENT).status_code == 200
                assert http.get(f"{base}openapi.json").json()["servers"] == [{"url": "/llm"}]
                for path in ("health", "metrics", "", "docs/swagger-ui.css"):
                    assert http.get(f"{base}{path}", headers={"authorization": ""}).status_code == 200
            refused = http.post("/v1/messages", json={}, headers={"x-request-id": "by-replica"})
            stranger = http.post("/v1/messages", headers={"x-request-id": "by-front", "authorization": ""})
            assert refused.json()["type"] == stranger.json()["type"] == "error"
            wait_for(lambda: "by-replica" in served.log)
            served.process.terminate()
            assert served.process.wait(60) == 0
            lines = list(map(json.loads, served.log.splitlines()))
    refusals = {line["request_id"]: line.get("replica") for line in lines if "request_id" in line}
    assert refusals == {"by-replica": refused.headers["x-replica"], "by-front": None}
    assert sum("request_id" in line for line in lines) == 2
    assert [span.name for span in spans if span.trace_id.hex() == TRACE_ID].count("decode") == 2


def test_sigterm_drains_flushes_and_leaves_no_process(model, environment, mock_server, tmp_path):
    """Over TLS, which ends at the endpoint."""
    pem = tmp_path / "server.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    flags = ["--replicas", 1, "--kv-store", mock_server.url, "--ssl-certfile", pem, "--shutdown-timeout", 600]
    with serving(environment, model, *flags, verify=ssl.create_default_context(cafile=pem)) as served:
        family = psutil.Process(served.process.pid).children(recursive=True)
        mock_server.inject("delay", on="put", seconds=0.25)  # so that writes are still queued at the end
        with ExitStack() as stack, ThreadPoolExecutor() as threads:
            replica, endless = served.open_stream(stack, "a", skip_writing_prefix_cache=True)
            served.process_of(replica).suspend()
            answer = threads.submit(served.ask, "b" * 12 * CHUNK)
            wait_for(lambda: served.http.get("/load").json() == {"server_load": 2})
            served.process.terminate()
            wait_for(lambda: not listens(served))
            served.process_of(replica).resume()
            assert answer.result().json()["usage"]["completion_tokens"] == 8
            served.process.terminate()  # the second cuts the wait short
            assert events(endless)[-1]["error"]["code"] == 503
        assert served.process.wait(60) == 0
        assert "Traceback" not in served.log
    assert len(mock_server.chunks) == 12
    wait_for(lambda: not any(map(is_running, family)), timeout=20)


def listens(served):
    sockets = psutil.Process(served.process.pid).net_connections()
    return any(each.status == psutil.CONN_LISTEN and each.laddr.port == served.http.base_url.port for each in sockets)
