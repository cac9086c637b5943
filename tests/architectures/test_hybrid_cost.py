"""The scheduler's cost model is told how large a hybrid's state is."""

import pytest

from asyncllm import AsyncLLM


async def test_a_states_size_is_counted_against_the_bytes_of_the_weights(written):
    async with AsyncLLM(written("qwen3_5").folder, device="cpu", dtype="float32") as llm:
        cost, layout = llm._core._cost_model._model, llm._core._executor.runner.kv.layout
    # Both are float32 here. A row's multiply-adds also include some on the state, which read no weight.
    assert cost.state_size == pytest.approx(layout.state_floats / (cost.per_token + cost.per_logit_row), rel=0.25)
