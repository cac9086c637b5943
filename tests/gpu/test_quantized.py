"""Quantized weights on a real GPU, at a real model's widths and in the whole engine."""

import gguf
import numpy as np
import pytest
import torch

from asyncllm.checkpoints.gguf.layouts import LAYOUTS
from asyncllm.checkpoints.gguf.tensor_types import TYPES_BY_NAME
from asyncllm.checkpoints.gguf.widening import WIDENINGS
from asyncllm.ops.selftest.check import failing_quantized_ops
from asyncllm.ops.selftest.encodings import ENCODINGS
from tests.checkpoints.test_gguf_types import ONLY_IN_LLAMA_CPP, source_of
from tests.cuda.kinds import errors_against_the_reference
from tests.gguf_files import Type, random_blocks, write_tiny_gguf
from tests.gpu.schemes import SCHEMES, write_scheme
from tests.gpu.support import ENGINE, EXACT, PROMPTS, REFERENCE, answers
from tests.ops.contract import linear
from tests.ops.encodings import quantized_matrix
from tests.ops.steps import assert_same_bits, randn
from tests.oracle import WHOLE_ROWS, run_together, scored_tokens


@pytest.mark.no_rehearsal
@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_tile_gives_a_row_the_same_bits_and_rounds_no_weight(make_ops, name, dtype):
    ops = make_ops(dtype)
    for outputs, inputs in [(1048, 14336), (9000, 2376)]:
        x = torch.randn(2100, inputs, generator=torch.Generator().manual_seed(0)).to(ops.device, dtype)
        weight = quantized_matrix(ops, ENCODINGS[name], 1, outputs, inputs, bias=True, shuffled=name == "awq")
        whole, expected = linear(ops, x, weight, torch.float32), x.double() @ weight.decode().double().T
        assert ((whole - weight.bias - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-5
        for rows in (1, 8, 9, 16, 17, 33, 64, 65, 129, 256, 257, 600):
            assert_same_bits(linear(ops, x[-rows:], weight, torch.float32), whole[-rows:])
        assert_same_bits(linear(ops, x, weight), whole.to(dtype))


@pytest.mark.no_rehearsal
@pytest.mark.parametrize("name", ENCODINGS)
def test_the_check_at_start_passes(make_ops, name):
    assert list(failing_quantized_ops(make_ops(), ENCODINGS[name], ["embed", "linear", "grouped_linear"])) == []


@pytest.mark.parametrize("exact", [True, False])
def test_a_gguf_file_that_mixes_types_in_a_fused_matrix_scores_as_on_the_reference(tmp_path, exact):
    tensors = {
        f"blk.{layer}.{name}.weight": (gguf.quantize(randn(seed, 64, 64).numpy() / 8, kind), kind)
        for layer in range(2)
        for seed, (name, kind) in enumerate(
            {"attn_k": Type.F16, "attn_v": Type.Q5_1, "attn_output": Type.MXFP4}.items()
        )
    }
    one_head = {"llama.attention.head_count": 1, "llama.attention.head_count_kv": 1}
    file, prompts = write_tiny_gguf(tmp_path / "tiny.gguf", "Q4_0", one_head, tensors), PROMPTS[4:6]

    def scores(**engine_args):
        scored = answers(file, ENGINE | {"dtype": "float16"} | engine_args, prompts, prompt_logprobs=0, max_tokens=4)
        return torch.tensor([logprob for one in scored for _, logprob in one])

    torch.testing.assert_close(scores(exact=exact), scores(**REFERENCE), rtol=0, atol=0.03)


@pytest.mark.parametrize("name", sorted({*LAYOUTS, *WIDENINGS} - ONLY_IN_LLAMA_CPP))
def test_each_gguf_type_is_repacked_on_the_device_to_the_packages_weights(make_ops, tmp_path, name):
    ops, shape = make_ops(), (19, 256 + TYPES_BY_NAME[name].block_weights)
    blocks = random_blocks(Type[name], *shape)
    weight = source_of(tmp_path, {"theirs.weight": (blocks, Type[name])}, shape).quantized("ours", *shape)
    matrix, (rows,) = ops.new_quantized(*shape, weight.encoding), weight.read()
    ops.fill_quantized(matrix, 0, rows)
    np.testing.assert_array_equal(matrix.decode().cpu(), gguf.dequantize(blocks, Type[name]))


@pytest.mark.parametrize("name", SCHEMES)
def test_a_checkpoint_of_each_scheme_answers_as_on_the_reference_and_is_exact(tmp_path, name):
    folder = write_scheme(tmp_path, name)

    def answer(prompts, max_tokens, **engine_args):
        return run_together(folder, prompts, {"dtype": "float16"} | engine_args, **WHOLE_ROWS, max_tokens=max_tokens)

    outputs = answer(PROMPTS[1:6], 8, **EXACT)
    assert errors_against_the_reference(answer, outputs).max() < 0.06
    alone = answer(PROMPTS[1:6], 8, **EXACT | {"max_num_seqs": 1, "max_num_batched_tokens": 50})
    assert [*map(scored_tokens, alone)] == [*map(scored_tokens, outputs)]
