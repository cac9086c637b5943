"""`python -m tests.soak.planted FAULT serve ...`: the server with a fault that the soak must find."""

import os
import sys

from asyncllm.cli.main import app


def wrong_bit():
    """Flips the lowest bit of one value in each stored chunk, before its checksum is computed."""
    from asyncllm.connectors import chunk

    seal = chunk.seal

    def flip_and_seal(spec, key, buffer):
        buffer[chunk.payload_size(spec) // 2] ^= 1
        seal(spec, key, buffer)

    chunk.seal = flip_and_seal


def leak():
    """Leaks memory and a file descriptor for each answer."""
    from asyncllm.engine.metrics.recorder import MetricsRecorder

    finished, kept = MetricsRecorder.record_finish, []

    def keep_and_finish(*arguments):
        kept.append((b"x" * 2**19, os.dup(0)))
        finished(*arguments)

    MetricsRecorder.record_finish = keep_and_finish


FAULTS = {"wrong-bit": wrong_bit, "leak": leak}

if __name__ == "__main__":
    FAULTS[sys.argv.pop(1)]()
    app(prog_name="asyncllm")
