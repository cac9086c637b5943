"""Sends a plan's requests, and records when each part of each answer arrived."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from asyncllm.cli.bench.workloads import BenchPlan, SimulatedUser
from asyncllm.cli.client import OpenAIClient, ReportedUsage
from asyncllm.cli.report import ServerError


@dataclass
class RequestTiming:
    """One request's times, in seconds from when it was sent."""

    arrivals: list[float] = field(default_factory=list)  # one for each event that had text
    end: float = 0.0
    usage: ReportedUsage | None = None
    error: str | None = None


class LoadGenerator:
    def __init__(self, client: OpenAIClient, model: str, chat: bool, temperature: float, ignore_eos: bool) -> None:
        self._client, self._chat = client, chat
        self._fields = {"model": model, "temperature": temperature, "stream_options": {"include_usage": True}}
        self.ignore_eos = ignore_eos

    async def warm_up(self) -> None:
        """Sends one short request. If the server refuses `ignore_eos`, an extension of vLLM's, goes on without it."""
        try:
            await self._send([{"role": "user", "content": "Hello"}], 2)
        except ServerError as error:
            if not self.ignore_eos or error.status not in (400, 422):
                raise
            self.ignore_eos = False
            await self.warm_up()

    async def run(self, plan: BenchPlan, users: list[SimulatedUser], done: Callable[[RequestTiming], None]) -> None:
        slots, start = asyncio.Semaphore(plan.concurrency), time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for user in users:
                await asyncio.sleep(start + user.start - time.perf_counter())
                await slots.acquire()
                task = tasks.create_task(self._converse(user, plan.output_tokens, done))
                task.add_done_callback(lambda _: slots.release())

    async def _converse(self, user: SimulatedUser, max_tokens: int, done: Callable[[RequestTiming], None]) -> None:
        history: list[dict[str, str]] = []
        for turn, message in enumerate(user.messages):
            history.append({"role": "user", "content": message})
            try:
                answer, timing = await self._send(history, max_tokens)
            except ServerError as error:
                done(RequestTiming(error=str(error)))
                for _ in user.messages[turn + 1 :]:
                    done(RequestTiming(error="not sent, since an earlier turn failed"))
                return
            history.append({"role": "assistant", "content": answer})
            done(timing)

    async def _send(self, messages: list[dict[str, str]], max_tokens: int) -> tuple[str, RequestTiming]:
        body: dict[str, Any] = self._fields | {"max_tokens": max_tokens}
        if self.ignore_eos:
            body["ignore_eos"] = True
        if self._chat:
            route, body["messages"] = "chat/completions", messages
        else:
            route, body["prompt"] = "completions", "".join(message["content"] for message in messages)
        answer, timing, start = "", RequestTiming(), time.perf_counter()
        async for delta in self._client.stream(route, body):
            if delta.text or delta.reasoning:
                timing.arrivals.append(time.perf_counter() - start)
                answer += delta.text
            timing.usage = delta.usage or timing.usage
        timing.end = time.perf_counter() - start
        return answer, timing
