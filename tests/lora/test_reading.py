"""An adapter that lost its slot is read again, which a server may do for every request."""

import gc
import sys
from contextlib import closing
from pathlib import Path

from asyncllm import AsyncEngineArgs
from asyncllm.lora.peft import read_adapter
from asyncllm.models.config import ModelConfig
from asyncllm.worker.startup import start_runner


def test_reading_an_adapter_again_and_again_leaks_nothing(tiny_model, folders):
    args, model = AsyncEngineArgs(tiny_model, device="cpu", enable_lora=True), Path(tiny_model)
    with closing(start_runner(args, model, ModelConfig.read(model))) as runner:
        targets = runner.adapters.targets

    def objects_after(reads):
        for _ in range(reads):
            read_adapter(Path(folders[0]), targets, check_base=False)
        gc.collect()
        return sys.getallocatedblocks()

    warm = objects_after(20)
    # The interpreter's own caches move by about a hundred. One object for each of the 32 tensors would make 3,200.
    assert objects_after(100) - warm < 500
