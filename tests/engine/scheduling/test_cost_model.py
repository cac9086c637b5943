"""A long prompt is cut to let the streams flow. Steps take the time of a formula, so nothing here is timed."""

from functools import partial
from itertools import pairwise
from statistics import median

import pytest
import torch

from asyncllm import AsyncLLM
from asyncllm.engine.scheduling.cost_model import MAX_STRETCH, StepCostModel
from asyncllm.models.spec import ModelSpec
from asyncllm.ops.reference.backend import ReferenceOps
from tests.engine.scheduling.timeline import Timeline, cpu, gpu, int8


def prompt_rows(timeline):
    return [len(planned.tokens) for inputs in timeline.steps for planned in inputs if len(planned.tokens) > 1]


@pytest.mark.parametrize(
    ("seconds", "device", "rows"),
    [(cpu, "cpu", 512), (int8, "cpu", 512), (partial(cpu, floor=0.03, row=0.003), "cpu", 512), (gpu, "cuda", 8192)],
    ids=["cpu", "int8", "a slower cpu", "gpu"],
)
@pytest.mark.parametrize("first_prompt", [2, 32])
def test_a_stream_flows_while_a_long_prompt_arrives(config, seconds, device, rows, first_prompt):
    timeline = Timeline(config, seconds, device, speculation=False, rows=rows)
    stream = timeline.add([1] * first_prompt, [2] * 600)
    timeline.run(20)
    long = timeline.add([3] * 4096, [4])
    timeline.run()
    gaps = [later - earlier for earlier, later in pairwise(timeline.times[stream])]
    assert timeline.times[long][0] < timeline.times[stream][-1]
    assert max(gaps) / median(gaps) == pytest.approx(MAX_STRETCH, rel=0.2)


def test_a_prompt_alone_is_not_cut_and_the_row_limit_holds_either_way(config):
    timeline = Timeline(config, speculation=False, rows=40)
    timeline.add([1] * 20, [2] * 30)
    timeline.run(10)
    timeline.add([3] * 390, [4])
    timeline.run()
    assert prompt_rows(timeline) == [20, *[39] * 10]
    timeline = Timeline(config)
    timeline.add([1] * 20, [2] * 30)
    timeline.run()
    timeline.steps.clear()
    timeline.add([3] * 4096, [4])
    timeline.run()
    assert prompt_rows(timeline) == [512] * 8


def test_a_crowd_of_prompts_loses_no_throughput(config):
    def serve(cuts):
        timeline = Timeline(config, speculation=False, cuts=cuts)
        timeline.add([1] * 32, [2] * 8)
        timeline.run()
        for _ in range(16):
            timeline.add([1] * 256, [2] * 64)
        return timeline.run(), len(timeline.steps)

    (seconds, steps), (uncut_seconds, uncut_steps) = serve(cuts=True), serve(cuts=False)
    assert seconds < 1.005 * uncut_seconds
    assert (steps - uncut_steps) / 16 == pytest.approx(1, abs=0.2)  # one more for each prompt


def test_a_prompt_goes_on_even_where_one_row_takes_too_long(config):
    timeline = Timeline(config, lambda inputs: 1.0 if len(inputs) > 1 else 0.001, speculation=False)
    timeline.add([1] * 2, [2] * 100)
    timeline.run(10)
    timeline.add([3] * 120, [4])
    timeline.run()
    assert prompt_rows(timeline) == [2, *[12] * 10]


async def test_the_first_estimate_is_faster_with_int8_and_with_avx512(tiny_model, config, monkeypatch):
    engine = partial(AsyncLLM, tiny_model, device="cpu")
    async with engine() as plain, engine(quantization="int8") as quantized:
        assert plain._core._cost_model.token_seconds > 2.1 * quantized._core._cost_model.token_seconds
    seconds = {}
    for capability in ("AVX2", "AVX512"):
        monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", partial(str, capability))
        seconds[capability] = StepCostModel(ModelSpec(config).cost, ReferenceOps(torch.float32).profile()).token_seconds
    assert seconds["AVX2"] == 2 * seconds["AVX512"]
