"""Prints how long LMCache's own lm:// client takes to read each input line's keys. Runs in LMCache's environment."""

import asyncio
import sys
import time

import torch


async def main(url, answers):
    from lmcache.utils import CacheEngineKey
    from lmcache.v1.config import LMCacheEngineConfig
    from lmcache.v1.metadata import LMCacheMetadata
    from lmcache.v1.storage_backend.connector import CreateConnector
    from lmcache.v1.storage_backend.local_cpu_backend import LocalCPUBackend

    config = LMCacheEngineConfig.from_defaults(max_local_cpu_size=0.2, remote_url=url)
    metadata = LMCacheMetadata("bench", 1, 1, 0, 0, torch.bfloat16, (30, 2, 256, 3, 64), chunk_size=256)
    memory = LocalCPUBackend(config, metadata, dst_device="cpu")
    connector = CreateConnector(url, asyncio.get_running_loop(), memory, config, metadata)
    for line in sys.stdin:
        keys = [CacheEngineKey.from_string(key) for key in line.split()]
        start = time.perf_counter()
        for key in keys:
            (await connector.get(key)).ref_count_down()
        print(time.perf_counter() - start, file=answers, flush=True)


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    asyncio.run(main(sys.argv[1], answers))
