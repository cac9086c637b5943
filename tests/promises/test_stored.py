"""Keys and format are pinned to the bit. The KV itself is pinned only to its precision, since kernels may change."""

import shutil
import struct
from hashlib import sha256

import pytest
import torch

from asyncllm.connectors.chunk import TRAILER_SIZE
from asyncllm.connectors.stores.lmcache_tcp.wire import ValueLayout
from asyncllm.mocks import MockLmcacheServer
from asyncllm.mocks.state import StoredValue
from asyncllm.ops.formats.scaled_kv import decode
from tests.promises.stored import CASES, FOLDER, PROMPT, STORED_TOKENS, ask, read_entries, write_model
from tests.redis_server import RedisServer

pytestmark = [pytest.mark.parametrize("case", CASES), pytest.mark.usefixtures("certain_hits")]


@pytest.fixture
def model(case, tmp_path):
    return write_model(tmp_path / "model", case)


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


def payloads(folder, case, states):
    """By file: the KV, or the floats of a snapshot's piece if `states` names that file."""
    dtype = getattr(torch, CASES[case]["dtype"])
    values = {file.name: bytearray(file.read_bytes()[:-TRAILER_SIZE]) for file in folder.glob("*.chunk")}
    if codes := {"int8_kv": torch.int8, "fp8_kv": torch.float8_e4m3fn}.get(case):
        # A row has the codes of two heads of 8, their two scales, and 8 bytes of padding.
        return {name: decode(torch.frombuffer(one, dtype=codes).view(-1, 32), 2, 8) for name, one in values.items()}
    return {
        name: torch.frombuffer(one, dtype=torch.float32 if name in states else dtype) for name, one in values.items()
    }


def snapshot_files(folder, case):
    """Their keys are worked out here as docs/offload.md describes them."""
    root = sha256(b"unsalted").digest()
    prefix = sha256(root + struct.pack(f"<{STORED_TOKENS}I", *PROMPT[:STORED_TOKENS])).digest()
    sizes = {"lfm2": [16], "qwen3_5": [32, 32, 32, 32, 16]}.get(case, [])
    keys = [sha256(b"s" + prefix + struct.pack("<2I", *piece)).hexdigest() for piece in enumerate(sizes)]
    return [next(folder.glob(f"*{key}.chunk")).name for key in keys]


def best_logprobs(output):
    return [one.logprob for one in output.outputs[0].logprobs[0].values()]


async def test_a_folder_is_hit_whole(model, case, tmp_path):
    folder = shutil.copytree(FOLDER / case / "disk", tmp_path / "kv")
    assert (await ask(model, case, folder.as_uri())).num_cached_tokens == STORED_TOKENS


@pytest.mark.parametrize("scheme", ["lm", "lmcache"])
async def test_an_lmcache_server_is_hit_whole(model, case, scheme):
    with MockLmcacheServer(scheme=scheme) as mock:
        for key, value, (*head, shape) in read_entries(case, scheme):
            mock._state.store(key, StoredValue(ValueLayout(*head, tuple(shape)), value))
        assert (await ask(model, case, mock.url)).num_cached_tokens == STORED_TOKENS


async def test_redis_is_hit_whole(model, case, redis):
    for key, value, _ in read_entries(case, "redis"):
        redis.ask("SET", key, value)
    assert (await ask(model, case, redis.url)).num_cached_tokens == STORED_TOKENS


async def test_each_number_still_means_what_it_did(model, case, tmp_path):
    """A hit alone would not show another order of layers, heads or rotated pairs. Those differ by about 1."""
    computed = await ask(model, case, tmp_path.as_uri())
    assert computed.num_cached_tokens == 0
    states = snapshot_files(FOLDER / case / "disk", case)
    old = payloads(FOLDER / case / "disk", case, states)
    assert min(payload.std() for name, payload in old.items() if name not in states) > 0.5
    if "gemma" in case:  # its KV is now stored in parts, so only the answers can be compared
        loaded = await ask(model, case, shutil.copytree(FOLDER / case / "disk", tmp_path / "old").as_uri())
        assert best_logprobs(loaded) == pytest.approx(best_logprobs(computed), abs=0.02)
        return
    new = payloads(tmp_path, case, states)
    torch.testing.assert_close(new, old, rtol=0, atol=0.2)
    for name in states:  # many of a state's numbers are small
        torch.testing.assert_close(new[name], old[name], rtol=0.05, atol=0.2 * float(old[name].abs().quantile(0.75)))
