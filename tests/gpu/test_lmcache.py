"""CUDA IPC with a real LMCache server. That must run on the GPU too, so its environment needs a CUDA build of torch."""

import asyncio
import subprocess
from contextlib import aclosing

import pytest

from asyncllm.connectors.contract import sealed
from asyncllm.connectors.registry import open_store
from asyncllm.connectors.stores.lmcache_zmq.cuda_ipc import CudaStaging
from tests.connectors.support import MIB, fetch, fresh_spec, key, tail_key, value
from tests.lmcache_server import VENV, real_zmq_server


def test_the_staging_area_keeps_bytes_and_can_be_exported():
    area, sent, received = CudaStaging(MIB + 24), value(1, MIB + 24), memoryview(bytearray(MIB + 24))
    area.write(area.span.stop - len(sent), sent)
    area.read(area.span.stop - len(sent), received)
    area.close(())
    assert received == sent
    assert len(area.event) == 64


async def test_a_default_server_keeps_chunks_and_tails():
    spec = fresh_spec()._replace(shape=(2, 30, 256, 192))
    tails = [tail_key(tokens, tokens, spec=spec) for tokens in (16, 128)]
    values = {key(1): sealed(spec, 1)} | {each: value(each.tokens, each.size) for each in tails}
    server = real_zmq_server(mode="")
    if subprocess.call([VENV / "bin/python", "-c", "import cupy, torch; assert torch.cuda.is_available()"]):
        pytest.skip("LMCache's environment needs cupy, cuda-python and a CUDA build of torch")
    with server:
        async with aclosing(open_store(server.url, spec)) as store:
            assert await store.connect() == "lmcache_driven, through CUDA IPC"
            for each in values.items():
                await store.put(*each)
            found = await asyncio.gather(*(fetch(store, each, len(values[each])) for each in values))
    assert found == [bytes(each) for each in values.values()]
