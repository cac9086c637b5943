"""Two ranks on the CUDA back end, on the host runtime."""

import threading
from functools import partial

import pytest

from asyncllm.engine import build_ranks
from tests.cuda.host import HostRuntime
from tests.cuda.kinds import KINDS_FOR_RANKS, write_kind
from tests.cuda.test_kinds import ENGINE
from tests.oracle import random_prompt, scored_tokens
from tests.ranks.threads import ranks_in_threads


class RankRuntime(HostRuntime):
    _one_kernel = threading.Lock()  # the ranks are threads here, and the shim keeps shared memory in globals

    def _submit(self, run):
        def alone():
            with self._one_kernel:
                run()

        super()._submit(alone)

    def call(self, function, *tensors):
        """A capture keeps a collective, as it does NCCL's."""
        super()._submit(partial(function, *tensors))


@pytest.mark.usefixtures("no_checks")
def test_two_ranks_replay_the_bits_of_one(make_ops, tmp_path, monkeypatch):
    """The vocabulary is odd, so the second rank's logits begin at an address with little alignment."""
    runtimes = []

    def select_ops(*_, **__):
        ops = make_ops(runtime=RankRuntime())
        ops.call = ops.runtime.call
        runtimes.append(ops.runtime)
        return ops

    monkeypatch.setattr(build_ranks, "select_ops", select_ops)
    answer, args = write_kind(tmp_path, KINDS_FOR_RANKS["quantized"]), ENGINE | {"max_num_batched_tokens": 2}
    with ranks_in_threads():
        one, two = (answer([random_prompt(0, 3)], 2, tensor_parallel_size=size, **args)[0] for size in (1, 2))
    assert scored_tokens(two) == scored_tokens(one)
    assert [runtime.counts["replays"] > 0 for runtime in runtimes] == [True] * 3
