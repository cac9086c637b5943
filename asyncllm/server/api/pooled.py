"""Runs the inputs of a request that pools: for embeddings, scores or labels."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import fields
from typing import Literal, TypeVar

import anyio

from asyncllm.server.api.fields import EngineRequest
from asyncllm.server.http.budget import current_charge
from asyncllm.server.http.time_slices import pause
from asyncllm.server.http.trace import current_trace
from asyncllm.types.outputs import PoolingRequestOutput
from asyncllm.types.pooling_params import PoolingParams, PoolingTask

INPUTS_A_TURN = 16  # short inputs are tokenized on the loop, so other requests get a turn after this many
INPUT_BYTES = 2**16  # an estimate of one input's memory: its request in the engine, and its vector

_Input = TypeVar("_Input")


class PoolingRequest(EngineRequest, kw_only=True):
    use_activation: bool | None = None
    prompt_name: str | None = None
    truncation_side: Literal["left", "right"] = "right"

    def pooling_params(self, task: PoolingTask) -> PoolingParams:
        return PoolingParams(task=task, **{name: getattr(self, name) for name in _NAMES & set(self.__struct_fields__)})

    def _answer_room(self) -> int:
        return 0


_NAMES = {field.name for field in fields(PoolingParams)}


async def pool_all(
    id_prefix: str, inputs: Sequence[_Input], pool: Callable[[_Input, str], AsyncIterator[PoolingRequestOutput]]
) -> tuple[str, dict[int, PoolingRequestOutput]]:
    """`pool` gets an input and its id. Returns the response's id, and by index the outputs that were not aborted."""
    charge, response_id = current_charge.get(), f"{id_prefix}-{current_trace.get().id}"
    charge.resize(charge.size + INPUT_BYTES * len(inputs))
    outputs: dict[int, PoolingRequestOutput] = {}

    async def run(index: int) -> None:
        async for output in pool(inputs[index], f"{response_id}-{index}"):
            outputs[index] = output

    async with anyio.create_task_group() as group:
        for index in range(len(inputs)):
            group.start_soon(run, index)
            if index % INPUTS_A_TURN == INPUTS_A_TURN - 1:
                await pause()
    return response_id, dict(sorted(outputs.items()))
