"""Spans, through the real SDK and exporter."""

import asyncio
import threading
import time
from contextlib import ExitStack, asynccontextmanager

import pytest

from asyncllm.config.trace_settings import TraceSettings
from asyncllm.server import create_app
from asyncllm.server.otel import export
from asyncllm.server.otel.spans import MAX_DETAILED_ANSWERS
from tests.collector import PARENT_ID, TRACE_ID, TRACEPARENT, attributes, http_collector
from tests.server.conftest import ENDLESS, serving

SHORT = {"prompt": "a secret " * 8, "max_tokens": 3, "ignore_eos": True, "cache_salt": "secret"}


@asynccontextmanager
async def traced(model, endpoint, app_options=None, **settings):
    with ExitStack() as stack:

        def make_app(llm, **options):
            app = create_app(llm, **options)
            stack.enter_context(export.export_traces(app, "tiny", TraceSettings(otlp_traces_endpoint=endpoint)))
            return app

        async with serving(model, app_options, make_app, **settings) as served:
            yield served


def family(spans, request_id):
    (root,) = [span for span in spans if attributes(span).get("gen_ai.request.id") == request_id]
    return root, [span for span in spans if span.parent_span_id == root.span_id]


@pytest.mark.usefixtures("certain_hits")
async def test_a_request_has_its_phases_under_the_callers_span(tiny_model):
    began = time.time_ns()
    with http_collector() as (endpoint, spans):
        async with traced(tiny_model, endpoint, kv_store="mem://", kv_chunk_size=16) as served:
            await served.llm.prefetch({"prompt": SHORT["prompt"], "cache_salt": "secret"})
            await served.llm.reset_prefix_cache()
            body = SHORT | {"request_id": "a", "temperature": 0.5}
            usage = (await served.http.post("/v1/completions", json=body, headers=TRACEPARENT)).json()["usage"]
    root, children = family(spans, "a")
    assert (root.name, root.trace_id.hex(), root.parent_span_id.hex()) == ("llm_request", TRACE_ID, PARENT_ID)
    assert [span.name for span in children] == ["queue", "load", "prefill", "decode"]
    edges = [edge for span in children for edge in (span.start_time_unix_nano, span.end_time_unix_nano)]
    edges = [began, root.start_time_unix_nano, *edges, root.end_time_unix_nano, time.time_ns()]
    assert edges == sorted(edges)
    prompt, loaded = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    assert loaded == 64
    assert [attributes(span)["asyncllm.tokens"] for span in children[1:]] == [loaded, prompt - loaded, 3]
    told = {name.removeprefix("gen_ai."): value for name, value in attributes(root).items()}
    expected = {"usage.prompt_tokens": prompt, "usage.completion_tokens": 3, "request.temperature": 0.5}
    assert expected.items() <= told.items()
    decoding = (children[3].end_time_unix_nano - children[3].start_time_unix_nano) / 1e9
    assert told["latency.time_in_model_decode"] == pytest.approx(decoding, abs=1e-6)
    assert told["latency.e2e"] > told["latency.time_to_first_token"] > told["latency.time_in_queue"] > 0
    assert "secret" not in str(spans)


async def test_every_ending_and_route_has_the_spans_that_it_earned(long_tiny_model):
    with http_collector() as (endpoint, spans):
        async with traced(long_tiny_model, endpoint, {"api_keys": ["key"]}) as served:

            def post(name, route, body, **headers):
                return served.http.post(route, json=body, headers={"x-api-key": "key", "x-request-id": name} | headers)

            await post("stranger", "/v1/completions", SHORT, **{"x-api-key": "wrong"})
            await post("unsampled", "/v1/completions", SHORT, traceparent=TRACEPARENT["traceparent"][:-1] + "0")
            await post("probe", "/ping", {})
            await post("refused", "/v1/completions", SHORT | {"max_tokens": -1}, traceparent="secret")
            await post("many", "/v1/completions", SHORT | {"n": 20, "stream": True})
            await post("embedded", "/v1/embeddings", {"input": ["secret", "b"]})
            await post("responded", "/v1/responses", {"input": "secret", "max_output_tokens": 1})
            gone = asyncio.create_task(post("gone", "/v1/completions", ENDLESS))
            await served.until(num_requests_running=1)
            gone.cancel()
            await served.until_aborted()
            failed = asyncio.create_task(post("failed", "/v1/completions", ENDLESS | {"stream": True}))
            await served.until(num_requests_running=1)
            await served.llm.aclose()
            await failed
    names = [attributes(span).get("gen_ai.request.id") for span in spans]
    assert list(filter(None, names)) == ["refused", "many", "embedded", "responded", "gone", "failed"]
    refused, children = family(spans, "refused")
    assert (attributes(refused)["error.type"], refused.status.code, children) == ("400", 0, [])
    many, children = family(spans, "many")
    assert (attributes(many)["gen_ai.usage.completion_tokens"], len(children)) == (60, 3 * MAX_DETAILED_ANSWERS)
    assert [span.name for span in family(spans, "embedded")[1]] == ["queue", "prefill"] * 2
    assert attributes(family(spans, "gone")[0])["gen_ai.response.finish_reasons"].values[0].string_value == "abort"
    failed, _ = family(spans, "failed")
    assert (attributes(failed)["error.type"], failed.status.code) == ("503", failed.status.STATUS_CODE_ERROR)
    assert all(span.start_time_unix_nano <= span.end_time_unix_nano for span in spans)
    assert "secret" not in str(spans)


async def test_a_silent_collector_holds_up_neither_requests_nor_the_stop(tiny_model, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    monkeypatch.setattr(export, "FLUSH_SECONDS", 0.05)
    asked, may_answer = threading.Event(), threading.Event()
    with http_collector(lambda: (asked.set(), may_answer.wait())) as (endpoint, _), ExitStack() as stack:
        stack.callback(lambda: [one.join() for one in threading.enumerate() if one.name == "asyncllm-traces"])
        stack.callback(may_answer.set)
        async with traced(tiny_model, endpoint) as served:
            await served.http.post("/v1/completions", json=SHORT)
            await asyncio.to_thread(asked.wait)
            assert (await served.http.post("/v1/completions", json=SHORT)).status_code == 200
        assert "The last traces are lost" in caplog.text
