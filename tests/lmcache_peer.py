"""LMCache's own clients, as vLLM's connectors use them. This runs in LMCache's environment, not in ours.

Each line of input is a JSON request, with a `url`, `model`, `tokens`, `dtype` and `shape`. If it has `values`, a list
of chunks in hex, those are stored first. The answer is one line, which lists the leading chunks that could be read.
"""

import asyncio
import json
import os
import sys
import uuid
from contextlib import closing

import torch


def tensor(value, dtype, shape):
    return torch.frombuffer(bytearray.fromhex(value), dtype=dtype).reshape(shape)


def in_hex(chunk):
    return chunk.contiguous().view(torch.uint8).numpy().tobytes().hex()


async def through_connector(url, model, tokens, dtype, shape, values=(), salt=None):
    from lmcache.v1 import token_database
    from lmcache.v1.config import LMCacheEngineConfig
    from lmcache.v1.memory_management import MemoryFormat
    from lmcache.v1.metadata import LMCacheMetadata
    from lmcache.v1.storage_backend.connector import CreateConnector
    from lmcache.v1.storage_backend.local_cpu_backend import LocalCPUBackend

    config = LMCacheEngineConfig.from_defaults(chunk_size=shape[2], max_local_cpu_size=0.02, remote_url=url)
    metadata = LMCacheMetadata(model, 1, 1, 0, 0, dtype, (shape[1], 2, shape[2], 1, shape[3]), chunk_size=shape[2])
    database = token_database.ChunkedTokenDatabase(config, metadata)
    # LMCache would take the start of its hash chain from vLLM, which is not installed here.
    token_database.NONE_HASH = hash(os.environ["PYTHONHASHSEED"])
    keys = [key for _, _, key in database.process_tokens(tokens)]
    memory = LocalCPUBackend(config, metadata, dst_device="cpu")
    connector = CreateConnector(url, asyncio.get_running_loop(), memory, config, metadata)
    for key, value in zip(keys, values, strict=False):
        chunk = memory.allocate(torch.Size(shape), dtype, MemoryFormat.KV_2LTD)
        chunk.tensor.copy_(tensor(value, dtype, shape))
        await connector.put(key, chunk)
    found = []
    for key in keys:
        if not await connector.exists(key) or (chunk := await connector.get(key)) is None:
            break
        assert (chunk.tensor.dtype, list(chunk.tensor.shape)) == (dtype, shape)
        found.append(in_hex(chunk.tensor))
    return found  # The connector is left open, because the Redis one's `close` would deadlock on this loop.


def through_server(url, model, tokens, dtype, shape, values=(), salt=""):
    import zmq
    from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey, RegisterEngineDrivenContextPayload
    from lmcache.v1.multiprocess.transfer_context.tensor_wire import decode_tensors, encode_tensors
    from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

    instance, session, size = uuid.uuid4().int >> 66, uuid.uuid4().hex, shape[2]

    def key(worker, chunks):
        return IPCCacheServerKey.from_token_ids(model, 1, worker, tokens, 0, chunks * size, session, salt)

    address = url.replace("lmcache://", "tcp://")
    with closing(RequestClientFactory.create(address, context=zmq.Context.instance())) as client:
        registration = RegisterEngineDrivenContextPayload(
            instance_id=instance,
            model_name=model,
            world_size=1,
            block_size=16,
            num_layers=shape[-3],
            hidden_dim_size=shape[-1],
            dtype_str=str(dtype).removeprefix("torch."),
            use_mla=shape[0] == 1,
            num_physical_slots=size,
        )
        client.register_kv_cache_engine_driven_context(registration).result(30)
        shape = torch.Size(shape[1:] if registration.use_mla else shape)
        if values:
            chunks = encode_tensors([tensor(value, dtype, shape) for value in values])
            assert client.commit_store(key(0, len(values)), instance, chunks).result(30)
        client.lookup(key(None, len(tokens) // size), 1).result(30)
        found = []
        if count := client.wait_prefetch_status(session, 20.0).result(30):
            data = client.prepare_retrieve(key(0, count), instance).result(30).data
            found = decode_tensors(data, expected_shape=shape, expected_dtype=dtype, expected_count=count)
            client.commit_retrieve(key(0, count), instance).result(30)
        client.end_session(session).result(30)
        client.unregister_kv_cache_engine_driven_context(instance).result(30)
    return [in_hex(chunk) for chunk in found]


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        request = json.loads(line)
        request["dtype"] = getattr(torch, request["dtype"])
        separate = request["url"].startswith("lmcache://")
        found = through_server(**request) if separate else asyncio.run(through_connector(**request))
        print(json.dumps(found), file=answers, flush=True)
