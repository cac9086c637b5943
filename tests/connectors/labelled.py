"""Objects with labels, for the stores that can list and erase them."""

from contextlib import aclosing

from asyncllm.connectors.objects import Kind, Label, ObjectKey
from asyncllm.connectors.registry import open_catalog, open_store
from tests.connectors.support import SPEC, key, value

ALICE, BOB = Label("llama", "a" * 16), Label("llama", "b" * 16)


def client(url, spec=SPEC):
    return aclosing(open_store(url, spec))


def owned(number, label, size=1000, tokens=4):
    return ObjectKey(key(number), Kind.TAIL, tokens, size, label)


async def put_all(store, keys):
    for each in keys:
        await store.put(each, value(0, getattr(each, "size", 1000)))


async def entries(url):
    async with aclosing(open_catalog(url)) as catalog:
        return [entry async for entry in catalog.entries()]


async def labels(url):
    return sorted((entry.label for entry in await entries(url)), key=str)
