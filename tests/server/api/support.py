"""Tiny models that think and call tools, and the clients of each API."""

import json
from contextlib import asynccontextmanager

import anthropic

from asyncllm import StructuredOutputsParams
from tests.chat.tools.models import THINKERS
from tests.server.conftest import strict_json

FAMILY = THINKERS["special"]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
QUESTION = "What is the weather in Zürich?"
ZURICH = '{"city": "Zürich"}'


def call(name, arguments):
    return f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": {arguments}}}\n</tool_call>'


FULL_ANSWER = f"<think>Hmm.</think>Let me look.{call('weather', ZURICH)}{call('time', '{}')}"


@asynccontextmanager
async def anthropic_client(served, **options):
    options = {"api_key": "key", **options}
    async with anthropic.AsyncAnthropic(base_url=str(served.http.base_url), max_retries=0, **options) as client:
        yield client


async def named_events(served, route, **body):
    """A stream whose events are named, parsed strictly."""
    response = await served.http.post(route, json=body | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *events, end = response.text.split("\n\n")
    parsed = [strict_json(event.partition("\ndata: ")[2]) for event in events]
    assert [event.partition("\n")[0] for event in events] == [f"event: {one['type']}" for one in parsed]
    assert end == ""
    return parsed


class Script:
    """Records the prompts that reach the engine, and has the model write `answer` if there is one."""

    def __init__(self, llm):
        self.answer, self.prompts = None, []
        self._llm, self._submit = llm, llm.submit
        llm.submit = self.submit

    def submit(self, prompt, params, *arguments, **options):
        self.prompts.append(self._llm.tokenizer.decode(prompt["prompt_token_ids"], skip_special_tokens=False))
        if self.answer is not None:
            params.structured_outputs = StructuredOutputsParams(**FAMILY.saying(self.answer)["structured_outputs"])
        return self._submit(prompt, params, *arguments, **options)
