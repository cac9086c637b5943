"""One rank's end of a copy between a stored object and the ranks' pools."""

from collections.abc import Iterator
from contextlib import contextmanager

from asyncllm.kvcache.groups.shares import RankCopy
from asyncllm.kvcache.paged import PagedKV
from asyncllm.ranks.channels import Channel


@contextmanager
def reading(kv: PagedKV, copy: RankCopy) -> Iterator[memoryview]:
    """Yields the rank's bytes of the object."""
    with kv.borrowed_buffer(copy.nbytes) as buffer:
        kv.gather(copy.blocks, buffer, copy.content)
        yield buffer.view[copy.extent.start : copy.extent.stop]


@contextmanager
def writing(kv: PagedKV, copy: RankCopy) -> Iterator[memoryview]:
    """Yields room for them, and then copies it to the pool. Only one thread may write at a time.

    Pages are copied whole, and the first and the last may also hold floats of other pieces. So those are read first.
    """
    with kv.borrowed_buffer(copy.nbytes) as buffer:
        if len(copy.extent) < copy.nbytes:
            kv.gather(copy.blocks, buffer, copy.content)
        yield buffer.view[copy.extent.start : copy.extent.stop]
        kv.scatter(copy.blocks, buffer, copy.content)


def serve_gathers(kv: PagedKV, channel: Channel) -> None:
    """A follower's loop. A range of blocks asks it to prefault them."""
    while True:
        if isinstance(request := channel.receive(), range):
            kv.prefault(request)
        else:
            with reading(kv, request) as extent:
                channel.send_bytes(extent)


def serve_scatters(kv: PagedKV, channel: Channel) -> None:
    """A follower's loop. It answers once the bytes are in its pool, since a step may read them from then on."""
    while True:
        with writing(kv, channel.receive()) as extent:
            channel.receive_into(extent)
        channel.send(None)
