"""Logs a line of statistics at intervals, read from the same metrics that a scrape gets."""

import asyncio
import logging
import time
from typing import NamedTuple

from asyncllm.llm import AsyncLLM

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 10.0


class _Reading(NamedTuple):
    at: float
    values: dict[str, float]  # by name, so a value means something only if its metric has a single series

    @classmethod
    def take(cls, llm: AsyncLLM) -> "_Reading":
        samples = (sample for family in llm.registry.collect() for sample in family.samples)
        return cls(time.monotonic(), {sample.name.removeprefix("vllm:"): sample.value for sample in samples})


async def log_stats(llm: AsyncLLM, interval: float = INTERVAL_SECONDS) -> None:
    """Runs until it is cancelled. An interval in which the engine had nothing to do gets no line."""
    before = _Reading.take(llm)
    while True:
        await asyncio.sleep(interval)
        now = _Reading.take(llm)
        if line := _describe(before, now):
            logger.info("%s", line)
        before = now


def _describe(before: _Reading, now: _Reading) -> str | None:
    def added(counter: str) -> float:
        return now.values.get(f"{counter}_total", 0) - before.values.get(f"{counter}_total", 0)

    prompt, generated, seconds = added("prompt_tokens"), added("generation_tokens"), now.at - before.at
    running, waiting = now.values["num_requests_running"], now.values["num_requests_waiting"]
    if not (prompt or generated or running or waiting):
        return None
    parts = [
        f"Prompt {prompt / seconds:.1f} tokens/s",
        f"generation {generated / seconds:.1f} tokens/s",
        f"running {running:.0f}",
        f"waiting {waiting:.0f}",
        f"KV cache {now.values['kv_cache_usage_perc']:.1%}",
    ]
    if prompt:
        parts.append(f"found locally {added('prefix_cache_hits') / prompt:.1%}")
    if added("external_prefix_cache_queries"):
        parts.append(f"loaded {added('external_prefix_cache_hits') / prompt:.1%}")
    if drafted := added("spec_decode_num_draft_tokens"):
        parts.append(f"drafts accepted {added('spec_decode_num_accepted_tokens') / drafted:.1%}")
    if preemptions := added("num_preemptions"):
        parts.append(f"preempted {preemptions:.0f}")
    return ", ".join(parts)
