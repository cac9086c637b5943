"""The cost model on Qwen3-30B-A3B. A step's time follows from the experts that its rows draw, and is not measured."""

import math
import random
from itertools import pairwise
from statistics import mean, median

import pytest

from asyncllm.engine.scheduling.cost_model import MAX_STRETCH
from asyncllm.models.config import ModelConfig
from asyncllm.models.pooling import PoolingConfig
from asyncllm.models.spec import ModelSpec
from tests.engine.scheduling.timeline import Timeline

EXPERTS, TOP_K, LAYERS = 128, 8, 48
SETTINGS = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144}
SETTINGS |= {"num_hidden_layers": LAYERS, "num_attention_heads": 32, "head_dim": 128}
CONFIG = ModelConfig.from_settings(SETTINGS, None, PoolingConfig.of_mode(None))
EXPERT = 3 * 768 * 2048
OTHERS, HEAD = LAYERS * 2048 * (2 * 4096 + 2 * 512 + EXPERTS), 151936 * 2048
DRAW = random.Random(0)
# For each number of rows, how many experts they chose between them, on average.
DISTINCT = [
    mean(len({one for _ in range(rows) for one in DRAW.sample(range(EXPERTS), TOP_K)}) for _ in range(10))
    for rows in range(64)
]


def weights_read(rows):
    return OTHERS + HEAD + LAYERS * EXPERT * (DISTINCT[rows] if rows < len(DISTINCT) else EXPERTS)


def seconds(inputs):
    """A step of one row takes 60 ms to read its weights, and a row takes 6 ms of arithmetic."""
    rows = sum(len(planned.tokens) for planned in inputs)
    return ((0.06 * weights_read(rows) / weights_read(1)) ** 4 + (0.006 * rows) ** 4) ** 0.25


def test_a_row_does_only_its_own_experts_arithmetic_and_memory_holds_them_all():
    spec = ModelSpec(CONFIG)
    assert spec.cost.per_token == OTHERS + LAYERS * TOP_K * EXPERT
    assert spec.matrix_elements == OTHERS + 2 * HEAD + LAYERS * EXPERTS * EXPERT
    assert spec.matrix_elements == pytest.approx(30.5e9, rel=0.01)


@pytest.mark.parametrize("rows", [1, 2, 16, 60, 512])
def test_a_step_reads_each_chosen_expert_once(rows):
    assert ModelSpec(CONFIG).cost.weight_reads(rows) == pytest.approx(weights_read(rows) / weights_read(1), rel=0.03)


def test_experts_with_smaller_weights_count_for_less():
    always, experts = OTHERS + HEAD, LAYERS * EXPERT / 4
    cost = ModelSpec(CONFIG).cost._replace(expert_weight_size=1 / 4)
    assert cost.weight_reads(math.inf) == pytest.approx((always + EXPERTS * experts) / (always + TOP_K * experts))


@pytest.mark.parametrize("streams", [1, 16])
def test_a_drafts_rows_are_known_to_bring_more_experts_to_read(streams):
    timeline = Timeline(CONFIG, seconds, speculation=False)
    for _ in range(streams):
        timeline.add([1] * 2, [2] * 100)
    timeline.run(20)
    inputs = timeline.steps[-1]
    really = seconds(inputs + inputs[:1] * 4) / seconds(inputs)
    assert timeline.cost_model.draft_slowdown(inputs)(4) == pytest.approx(really, rel=0.05)


def test_the_time_to_read_weights_carries_over_to_another_number_of_streams():
    timeline = Timeline(CONFIG, seconds, speculation=False)
    for _ in range(16):
        timeline.add([1] * 2, [2] * 20)
    timeline.run(15)
    flops_only = timeline.cost_model._seconds(1, 0, median(timeline.cost_model._weight_read_seconds))
    assert flops_only == pytest.approx(0.06, rel=0.1)


@pytest.mark.parametrize("streams", [1, 16])
def test_a_prompt_beside_streams_is_not_cut_so_fine_that_reading_the_experts_takes_its_time(streams):
    timeline = Timeline(CONFIG, seconds, speculation=False, rows=2048)
    stream, *_ = [timeline.add([1] * 2, [2] * 200) for _ in range(streams)]
    timeline.run(20)
    began, long = timeline.now, timeline.add([3] * 4096, [4])
    timeline.run()
    gaps = [later - earlier for earlier, later in pairwise(timeline.times[stream])]
    assert MAX_STRETCH * 0.8 < max(gaps) / median(gaps) < MAX_STRETCH * 2
    assert timeline.times[long][0] - began < 1.25 * 4096 * 0.006
