"""A step's work does not grow with the queue, the cache or the answer. Lines and bytes are counted, never time."""

import sys
import tracemalloc
from types import SimpleNamespace

import torch

from asyncllm import SamplingParams
from asyncllm.engine.requests.request import Request
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.lora.slots import Slots
from asyncllm.types.inputs import Prompt
from asyncllm.types.sampling_params import RequestOutputKind
from asyncllm.worker.logits_processors import process_logits
from asyncllm.worker.messages import SequenceResult
from tests.engine.scheduling.simulation import Simulation
from tests.engine.scheduling.timeline import Timeline


def lines_run(action, times):
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        lines += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        for _ in range(times):
            action()
    finally:
        sys.settrace(before)
    return lines


def usual_bytes(action):
    """A copy is one line, but shows here. The median leaves out a list's rare growth."""
    peaks = []
    for _ in range(9):
        tracemalloc.start()
        action()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return sorted(peaks)[4]


def test_with_a_long_queue_and_a_full_cache():
    def cost(size):
        simulation = Simulation(num_blocks=size, sequences=2)
        blocks = simulation.pool.take(size)
        for block in blocks:
            simulation.pool.publish(block, block.to_bytes(32))
        simulation.pool.release(blocks)
        for index in range(size):
            simulation.add([index] * 6)
        return lines_run(lambda: (simulation.plan(), simulation.complete()), 12)

    assert cost(5000) <= cost(50) * 1.05


def test_with_a_long_queue_for_adapters():
    def cost(size):
        loads, started = [], []
        slots = Slots(1, lambda slot, _: loads.append(slot), lambda user, _: started.append(user), None)
        for user in range(size):
            slots.enter(user, SimpleNamespace(digest=user.to_bytes(4)), (0, user))

        def serve_one():
            slots.grant()
            slots.loaded(loads.pop())
            slots.leave(started[-1])

        lines = lines_run(serve_one, 12)
        assert started == list(range(12))
        return lines

    assert cost(5000) <= cost(50) * 1.05


def test_with_a_long_answer_that_is_being_guessed(config):
    def cost(length):
        timeline = Timeline(config)
        timeline.add([1, 2, 3], list(range(10, length + 200)))
        timeline.run(length)
        return lines_run(lambda: timeline.run(1), 64), usual_bytes(lambda: timeline.run(1))

    (lines, nbytes), (few_lines, few_bytes) = cost(3200), cost(320)
    assert lines <= few_lines * 1.05
    assert nbytes <= few_bytes * 1.2


def test_a_block_table_grows_without_being_copied():
    simulation = Simulation()
    simulation.add([1], max_tokens=40)
    simulation.run()
    assert len({id(step[0].blocks) for step in simulation.history}) == 1


async def test_with_a_long_answer_that_has_penalties_stop_strings_and_deltas(llm):
    params = SamplingParams(max_tokens=9999, presence_penalty=1, stop=["abd"], output_kind=RequestOutputKind.DELTA)
    tokens, logits = llm.tokenizer.encode("abc"), torch.zeros(1, 300)

    def cost(length):
        sequence = Sequence(0, [5], params, block_size=16)
        request = Request("", Prompt(None, [5], None), params, llm.tokenizer, 0.0, [sequence])
        (answer,) = request.answers

        def step():
            token = tokens[sequence.planned % 3]
            process_logits(logits, {0: sequence.plan(1)}, None, torch.from_numpy)
            sequence.apply_result(SequenceResult(token))
            assert answer.push(token, None) is None
            request.notify(answer)
            request._read()

        for _ in range(length):
            step()
        return lines_run(step, 30), usual_bytes(step)

    (lines, nbytes), (few_lines, few_bytes) = cost(3000), cost(300)
    assert lines <= few_lines * 1.05
    assert nbytes <= few_bytes * 1.2
