"""However an event loop ends, a tier leaves no store open. The check after every test looks for threads and sockets."""

import asyncio
import contextlib
import gc

import pytest
import uvloop

from asyncllm.connectors.objects import StoreSource
from asyncllm.connectors.registry import parse_url
from asyncllm.connectors.stores.disk.store import DiskStore
from asyncllm.connectors.tiers.tier import Tier, TierLimits
from tests.connectors.support import SPEC, key, tail_key

KEY = tail_key(1, SPEC.shape[2])


class WatchedSource:
    """Keeps the stores that are open, so that the garbage collector can't close them either."""

    def __init__(self, url):
        self._source, self.unclosed, self.closing = StoreSource(parse_url(url), SPEC), [], asyncio.Event()
        self.close = self._source.close

    def open(self):
        self.unclosed.append(store := self._source.open())
        close = store.aclose

        async def aclose():
            self.closing.set()
            for _ in range(3):
                await asyncio.sleep(0)
            await close()
            self.unclosed.remove(store)

        store.aclose = aclose
        return store


@pytest.fixture(params=["disk", "mock", "mock_zmq", "redis"])
def url(request, tmp_path):
    return tmp_path.as_uri() if request.param == "disk" else request.getfixturevalue(request.param).url


@pytest.fixture
def source(url):
    with contextlib.closing(WatchedSource(url)) as source:
        yield source


@pytest.fixture
def tier(source):
    return Tier("test", source, KEY.size, None, TierLimits(call_seconds=60), lambda *_: None)


@pytest.fixture(params=[asyncio.SelectorEventLoop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def run(request, tier, source):
    """As `asyncio.run`, and checks that nothing is left."""

    def run(main):
        async def attached():
            tier.attach()
            return await main()

        with asyncio.Runner(loop_factory=request.param) as runner:
            loop, result = runner.get_loop(), runner.run(attached())
        assert (source.unclosed, asyncio.all_tasks(loop)) == ([], set())
        return result

    return run


def test_a_writer_is_cancelled_before_its_first_step(run, tier, source):
    async def main():
        asyncio.get_running_loop().call_soon(tier.close)
        await tier.get(KEY, memoryview(bytearray(KEY.size)))

    run(main)
    assert source.closing.is_set()


def test_a_store_is_opened_after_the_tasks_were_cancelled(run, tier):
    answers = []

    async def look_up_when_cancelled():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        answers.append(await tier.look_up([KEY]))

    async def main():
        return asyncio.create_task(look_up_when_cancelled())

    run(main)
    assert answers == [[False]]


def test_no_store_is_opened_in_the_last_moments_but_the_next_loop_has_one(run, tier):
    answers = []

    async def use_when_closed():
        try:
            yield
        finally:
            await asyncio.sleep(0)  # The loop closes its generators together, in any order.
            tier.ensure_writer()
            async with tier.get_permit():
                answers.extend([await tier.look_up([KEY]), await tier.get(KEY, memoryview(bytearray(KEY.size)))])

    async def main():
        await anext(generator := use_when_closed())
        return generator

    run(main)
    assert (answers, run(lambda: tier.look_up([KEY]))) == ([None, False], [False])


def test_the_loop_ends_while_a_store_is_closing(run, tier, source):
    async def main():
        assert await tier.look_up([KEY]) == [False]
        tier.close()
        await source.closing.wait()

    run(main)


def test_a_folder_store_that_was_never_closed_ends_its_threads_when_it_is_collected(tmp_path):
    assert asyncio.run(DiskStore(tmp_path, None, SPEC).contains([key(1)])) == [False]
    gc.collect()
