"""What folders and Redis both do with labels."""

import json
import time
from contextlib import aclosing

import pytest

from asyncllm.connectors.catalog import Entry, Selection
from asyncllm.connectors.label_record import MARK_BYTES, MAX_BYTES, MOST_MARKS, LabelRecord
from asyncllm.connectors.objects import Kind, Label
from asyncllm.connectors.registry import open_catalog
from tests.connectors.labelled import ALICE, BOB, client, entries, labels, owned, put_all
from tests.connectors.support import MIB, SPEC, fetch, key, value

RECORD = LabelRecord.of(owned(1, ALICE), 1000, written=100.0)


@pytest.fixture(params=["disk", "redis", "valkey", "cluster", "tls"])
def url(request, tmp_path):
    """An empty store."""
    if request.param == "disk":
        return tmp_path.as_uri()
    if request.param == "cluster":
        cluster = request.getfixturevalue("cluster")
        for node in cluster.nodes:
            node.ask("FLUSHALL", password="hunter2")
        return cluster.url
    if request.param == "tls":
        secured = request.getfixturevalue("secured")
        secured.ask("FLUSHDB", db=9, password="hunter2")
        return f"rediss://:hunter2@127.0.0.1:{secured.tls_port}/9?ca_file={secured.certificate}"
    server = request.getfixturevalue(request.param)
    server.ask("FLUSHDB", db=9)
    return f"{server.url}/9"


async def test_objects_of_any_size_are_listed_and_a_tenant_is_erased_under_every_model(url):
    hers = [owned(number, ALICE, size) for number, size in enumerate([25, 1000, MIB + 1, *[30] * 9])]
    his, start = owned(20, BOB), time.time()
    async with client(url) as store, client(url, SPEC._replace(model="other")) as other:
        await put_all(store, [*hers, his, key(21)])
        await put_all(other, [owned(0, ALICE._replace(model="qwen"))])
        assert [await fetch(store, each, each.size) for each in hers] == [value(0, each.size) for each in hers]
        assert await store.touch([his, owned(22, BOB), key(21)]) == [True, False, True]
        listed = await entries(url)
        assert sum(entry.size for entry in listed) == sum(each.size for each in hers) + 3000 <= await store.used_bytes()
        (record,) = (entry.record for entry in listed if entry.label == BOB)
        assert (record.kind, record.tokens, start <= record.written <= time.time()) == (Kind.TAIL, 4, True)

        assert store.can_erase
        assert await store.erase({ALICE.tenant}) == 1
        assert await store.contains([*hers, his, key(21)]) == [False] * len(hers) + [True, True]
        assert await labels(url) == [BOB, None]
    async with aclosing(open_catalog(url)) as catalog:
        assert len([entry async for entry in catalog.delete(Selection().matches)]) == 2
    assert await entries(url) == []


async def test_a_use_labels_an_unlabelled_object_and_nothing_takes_a_label_away(url):
    async with client(url) as store:
        await put_all(store, map(key, range(3)))
        await store.touch([owned(0, ALICE), owned(9, ALICE)])
        await fetch(store, owned(1, BOB))
        await store.contains([owned(2, BOB)])
        assert await labels(url) == [ALICE, BOB, None]
        await store.touch([owned(0, BOB)])
        await put_all(store, [key(1)])
        assert await labels(url) == [ALICE, BOB, None]


@pytest.mark.parametrize(
    ("selection", "matched"),
    [
        (Selection(), [True, True, True, True]),
        (Selection(tenants={ALICE.tenant}), [True, False, True, False]),
        (Selection(tenants={ALICE.tenant}, models=["qwen"]), [False, False, True, False]),
        (Selection(models=["llama"], written_before=100), [False, False, True, False]),
        (Selection(written_before=101), [True, True, True, False]),
    ],
)
def test_a_selection_needs_all_of_its_conditions(selection, matched):
    lost = Entry(1, None, 50, may_have_lost_label=True)
    candidates = [Entry(1, RECORD, last_used=500), Entry(1, None, 50), lost, Entry(1, None)]
    assert [selection.matches(entry) for entry in candidates] == matched


def test_a_model_s_name_of_any_length_fits_in_a_label_and_is_found():
    name = "\U0001f999\ud800\n" * 3000
    packed = RECORD._replace(label=Label(name, ALICE.tenant), block_marks=(256**MARK_BYTES - 1,) * MOST_MARKS).pack()
    assert Selection({ALICE.tenant}, [name]).matches(Entry(1, LabelRecord.parse(packed[:MAX_BYTES])))


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff", b"[" * MAX_BYTES, b"[]", b"7", b"{}", RECORD.pack()[:-1]]
    + [{field: bad} for field in ("tokens", "size", "written", "expires") for bad in (-1, 1e99, float("nan"), "1", [])]
    + [{"tenant": "\x1b[2J"}, {"tenant": 1}, {"model": None}, {"model": {}}, {"kind": "other"}, {"kind": []}]
    + [{"block_marks": bad} for bad in (5, "ab", [-1], [[]])],
    ids=lambda damage: repr(damage)[:30],
)
def test_a_damaged_label_is_no_label(damage):
    assert LabelRecord.parse(RECORD.pack()) == RECORD
    data = damage if isinstance(damage, bytes) else json.dumps(json.loads(RECORD.pack()) | damage).encode()
    assert LabelRecord.parse(data) is None
