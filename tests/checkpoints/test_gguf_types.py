"""Each tensor type against the `gguf` package's own decoding."""

import gguf
import numpy as np
import pytest

from asyncllm.checkpoints.gguf.file import open_gguf
from asyncllm.checkpoints.gguf.layouts import LAYOUTS
from asyncllm.checkpoints.gguf.tensor_types import FLOAT_DTYPES, RECIPES, TENSOR_TYPES, TYPES_BY_NAME
from asyncllm.checkpoints.gguf.weights import GgufWeights, Wanted
from asyncllm.checkpoints.gguf.widening import WIDENINGS
from tests.gguf_files import Type, decoded, random_blocks, write_gguf

ONLY_IN_LLAMA_CPP = {"Q1_0", "Q2_0"}  # tests/quantized checks these


def source_of(tmp_path, tensors, shape, head=0):
    file = open_gguf(write_gguf(tmp_path / "one.gguf", {}, tensors))
    return GgufWeights(file, [("ours.weight", Wanted("theirs.weight", shape, head))], set())


def test_our_constants_are_the_packages():
    for number, kind in TENSOR_TYPES.items():
        if kind.name not in ONLY_IN_LLAMA_CPP:
            assert kind == (Type(number).name, *gguf.GGML_QUANT_SIZES[Type(number)])
    assert all(gguf.LlamaFileType(number).name == f"MOSTLY_{name}" for number, name in RECIPES.items())
    assert sorted(TYPES_BY_NAME) == sorted([*FLOAT_DTYPES, *LAYOUTS, *WIDENINGS])


@pytest.mark.parametrize("name", sorted({*LAYOUTS, *WIDENINGS} - ONLY_IN_LLAMA_CPP))
def test_the_weights_equal_the_packages(tmp_path, monkeypatch, name):
    """A row ends within one of our blocks if the type allows it, and the rows come in several slabs."""
    monkeypatch.setattr("asyncllm.checkpoints.source.SLAB_ELEMENTS", 4000)
    shape = 19, 256 + TYPES_BY_NAME[name].block_weights
    blocks = random_blocks(Type[name], *shape)
    source = source_of(tmp_path, {"theirs.weight": (blocks, Type[name])}, shape)
    for backend in ("auto", "reference"):
        np.testing.assert_array_equal(decoded(source, "ours", *shape, backend), gguf.dequantize(blocks, Type[name]))
    assert source.quantization == f"GGUF {name}"


@pytest.mark.parametrize("name", sorted(TYPES_BY_NAME.keys() - ONLY_IN_LLAMA_CPP))
def test_a_part_of_one_matrix_of_a_stack(tmp_path, name):
    inputs = 256 + TYPES_BY_NAME[name].block_weights
    blocks = random_blocks(Type[name], 3 * 4, inputs).reshape(3, 4, -1)
    file = open_gguf(write_gguf(tmp_path / "one.gguf", {}, {"theirs.weight": (blocks, Type[name])}))
    wanted = Wanted("theirs.weight", (3, 4, inputs), rows=range(2, 4), entry=1)
    (ours,) = GgufWeights(file, [("ours.weight", wanted)], set()).read("ours.weight", (2, inputs))
    np.testing.assert_array_equal(ours.float(), gguf.dequantize(blocks[1, 2:], Type[name]))


def test_experts_in_nvfp4_have_their_own_scales_but_one_layout(tmp_path):
    """Compiling a layout for each of a model's thousands would take minutes."""
    blocks, scales = random_blocks(Type.NVFP4, 2 * 5, 320).reshape(2, 5, -1), np.float32([0.0123, 7])
    file = open_gguf(write_gguf(tmp_path / "one.gguf", {}, {"x.weight": (blocks, Type.NVFP4), "x.scale": scales}))
    source = GgufWeights(file, [(f"{at}.weight", Wanted("x.weight", (2, 5, 320), entry=at)) for at in (0, 1)], set())
    for at, scale in enumerate(scales):
        expected = gguf.dequantize(blocks[at], Type.NVFP4) * scale
        np.testing.assert_allclose(decoded(source, str(at), 5, 320), expected, rtol=2e-7)
    assert len({next(source.quantized(module, 5, 320).read()).layout for module in "01"}) == 1


@pytest.mark.parametrize("name", ["Q5_K", "IQ2_XS"])
def test_a_heads_rows_are_put_back_in_order_across_slabs(tmp_path, monkeypatch, name):
    monkeypatch.setattr("asyncllm.checkpoints.source.SLAB_ELEMENTS", 13 * 256)
    blocks = random_blocks(Type[name], 18, 256)
    source = source_of(tmp_path, {"theirs.weight": (blocks, Type[name])}, (18, 256), head=6)
    order = [first + row for first in (0, 6, 12) for row in (0, 2, 4, 1, 3, 5)]
    np.testing.assert_array_equal(decoded(source, "ours", 18, 256), gguf.dequantize(blocks, Type[name])[order])


def test_nvfp4s_global_scale_multiplies(tmp_path):
    blocks, scale = random_blocks(Type.NVFP4, 5, 320), np.float32([0.0123])
    tensors = {"theirs.weight": (blocks, Type.NVFP4), "theirs.scale": scale, "theirs.input_scale": np.float32([7])}
    source, expected = source_of(tmp_path, tensors, (5, 320)), gguf.dequantize(blocks, Type.NVFP4) * scale
    np.testing.assert_allclose(decoded(source, "ours", 5, 320), expected, rtol=2e-7)
    np.testing.assert_array_equal(next(source.read("ours.weight", (5, 320))), expected)
