"""KV on its way between a GPU and the stores."""

import asyncio
import random
import subprocess
import uuid
from contextlib import aclosing

import pytest

from asyncllm.connectors import chunk
from asyncllm.connectors.objects import Kind, ObjectKey
from asyncllm.connectors.registry import open_store
from asyncllm.connectors.store import ChunkSpec
from asyncllm.connectors.stores.lmcache_zmq.cuda_ipc import CudaStaging
from asyncllm.connectors.tiers.tier import TierLimits
from asyncllm.engine.tuning import Tuning
from tests.gpu.lmcache_mock import mock_process
from tests.gpu.support import EXACT, PROMPTS, SEEDED, answers
from tests.lmcache_server import VENV, real_zmq_server
from tests.oracle import random_prompt, run_together, scored_tokens

pytestmark = pytest.mark.usefixtures("certain_hits")


@pytest.fixture
def mode(is_rehearsal):
    return f"lmcache_driven, through {'shared memory' if is_rehearsal else 'CUDA IPC'}"


def assert_comes_back(model, url, **engine_args):
    args = EXACT | {"kv_store": url} | engine_args
    (cold,), (warm,) = (run_together(model, PROMPTS[:1], args, **SEEDED) for _ in range(2))
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, len(PROMPTS[0]) // 16 * 16)
    assert scored_tokens(warm) == scored_tokens(cold)


async def assert_keeps_chunks_and_tails(url, mode):
    """All at once, so that objects of several sizes pass through the staging area side by side."""
    spec = ChunkSpec(uuid.uuid4().hex, "bfloat16", (2, 30, 256, 192))
    sizes = {tokens: chunk.payload_size(spec) * tokens // 256 + chunk.TRAILER_SIZE for tokens in (16, 128)}
    tails = {ObjectKey(tokens.to_bytes(32), Kind.TAIL, tokens, size, None): size for tokens, size in sizes.items()}
    chunks = {number.to_bytes(32): chunk.stored_size(spec) for number in range(3)}
    values = {key: bytearray(random.Random(bytes(key)).randbytes(size)) for key, size in (chunks | tails).items()}
    for key in chunks:
        chunk.seal(spec, key, memoryview(values[key]))
    found = {key: bytearray(len(value)) for key, value in values.items()}
    async with aclosing(open_store(url, spec)) as store:
        assert await store.connect() == mode
        await asyncio.gather(*(store.put(key, memoryview(value)) for key, value in values.items()))
        assert all(await asyncio.gather(*(store.get(key, memoryview(into)) for key, into in found.items())))
    assert [found[key] == values[key] for key in values] == [True] * len(values)


def test_kv_comes_back_from_a_folder_with_the_same_bits(model, tmp_path):
    assert_comes_back(model, tmp_path.as_uri())


def test_kv_comes_back_over_tcp_with_the_same_bits(model, mock_server):
    assert_comes_back(model, mock_server.url)


def test_offload_beside_running_steps_changes_no_bit(model, tmp_path):
    prompts = [random_prompt(seed, 200 + 17 * seed) for seed in range(40)]
    settings = EXACT | {"kv_store": tmp_path.as_uri(), "kv_chunk_size": 32}
    settings |= {"kv_cache_memory_bytes": None, "num_gpu_blocks_override": 300}
    expected = answers(model, EXACT, prompts, max_tokens=40)
    assert answers(model, settings, prompts, max_tokens=40) == expected
    warm = run_together(model, prompts, settings, max_tokens=40)
    assert [scored_tokens(output) for output in warm] == expected
    assert any(output.num_cached_tokens for output in warm)


@pytest.mark.no_rehearsal
def test_the_staging_area_keeps_bytes_and_can_be_exported():
    sent = memoryview(random.Random(1).randbytes(2**20 + 24))
    area, received = CudaStaging(len(sent)), memoryview(bytearray(len(sent)))
    area.write(area.span.stop - len(sent), sent)
    area.read(area.span.stop - len(sent), received)
    area.close(())
    assert received == sent
    assert len(area.event) == 64


def test_objects_pass_through_cuda_ipc(mode):
    with mock_process() as url:
        asyncio.run(assert_keeps_chunks_and_tails(url, mode))


def test_kv_comes_back_through_cuda_ipc_with_the_same_bits(model, mode, caplog):
    with mock_process() as url:  # The other tests take all the cores, so it may be slow to answer.
        assert_comes_back(model, url, _tuning=Tuning(TierLimits(connect_seconds=60)))
    assert caplog.text.count(f"answered: {mode}") == 2


@pytest.mark.no_rehearsal
def test_objects_pass_through_cuda_ipc_to_lmcache_itself(mode):
    server = real_zmq_server(mode="")
    if subprocess.call([VENV / "bin/python", "-c", "import cupy, torch; assert torch.cuda.is_available()"]):
        pytest.skip("LMCache's environment needs cupy, cuda-python and a CUDA build of torch")
    with server:
        asyncio.run(assert_keeps_chunks_and_tails(server.url, mode))
