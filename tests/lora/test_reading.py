"""An adapter that lost its slot is read again, which a server may do for every request."""

import gc
import sys
from pathlib import Path

from asyncllm import AsyncLLM
from asyncllm.lora.peft import read_adapter


def test_reading_an_adapter_again_and_again_leaks_nothing(tiny_model, folders):
    llm = AsyncLLM(tiny_model, device="cpu", enable_lora=True)
    llm.shutdown()
    targets = llm._engine.adapters._targets

    def objects_after(reads):
        for _ in range(reads):
            read_adapter(Path(folders[0]), targets, check_base=False)
        gc.collect()
        return sys.getallocatedblocks()

    warm = objects_after(20)
    # The interpreter's own caches move by about a hundred. One object for each of the 32 tensors would make 3,200.
    assert objects_after(100) - warm < 500
