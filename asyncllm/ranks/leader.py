"""Rank 0: it starts the followers, hands them each step, and ends them all if one of them fails."""

import os
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product

from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.kvcache.paged import KVPool, PagedKV
from asyncllm.lora.targets import HEAD, AdapterWeights
from asyncllm.ops.backend import Ops
from asyncllm.ops.rank_group import RankGroup
from asyncllm.ranks.channels import Channels
from asyncllm.ranks.follower_main import Job
from asyncllm.ranks.launcher import Launcher, Placement
from asyncllm.ranks.role import Decision, Role, describe_rank
from asyncllm.ranks.watchdog import START_SECONDS, RankError, Watchdog
from asyncllm.ranks.whole_kv import WholeKV
from asyncllm.types.errors import StartupError
from asyncllm.worker.executor import StepRunner
from asyncllm.worker.messages import SampleSpec, SequenceInput, SequenceResult
from asyncllm.worker.runner import LaunchedStep

# A follower's tokens are never used, so it takes the cheapest way to one.
_GREEDY = SampleSpec(0, 0.0, 0, 1.0, 0.0, None, None, None)
# On a GPU, the wait for the other ranks can't be told apart from a step's own work. So a step gets the watchdog's
# patience once more for each of this many rows.
PATIENT_ROWS = 1024
# A launch there gets this many times as much, since it may also fill adapters' slots or compile a kernel.
LAUNCH_PATIENCE = 6
# A collective with another machine gives up this long after the watchdog, which can name the cause.
WATCHDOG_LEAD_SECONDS = 3


class Leader(Role):
    def __init__(self, launcher: Launcher, on_failure: Callable[[RankError], None]) -> None:
        """`on_failure` is a bound method. It is held weakly, so that an engine that is dropped ends its followers."""
        self.launcher, self.placement = launcher, launcher.placements[0]
        self.ranks = RankGroup(0, len(launcher.placements), self.placement.ranks_on_device)
        try:
            self._followers = [Channels.over(connections) for connections in launcher.start()]
        except BaseException:
            launcher.kill()
            raise
        end_followers = partial(_end_followers, launcher, self._followers)
        fail = partial(_fail, weakref.WeakMethod(on_failure), end_followers, self.ranks)
        self._watchdog = Watchdog([one.pulse for one in self._followers], fail)
        self._kv: WholeKV | None = None
        self.ranks.waiting = self._watchdog.waiting
        self.wrap_runner = partial(LeadingRunner, self._followers, self._watchdog)
        self._end = weakref.finalize(self, _end, os.getpid(), self._watchdog, end_followers, self._followers)
        self._end.atexit = False  # the followers exit with us anyway, and a store may be flushed until then

    @contextmanager
    def starting(self, make_job: Callable[[int, Placement], Job], patience_seconds: float) -> Iterator[None]:
        """For the time in which the ranks build their workers. A follower's failure becomes a `StartupError`."""
        self._watchdog.patience_seconds = max(patience_seconds, START_SECONDS)
        try:
            with self._watchdog.together():
                for rank, follower in enumerate(self._followers, 1):
                    follower.steps.send(make_job(rank, self.launcher.placements[rank]))
            yield
            with self._watchdog.together():
                for follower in self._followers:
                    follower.steps.receive()  # it is ready
        except (OSError, RuntimeError) as error:
            if cause := self._watchdog.find_cause():
                raise StartupError(cause) from error
            raise
        self._watchdog.patience_seconds = patience_seconds
        self._limit_waits_for_other_machines()

    def agree(self, decision: Decision) -> Decision:
        with self._watchdog.together():
            _send_to_all(self._followers, decision)
        return decision

    def join(self, ops: Ops, fingerprint: str) -> None:
        with self._watchdog.together():
            described = [follower.steps.receive() for follower in self._followers]
        for (rank, theirs), (name, ours) in product(enumerate(described, 1), describe_rank(ops, fingerprint).items()):
            if theirs[name] != ours:
                raise StartupError(
                    f"ranks 0 and {rank} differ in their {name} ({ours} and {theirs[name]}): give every machine the "
                    "same install, settings and files, and pin a model from the hub with --revision"
                )
        host = self.placement.host
        self.ranks.connect(self.agree((host, self.ranks.listen(host))), host, ops.device)
        self._limit_waits_for_other_machines()

    def whole_kv(self, ops: Ops, layout: PoolLayout, own: PagedKV) -> KVPool:
        self._kv = WholeKV(ops, layout, own, self._followers, self._watchdog)
        return self._kv

    def close(self) -> None:
        self._end()
        if self._kv:
            self._kv.close()
        self.ranks.close()

    def _limit_waits_for_other_machines(self) -> None:
        if any(other.host != self.placement.host for other in self.launcher.placements):
            self.ranks.limit_waits(self._watchdog.patience_seconds + WATCHDOG_LEAD_SECONDS)


class LeadingRunner:
    """Sends each step to the followers just before it runs here, on the runner's thread."""

    def __init__(self, followers: Sequence[Channels], watchdog: Watchdog, runner: StepRunner, ops: Ops) -> None:
        self._followers, self._watchdog, self._runner = followers, watchdog, runner
        self._is_async = ops.device.type != "cpu"

    def launch(self, inputs: Sequence[SequenceInput], adapter_loads: Mapping[int, AdapterWeights]) -> LaunchedStep:
        """On the CPU a step may take any time, since there each collective is timed by itself."""
        patience = 1 + sum(len(one.tokens) for one in inputs) / PATIENT_ROWS
        timed = self._watchdog.waiting(LAUNCH_PATIENCE * patience) if self._is_async else nullcontext()
        with self._watchdog.together(), timed:
            loads = {slot: _without_head(weights) for slot, weights in adapter_loads.items()}
            _send_to_all(self._followers, ([*map(_without_sampling, inputs)], loads))
            launched = self._runner.launch(inputs, adapter_loads)
        return launched._replace(results=partial(self._results, launched, patience))

    def close(self) -> None:
        self._runner.close()

    def _results(self, launched: LaunchedStep, patience: float) -> list[SequenceResult]:
        with self._watchdog.together(), self._watchdog.waiting(patience):
            return launched.results()


def _without_sampling(one: SequenceInput) -> SequenceInput:
    """It keeps the rows that go through the head, since each rank computes a share of their logits."""
    return one._replace(sample=one.sample and _GREEDY, prompt_top=0, for_draft_model=None)


def _without_head(weights: AdapterWeights) -> AdapterWeights:
    return weights._replace(tables={name: table for name, table in weights.tables.items() if name != HEAD})


def _send_to_all(followers: Sequence[Channels], message: object) -> None:
    pickled = pickle.dumps(message)
    for follower in followers:
        follower.steps.send_bytes(pickled)


def _fail(
    notify: "weakref.WeakMethod[Callable[[RankError], None]]",
    end_followers: Callable[[], None],
    ranks: RankGroup,
    error: RankError,
) -> None:
    """The engine is told first, since the rest may take a while."""
    if on_failure := notify():
        on_failure(error)
    end_followers()
    ranks.abort()


def _end_followers(launcher: Launcher, followers: Sequence[Channels]) -> None:
    for follower in followers:
        follower.hang_up()
    launcher.kill()


def _end(owner: int, watchdog: Watchdog, end_followers: Callable[[], None], followers: Sequence[Channels]) -> None:
    if os.getpid() == owner:  # a fork shares the connections, and must not hang up on its parent's followers
        watchdog.stop()
        end_followers()
        watchdog.join()
        for follower in followers:
            follower.close()
