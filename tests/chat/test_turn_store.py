from asyncllm.chat.turn_store import MemoryTurnStore, Turn


def turn(previous_id=None):
    return Turn(previous_id, b"", b"a" * 100, b"b" * 100)


async def test_a_chat_that_goes_on_outlives_newer_ones_and_loses_its_latest_turn_first():
    store = MemoryTurnStore(4 * turn().size)
    for turn_id, previous_id in (("a1", None), ("b", None), ("c", None), ("a2", "a1"), ("d", None), ("e", None)):
        await store.put(turn_id, turn(previous_id))
    assert await store.history("a2") == [turn(), turn("a1")]
    assert (await store.get("b"), await store.get("c")) == (None, None)
    for turn_id in "fgh":
        await store.put(turn_id, turn())
    assert (await store.history("a1"), await store.history("a2")) == ([turn()], [])


async def test_a_turn_larger_than_the_store_evicts_nothing_and_a_deleted_one_leaves_room():
    store = MemoryTurnStore(2 * turn().size)
    await store.put("a", turn())
    await store.put("b", turn())
    await store.put("large", turn()._replace(input=bytes(10_000)))
    assert (await store.delete("b"), await store.delete("large")) == (True, False)
    await store.put("c", turn())
    assert await store.get("a") == await store.get("c") == turn()


async def test_a_history_leaves_out_what_the_next_turn_does_not_need():
    store, whole = MemoryTurnStore(10_000), turn()._replace(response=b"c" * 1000, route="d")
    await store.put("a", whole)
    assert (await store.get("a"), await store.history("a")) == (whole, [turn()])
