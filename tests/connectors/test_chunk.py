import pytest

from asyncllm.connectors import chunk
from asyncllm.connectors.store import ChunkSpec
from asyncllm.connectors.stores.disk.names import chunk_name
from asyncllm.connectors.stores.lmcache_tcp.wire import chunk_key

SPEC = ChunkSpec("0123abcd", "bfloat16", (2, 1, 2, 2))
KEY = bytes(range(16))
PAYLOAD = bytes(range(100, 116))

# Stored chunks outlive releases: whatever changes these must raise chunk.VERSION.
STORED = PAYLOAD + b"ALKV\x01\0\0\0" + bytes.fromhex("5361b9f11b5abd37f59e614b66c488b8")
IDENTITY = "6e066297ed8922730db5f9bcb8c7699a"


def sealed():
    buffer = memoryview(bytearray(PAYLOAD + b"\xff" * chunk.TRAILER_SIZE))
    chunk.seal(SPEC, KEY, buffer)
    return buffer


def test_sealing_gives_the_pinned_bytes():
    assert sealed() == STORED
    assert chunk.verify(SPEC, KEY, memoryview(STORED))


def test_the_names_are_pinned():
    assert chunk_key(SPEC, KEY) == f"asyncllm-{IDENTITY}@1@0@{KEY.hex()}@bfloat16"
    assert chunk_name(chunk.identity(SPEC), KEY) == f"asyncllm-{IDENTITY}-{KEY.hex()}.chunk"


def test_any_flipped_bit_fails():
    for bit in range(8 * len(STORED)):
        damaged = bytearray(sealed())
        damaged[bit // 8] ^= 1 << bit % 8
        assert not chunk.verify(SPEC, KEY, memoryview(damaged))


@pytest.mark.parametrize("change", [{"model": "0123abce"}, {"dtype": "float16"}, {"shape": (2, 2, 1, 2)}])
def test_a_chunk_of_another_spec_with_the_same_size_fails(change):
    assert not chunk.verify(SPEC._replace(**change), KEY, sealed())


def test_a_chunk_under_another_key_fails():
    assert not chunk.verify(SPEC, KEY[::-1], sealed())


@pytest.mark.parametrize("data", [b"", STORED[1:], STORED + b"\0"], ids=["empty", "short", "long"])
def test_a_buffer_of_the_wrong_length(data):
    assert not chunk.verify(SPEC, KEY, memoryview(data))
    with pytest.raises(ValueError, match=f"40 bytes, but the buffer has {len(data)}"):
        chunk.seal(SPEC, KEY, memoryview(bytearray(data)))
