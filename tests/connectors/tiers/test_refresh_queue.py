import math

from asyncllm.connectors.objects import Kind, Label, ObjectKey
from asyncllm.connectors.tiers.breaker import TRIP_FAILURES, CircuitBreaker
from asyncllm.connectors.tiers.call_guard import CallGuard, TierStats
from asyncllm.connectors.tiers.presence import PresenceCache
from asyncllm.connectors.tiers.refresh_queue import BATCH, Refresh, RefreshQueue
from asyncllm.connectors.tiers.write_queue import WriteQueue
from tests.connectors.support import key


def test_refreshes_do_not_pile_up_for_a_store_that_is_down():
    stats, presence = TierStats("test", CircuitBreaker(), CircuitBreaker()), PresenceCache(60)
    guard = CallGuard(stats, 1000, 30, lambda *_: None, lambda: None)
    queue = RefreshQueue(guard, presence, WriteQueue(guard, presence, 2000, math.inf))

    def hit(number):
        queue.add(Refresh([ObjectKey(key(number), Kind.CHUNK, 16, 1000, Label("model", ""))], lambda: None))

    for number in range(200):
        hit(number)
    assert len(queue) == 200
    for _ in range(TRIP_FAILURES):
        stats.writes.fail(transfer=True)
    hit(200)
    assert (len(queue), stats.backlog_bytes, key(200) in queue) == (BATCH, BATCH * 1000, True)
