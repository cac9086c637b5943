"""Makes a request's spans once it has ended, from the times that the engine keeps. They hold no text of a user's."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from asyncllm.engine.requests.request import Answer, Request, watch_requests
from asyncllm.server.http.auth import is_open
from asyncllm.server.http.error_shapes import route_path
from asyncllm.server.http.redaction import redact_path
from asyncllm.server.http.trace import current_trace

MAX_DETAILED_ANSWERS = 16  # a request may have a thousand, and each span takes time on the event loop

Attributes = dict[str, str | int | float | list[str]]


class Phase(NamedTuple):
    name: str
    began: float  # on the monotonic clock, like all of the engine's times
    ended: float
    attributes: Attributes


class RequestSpans:
    """Middleware. Each POST gets a span, and each of its answers gives that span a child for every phase."""

    def __init__(self, app: ASGIApp, tracer: Tracer, model: str) -> None:
        self._app = app
        self._tracer = tracer
        self._model = model

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or is_open("POST", path := route_path(scope)):
            return await self._app(scope, receive, send)
        # `tracestate` is left out, since the SDK would log whatever text a client puts in a malformed one.
        parent = TraceContextTextMapPropagator().extract({"traceparent": Headers(scope=scope).get("traceparent", "")})
        span = self._tracer.start_span("POST", parent, SpanKind.SERVER)
        with watch_requests() as requests:
            try:
                await self._app(scope, receive, send)
            finally:
                if span.is_recording():
                    _describe_response(span, path)
                    if requests:
                        self._describe_answers(span, requests)
                span.end()

    def _describe_answers(self, span: Span, requests: Sequence[Request]) -> None:
        answers = [answer for request in requests for answer in request.answers]
        now, context = time.monotonic(), set_span_in_context(span)
        epoch_ns = time.time_ns() - int(now * 1e9)
        span.update_name("llm_request")
        span.set_attributes({"gen_ai.response.model": self._model, **_usage(requests), **_latencies(answers[0], now)})
        for index, answer in enumerate(answers[:MAX_DETAILED_ANSWERS]):
            for name, began, ended, attributes in _phases(answer, now):
                attributes["asyncllm.answer"], start_ns = index, epoch_ns + int(began * 1e9)
                child = self._tracer.start_span(name, context, attributes=attributes, start_time=start_ns)
                child.end(epoch_ns + int(ended * 1e9))


def _describe_response(span: Span, path: str) -> None:
    trace = current_trace.get()
    span.set_attributes({"http.request.method": "POST", "url.path": redact_path(path), "gen_ai.request.id": str(trace)})
    if trace.status:
        span.set_attribute("http.response.status_code", trace.status)
    # A stream that fails has already sent its 200. With no status at all, an exception is on its way to become a 500.
    if (status := trace.failure.status if trace.failure else trace.status or 500) >= 400:
        span.set_attribute("error.type", str(status))
    if status >= 500:
        span.set_status(StatusCode.ERROR)


def _usage(requests: Sequence[Request]) -> Attributes:
    answers = [answer for request in requests for answer in request.answers]
    prompts, params = [request.answers[0].sequence for request in requests], requests[0].params
    usage: Attributes = {
        "gen_ai.usage.prompt_tokens": sum(one.prompt_length for one in prompts),
        "gen_ai.usage.cache_read.input_tokens": sum(one.local_tokens + one.remote_tokens for one in prompts),
    }
    if prompts[0].pooler:  # an embedding samples nothing
        return usage
    return usage | {
        "gen_ai.usage.completion_tokens": sum(map(_generated, answers)),
        "gen_ai.request.max_tokens": prompts[0].max_length - prompts[0].prompt_length,
        "gen_ai.request.temperature": float(params.temperature),
        "gen_ai.request.top_p": float(params.top_p),
        "gen_ai.request.n": params.n,
        "gen_ai.response.finish_reasons": [one.finish_reason or "error" for one in answers[:MAX_DETAILED_ANSWERS]],
    }


def _latencies(answer: Answer, now: float) -> Attributes:
    """vLLM's attributes, measured as the histograms of the same names are. A time that never came is 0."""
    arrived, scheduled = answer.request.arrived_at, answer.scheduled_at
    intervals = {
        "e2e": (arrived, now),
        "time_in_queue": (arrived, scheduled),
        "time_to_first_token": (arrived, answer.first_token_at),
        "time_in_model_prefill": (scheduled, answer.first_token_at),
        "time_in_model_decode": (answer.first_token_at, answer.last_token_at),
        "time_in_model_inference": (scheduled, answer.last_token_at),
    }
    return {f"gen_ai.latency.{name}": ended - began for name, (began, ended) in intervals.items() if ended}


def _phases(answer: Answer, now: float) -> Iterator[Phase]:
    """A load races the prefill, so those two may overlap. A phase that was cut short ends `now`."""
    sequence, load = answer.sequence, answer.sequence.load_times
    started = load[0] if load else answer.scheduled_at
    yield Phase("queue", answer.request.arrived_at, started or now, {})
    if load:
        by_store = {f"asyncllm.tokens.{store}": tokens for store, tokens in sequence.tokens_by_store.items()}
        yield Phase("load", *load, {"asyncllm.tokens": sequence.remote_tokens, **by_store})
    if answer.scheduled_at:
        computed = sequence.prompt_length - sequence.local_tokens - sequence.remote_tokens
        yield Phase("prefill", answer.scheduled_at, answer.first_token_at or now, {"asyncllm.tokens": computed})
    if answer.first_token_at and not sequence.pooler:
        counts: Attributes = {"asyncllm.tokens": _generated(answer), "asyncllm.preemptions": sequence.preemptions}
        yield Phase("decode", answer.first_token_at, answer.last_token_at, counts)


def _generated(answer: Answer) -> int:
    return len(answer.sequence.tokens) - answer.sequence.prompt_length
