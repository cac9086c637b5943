"""With a secret, whoever can read or write a store learns no prompt and changes no answer."""

import pytest

from asyncllm.connectors import chunk
from asyncllm.connectors.formats.encrypted import EncryptedFormat
from asyncllm.connectors.formats.sealed import SealedFormat
from asyncllm.connectors.secret import Secret
from asyncllm.connectors.store import ChunkSpec
from asyncllm.mocks.state import StoredValue
from tests.engine.helpers import cold_run, random_prompt

pytestmark = pytest.mark.usefixtures("certain_hits")

PROMPT = random_prompt(64 + 48 + 5)  # a chunk and two tails
SPEC = ChunkSpec("model", "bfloat16", (2, 5, 256, 256))  # more than one slice


@pytest.fixture
def restart(engine, monkeypatch):
    def run(secret, prompt=PROMPT):
        monkeypatch.setenv("ASYNCLLM_KV_SECRET", secret) if secret else monkeypatch.delenv("ASYNCLLM_KV_SECRET", False)
        return cold_run(engine, prompt, kv_chunk_size=64)

    return run


async def test_only_the_same_secret_hits_and_the_store_shares_no_name_or_bytes_with_a_plain_one(restart, mock_server):
    _, expected = await restart(None)
    plain = mock_server.chunks
    assert await restart("first secret") == (0, expected)
    sealed = {name: value for name, value in mock_server.chunks.items() if name not in plain}
    assert sorted(map(len, sealed.values())) == sorted(map(len, plain.values()))
    assert not {part for name in plain for part in name.split("@")[::3]} & {*"@".join(sealed).split("@")}
    assert not any(value[:16] in other for value in plain.values() for other in sealed.values())
    assert await restart("other secret") == (0, expected)
    assert await restart(" first secret\r\n") == (112, expected)


@pytest.mark.parametrize("forgery", ["a bit", "the nonce", "another prompt's", "with a checksum"])
async def test_a_forged_object_is_a_miss_and_is_replaced(restart, mock_server, forgery):
    _, expected = await restart("the secret")
    # Objects are written in parallel, so they are paired by size and not by the order in which they arrived.
    ours = sorted(mock_server.chunks, key=lambda name: len(mock_server.chunks[name]))
    await (restart(None) if forgery == "with a checksum" else restart("the secret", random_prompt(len(PROMPT), seed=1)))
    for name, other in zip(ours, sorted(list(mock_server.chunks.values())[len(ours) :], key=len), strict=True):
        layout, value = mock_server._state.entries[name]
        at = {"a bit": 7, "the nonce": -chunk.TRAILER_SIZE}.get(forgery)
        forged = other if at is None else value[:at] + bytes([value[at] ^ 1]) + value[at + 1 :]
        assert len(forged) == len(value)
        mock_server._state.store(name, StoredValue(layout, forged))
    assert await restart("the secret") == (0, expected)
    assert await restart("the secret") == (112, expected)


def test_the_same_payload_is_sealed_differently_each_time_and_opens_whole():
    encrypted = EncryptedFormat(SPEC, "name", Secret("the secret"))
    key = encrypted.keys(range(256), None).of(range(256))
    payload = bytes(range(256)) * (chunk.payload_size(SPEC) // 256)
    values = [memoryview(bytearray(payload + bytes(chunk.TRAILER_SIZE))) for _ in range(2)]
    for value in values:
        encrypted.seal(key, value)
    assert not any(values[0][at : at + 32] == values[1][at : at + 32] for at in (0, len(payload) - 32))
    assert [encrypted.unseal(key, value) and value[: len(payload)] == payload for value in values] == [True, True]


def test_a_label_shows_no_salt_and_with_a_secret_can_t_be_matched_to_one():
    formats = [SealedFormat(SPEC, "name"), *(EncryptedFormat(SPEC, "name", Secret(text)) for text in "ab")]
    labels = [each.keys(range(256), "alice").of(range(256)).label for each in formats]
    assert len(set(labels)) == 3
    assert "alice" not in repr(labels)
