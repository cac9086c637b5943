"""A format for each module: the parts of a fused matrix may differ."""

from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import xxhash

from asyncllm.checkpoints.safetensors import Checkpoint
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.ops.cpu.backend import CpuOps
from tests.ops.steps import Sequences, assert_same_bits, poisoned, randn
from tests.tiny_models import write_tiny_llama

SIZES = {"hidden_size": 39, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 34, "attention_bias": True}
QKV = MatrixSpec(("q_proj", "k_proj", "v_proj"), (204, 68, 68), 39, bias=True)


@pytest.fixture
def ops():
    with closing(CpuOps(torch.bfloat16, threads=2)) as ops:
        yield ops


def load(ops, folder, formats):
    """Gives the fused q, k and v of a layer, and the digest of what was read."""
    by_module, digest = dict(zip(QKV.modules, formats, strict=True)), xxhash.xxh3_128()
    loader = Loader(Checkpoint(folder), ops, 64, digest, format_of=lambda module: by_module[module.split(".")[-1]])
    return loader.matrix(QKV, "model.layers.0.self_attn."), digest.hexdigest()


def replayed_product(ops, matrix, rows):
    sequences = Sequences(ops, [20])
    x, out = randn(0, sequences.limits.rows, matrix.inputs), poisoned(ops, sequences.limits.rows, matrix.outputs)
    config = SimpleNamespace(hidden_size=matrix.inputs, vocab_size=1, residual_multiplier=None)
    start = partial(ForwardPass, ops, kv={}, config=config, adapters=None)
    with closing(ops.record(lambda *step: start(*step).linear(x, matrix, out), sequences.buffer)) as program:
        program.run([sequences.span(0, 0, rows)])
    return out[:rows]


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    ("formats", "part_outputs"),
    [(["int8", "plain", "plain"], [204, 136]), (["plain", "int8", "plain"], [204, 68, 68]), (["int8"] * 3, [340])],
)
def test_each_module_of_a_fused_matrix_gives_the_bits_of_its_own_format(ops, tmp_path, formats, part_outputs, rows):
    folder = write_tiny_llama(tmp_path, **SIZES)
    mixed, digest = load(ops, folder, formats)
    assert [part.outputs for part in mixed.segments] == part_outputs
    uniform = {}
    for name in ("plain", "int8"):
        matrix, uniform_digest = load(ops, folder, [name] * 3)
        assert uniform_digest == digest
        uniform[name] = replayed_product(ops, matrix, rows).split(QKV.outputs, 1)
    assert not any(map(torch.equal, *uniform.values()))
    expected = torch.cat([uniform[name][module] for module, name in enumerate(formats)], 1)
    assert_same_bits(replayed_product(ops, mixed, rows), expected)
