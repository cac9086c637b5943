"""What a process that serves an engine tells its operator: a summary at start, statistics, and traces."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fastapi import FastAPI

from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.config.trace_settings import TraceSettings
from asyncllm.llm import AsyncLLM
from asyncllm.server.admin.stats import log_stats

logger = logging.getLogger(__name__)


@contextmanager
def reporting(app: FastAPI, llm: AsyncLLM, traces: TraceSettings, *, with_stats: bool) -> Iterator[None]:
    """Enter it on the engine's loop, before the app's first request."""
    formats = _describe_formats(app.state.chat_format)
    logger.info("asyncllm %s, with a context of %d tokens; %s", app.version, llm.max_model_len, formats)
    with ExitStack() as stack:
        if traces.otlp_traces_endpoint:
            from asyncllm.server.otel.export import export_traces

            stack.enter_context(export_traces(app, llm.served_model_names[0], traces))
        if with_stats:
            stack.callback(asyncio.create_task(log_stats(llm)).cancel)
        yield


def _describe_formats(chat_format: ChatFormat) -> str:
    tools, thoughts = chat_format.tools, chat_format.thoughts
    if tools.calls:
        calls = tools.calls.name
    else:
        calls = "unknown, so name a --tool-call-parser" if tools.is_native else "none, so a plain one is used"
    return f"call format: {calls}; thought format: {thoughts.name if thoughts else 'none'}"
