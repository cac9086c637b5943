"""The engine and its executor share nothing but plain messages."""

import pickle
from concurrent.futures import Future
from dataclasses import replace

from asyncllm import AsyncLLM, StructuredOutputsParams
from tests.engine.helpers import PROMPT, SEEDED, bits, run
from tests.engine.scheduling.simulation import Oracle

REQUESTS = [
    replace(SEEDED, prompt_logprobs=2, min_tokens=3, logit_bias={5: 2.0}),
    replace(SEEDED, presence_penalty=1.5, repetition_penalty=1.3, max_tokens=40),
    replace(SEEDED, structured_outputs=StructuredOutputsParams(regex="[a-d]{20}"), bad_words=["ab"]),
]


class Pickling:
    """Passes every message through bytes, as an executor in another process would."""

    def __init__(self, executor):
        self._executor, self.inputs = executor, []

    def submit(self, inputs):
        self.inputs += (copies := pickle.loads(pickle.dumps(inputs)))
        step = Future()
        self._executor.submit(copies).add_done_callback(
            lambda done: step.set_result(pickle.loads(pickle.dumps(done.result())))
        )
        return step


async def test_messages_that_went_through_bytes_give_the_same_bits(tiny_model):
    async with AsyncLLM(tiny_model, enable_prefix_caching=False, max_num_batched_tokens=40) as llm:
        expected = [await run(llm, PROMPT, params) for params in REQUESTS]
        llm._core._executor = executor = Pickling(llm._core._executor)
        llm._core.scheduler._drafter = Oracle(lambda _: PROMPT + expected[0].outputs[0].token_ids, honesty=1)
        found = [await run(llm, PROMPT, params) for params in REQUESTS]
    assert list(map(bits, found)) == list(map(bits, expected))
    assert found[0].prompt_logprobs == expected[0].prompt_logprobs
    assert any(one.drafted for one in executor.inputs)
