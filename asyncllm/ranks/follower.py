"""What a follower does for the leader: it builds its worker in step with it, and then runs its steps and copies."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial

from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.kvcache.paged import KVPool, PagedKV
from asyncllm.lora.targets import AdapterWeights
from asyncllm.ops.backend import Ops
from asyncllm.ops.rank_group import RankGroup
from asyncllm.ranks.channels import Channels
from asyncllm.ranks.follower_main import Fail, start_thread
from asyncllm.ranks.kv_copies import serve_gathers, serve_scatters
from asyncllm.ranks.launcher import Placement
from asyncllm.ranks.role import Decision, Role, describe_rank
from asyncllm.worker.executor import Executor, StepRunner
from asyncllm.worker.messages import SequenceInput, StepResult
from asyncllm.worker.runner import LaunchedStep


class Follower(Role):
    def __init__(self, rank: int, size: int, placement: Placement, channels: Channels, fail: Fail) -> None:
        self.ranks = RankGroup(rank, size, placement.ranks_on_device)
        self._host, self._channels, self._fail = placement.host, channels, fail
        self.wrap_runner = FollowingRunner

    def agree(self, decision: Decision) -> Decision:
        leaders: Decision = self._channels.steps.receive()
        return leaders

    def join(self, ops: Ops, fingerprint: str) -> None:
        self._channels.steps.send(describe_rank(ops, fingerprint))
        self.ranks.connect(self._channels.steps.receive(), self._host, ops.device)

    def whole_kv(self, ops: Ops, layout: PoolLayout, own: PagedKV) -> KVPool:
        """A follower has no offload of its own, but serves the leader's."""
        start_thread(partial(serve_gathers, own, self._channels.gathers), self._fail)
        start_thread(partial(serve_scatters, own, self._channels.scatters), self._fail)
        return own

    def run_steps(self, executor: Executor) -> None:
        """It ends only by an error, which is `EOFError` if the leader has gone."""
        self._channels.steps.send(None)  # it is ready
        while True:
            inputs, adapter_loads = self._channels.steps.receive()
            for slot, weights in adapter_loads.items():
                executor.load_adapter(slot, weights)
            executor.submit(inputs).add_done_callback(partial(_check, self._fail))

    def close(self) -> None:
        self.ranks.close()


class FollowingRunner:
    """After a step has failed here, the next one's collectives would meet those that rank 0 has for the failed one."""

    def __init__(self, runner: StepRunner, ops: Ops) -> None:
        self._runner, self._is_in_step = runner, True

    def launch(self, inputs: Sequence[SequenceInput], adapter_loads: Mapping[int, AdapterWeights]) -> LaunchedStep:
        if not self._is_in_step:
            raise RuntimeError("an earlier step has failed")
        self._is_in_step = False
        launched = self._runner.launch(inputs, adapter_loads)
        self._is_in_step = True
        return launched

    def close(self) -> None:
        self._runner.close()


def _check(fail: Fail, step: Future[StepResult]) -> None:
    if error := step.exception():
        fail(error)
