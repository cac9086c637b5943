import pytest
import torch
from safetensors.torch import save_file

from asyncllm import StartupError
from asyncllm.checkpoints import shard
from asyncllm.checkpoints.safetensors import Checkpoint

EXPERTS = "mlp.experts"


def read(checkpoint, name, *shape):
    return torch.cat([shard.aligned(slab) for slab in checkpoint.read(name, shape)])


def test_a_header_is_parsed_once_however_many_tensors_are_read(tmp_path, monkeypatch):
    save_file(
        {f"{index}.weight": torch.full((2, 3), index + 0.5) for index in range(9)}, tmp_path / "model.safetensors"
    )
    checkpoint = Checkpoint(tmp_path)
    monkeypatch.delattr(shard, "safe_open")
    assert [read(checkpoint, f"{index}.weight", 2, 3).mean() for index in range(9)] == [at + 0.5 for at in range(9)]


def test_a_file_that_is_rewritten_is_not_read_at_its_old_offsets(tmp_path):
    save_file({"b": torch.zeros(4)}, tmp_path / "model.safetensors")
    checkpoint = Checkpoint(tmp_path)
    save_file({"a": torch.ones(64), "b": torch.zeros(4)}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match="has changed since the model began to load"):
        read(checkpoint, "b", 4)


def test_stacked_experts_may_lie_at_an_odd_address(tmp_path):
    weights, file = torch.arange(48.0).view(2, 4, 6), tmp_path / "model.safetensors"
    save_file({f"{EXPERTS}.gate_up_proj": weights, f"{EXPERTS}.gate_up_proj_bias": weights[:, 0].clone()}, file)
    stored = file.read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    file.write_bytes((end - 7).to_bytes(8, "little") + stored[8:end] + b" " + stored[end:])
    checkpoint = Checkpoint(tmp_path)
    assert torch.equal(read(checkpoint, f"{EXPERTS}.1.up_proj.weight", 3, 4), weights[1, :, 1::2].T)
    assert torch.equal(read(checkpoint, f"{EXPERTS}.1.gate_proj.bias", 3), weights[1, 0, ::2])
