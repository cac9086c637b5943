"""Sends requests, and compares their answers with those of an engine that has no caches."""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import suppress

import httpx

from tests.soak.traffic import EMBEDDINGS


class Client:
    """`events` counts what happened, and `failures` says what went wrong."""

    def __init__(self, http, reference_url):
        self.http, self._reference_url = http, reference_url
        self.events, self.failures = Counter(), []

    async def check(self, url, ask):
        """Returns how many prompt tokens a cache supplied, if the answer says."""
        try:
            bodies = await self.send(url, ask.route, ask.body)
            expected = await self.send(self._reference_url, ask.route, ask.body | {"stream": False})
        except httpx.HTTPError as error:
            self.failures.append(f"a request failed: {error!r}: {ask}")
            return 0
        self.events[f"{ask.kind} requests"] += 1
        if ask.route == EMBEDDINGS:
            same = repr(bodies[0]["data"]) == repr(expected[0]["data"])
        else:
            choices = _choices(bodies)
            same = choices == _choices(expected)
            self.events["tokens compared"] += sum(len(choice["tokens"]) for choice in choices.values())
            self.events["requests with n > 1"] += len(choices) > 1
        if not same:
            self.failures.append(f"an answer differs from the reference: {ask}")
        return ((bodies[-1].get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    async def abandon(self, url, ask, seconds):
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.send(url, ask.route, ask.body)
            return
        self.events["disconnects"] += 1

    async def send(self, url, route, body):
        """The response's body, or each of its events."""
        response = await self.http.post(url + route, json=body)
        if response.status_code != 200:
            raise httpx.HTTPError(f"{response.status_code} {response.text}")
        if not body.get("stream"):
            return [response.json()]
        *events, last = response.text.removesuffix("\n\n").split("\n\n")
        bodies = [json.loads(event.removeprefix("data: ")) for event in events]
        if last != "data: [DONE]" or any("error" in body for body in bodies):
            raise httpx.HTTPError(f"a stream ended with {response.text[-300:]!r}")
        return bodies


def _choices(bodies):
    """Gives streamed and whole answers one form. Logprobs are compared as text, which tells any two floats apart."""
    choices = defaultdict(lambda: {"tokens": [], "logprobs": [], "text": ""})
    for part in (part for body in bodies for part in body["choices"]):
        choice, logprobs = choices[part["index"]], part.get("logprobs") or {}
        completion = zip(logprobs.get("token_logprobs", []), logprobs.get("top_logprobs", []), strict=True)
        choice["tokens"] += part.get("token_ids") or []
        choice["logprobs"] += map(repr, logprobs.get("content") or completion)
        choice["text"] += part.get("text") or (part.get("message") or part.get("delta") or {}).get("content") or ""
        choice["finish_reason"] = part["finish_reason"]
    assert all(len(choice["tokens"]) == len(choice["logprobs"]) > 0 for choice in choices.values()), bodies
    return choices
