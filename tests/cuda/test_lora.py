"""Adapters through the whole engine, on the host runtime."""

import pytest
import torch

from asyncllm import VLLMValidationError
from tests.adapters import load_peft, run_mixed, write_adapter
from tests.cuda.host import HostRuntime
from tests.oracle import WHOLE_ROWS, max_error, mean_error, random_prompt
from tests.tiny_models import write_tiny_llama

pytestmark = pytest.mark.usefixtures("no_checks")
ENGINE = {"max_num_seqs": 2, "max_num_batched_tokens": 2, "max_model_len": 32, "num_gpu_blocks_override": 4}


def test_two_adapters_take_turns_in_a_slot_under_the_same_graphs(make_ops, tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    runtime, model = HostRuntime(), write_tiny_llama(tmp_path / "model", dtype=torch.float16, **sizes)
    monkeypatch.setattr("asyncllm.engine.build_ranks.select_ops", lambda *_, **__: make_ops(runtime=runtime))
    folders = [*(write_adapter(tmp_path / str(rank), model, rank, deviation=0.1, r=rank) for rank in (16, 3)), None]
    outputs = run_mixed(
        model, [random_prompt(0, 2)] * 3, folders, ENGINE | {"max_loras": 1}, max_tokens=2, **WHOLE_ROWS
    )
    assert runtime.counts["replays"]
    for folder, output in zip(folders, outputs, strict=True):
        assert mean_error(load_peft(model, folder), output) < 0.01
        assert max_error(load_peft(model, folder), output) < 0.03
    assert mean_error(load_peft(model, None), outputs[0]) > 0.05


def test_an_adapter_with_a_head_of_its_own_is_refused(make_ops, tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = write_tiny_llama(tmp_path / "model", dtype=torch.float16, **sizes)
    monkeypatch.setattr("asyncllm.engine.build_ranks.select_ops", lambda *_, **__: make_ops())
    folder = write_adapter(tmp_path / "a", model, targets=["q_proj"], modules_to_save=["lm_head"])
    with pytest.raises(VLLMValidationError, match="modules_to_save is supported only on the CPU"):
        run_mixed(model, [[5]], [folder], ENGINE | {"max_num_seqs": 1, "max_num_batched_tokens": 1})
