"""The profiling step, which only a GPU's start runs."""

import pytest
import torch

from asyncllm.args import AsyncEngineArgs
from asyncllm.engine import memory, startup
from asyncllm.models.config import ModelConfig
from tests.checkpoints import write_tiny_llama


@pytest.mark.parametrize(("sequences", "context"), [(1, 64), (4, 64), (256, 20)])
def test_the_profiling_step_fits_any_limits(tmp_path, monkeypatch, sequences, context):
    def count_blocks(args, model, layout, limits, free_before):
        return memory._free_during_largest_step(model, layout, limits)

    monkeypatch.setattr(startup, "count_blocks", count_blocks)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (7, 9))
    folder = write_tiny_llama(tmp_path)
    args = AsyncEngineArgs(str(folder), device="cpu", max_num_seqs=sequences, max_model_len=context)
    runner = startup.start_runner(args, folder, ModelConfig.read(folder))
    runner.close()
    assert runner.kv.num_blocks == 7
