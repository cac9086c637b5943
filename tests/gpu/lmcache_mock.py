"""The mock LMCache server in a process of its own, since CUDA IPC works only between processes."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

from asyncllm.mocks import MockLmcacheServer

LAG_CYCLES = 10**7  # some milliseconds, which is longer than a reply takes to arrive


@contextmanager
def mock_process():
    """Yields its URL."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__], cwd=Path(__file__).parents[2], **pipes) as server:
        try:
            url = server.stdout.readline().strip()
            assert url, "the mock did not start"
            yield url
        finally:
            server.kill()


def lag_behind_replies():
    """So a client that does not wait for the reply's event reads the block before it is filled."""
    from asyncllm.mocks.gpu_blocks import GpuBlocks

    wait_for = GpuBlocks.wait_for

    def wait_and_lag(self, event):
        wait_for(self, event)
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(LAG_CYCLES)

    GpuBlocks.wait_for = wait_and_lag


def main():
    if torch.cuda.is_available():
        lag_behind_replies()
        torch.cuda._sleep(1)  # CUDA takes longer to start than a client waits for a reply
    with MockLmcacheServer(scheme="lmcache", transfer_mode="lmcache_driven") as server:
        print(server.url, flush=True)
        sys.stdin.read()  # which ends when the parent dies


if __name__ == "__main__":
    main()
