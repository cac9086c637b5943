"""The cost model with recurrent states, in Qwen3.5-0.8B's proportions. A step's time is a formula, and not measured."""

import pytest

from asyncllm.engine.scheduling.cost_model import MAX_STRETCH
from tests.engine.scheduling.timeline import Timeline

WEIGHTS, STATE = 500, 18  # MiB


def step_seconds(sequences, drafted=0, prompt_rows=0):
    """The weights take 25 ms to read, and a row takes 2 ms of arithmetic."""
    reading = 0.025 * (WEIGHTS + STATE * (2 * sequences + drafted)) / WEIGHTS
    return (reading**4 + (0.002 * (sequences + drafted + prompt_rows)) ** 4) ** 0.25


def seconds(inputs):
    return step_seconds(len(inputs), prompt_rows=sum(len(planned.tokens) - 1 for planned in inputs))


def decoding(config, streams):
    timeline = Timeline(config, seconds, speculation=False, state_size=STATE / WEIGHTS)
    for _ in range(streams):
        timeline.add([1] * 200, [2] * 100)
    timeline.run(30)
    return timeline


@pytest.mark.parametrize("streams", [1, 4])
def test_each_draft_row_is_known_to_write_a_copy_of_the_state(config, streams):
    timeline = decoding(config, streams)
    really = step_seconds(streams, drafted=5) / step_seconds(streams)
    assert timeline.cost_model.draft_slowdown(timeline.steps[-1])(5) == pytest.approx(really, rel=0.04)


def test_a_prompt_may_take_longer_where_more_sequences_are_about_to_bring_their_states(config):
    cost_model = decoding(config, 1).cost_model
    rows = cost_model.prefill_limit([230], joining=8)(0, 512, False)
    assert step_seconds(2, prompt_rows=rows) == pytest.approx(MAX_STRETCH * step_seconds(8), rel=0.1)
