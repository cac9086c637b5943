"""Quantized weights on a real GPU, at a real model's widths and in the whole engine."""

import gguf
import pytest
import torch

from asyncllm.ops.selftest.check import failing_quantized_ops
from asyncllm.ops.selftest.encodings import COMMON_ENCODINGS, ENCODINGS
from tests.gguf_files import Type, write_tiny_gguf
from tests.gpu.test_engine import ENGINE, EXACT, PROMPTS, SEEDED, answers
from tests.gpu.trained import trained_slice
from tests.ops.contract import linear
from tests.ops.encodings import quantized_matrix
from tests.ops.steps import assert_same_bits, randn
from tests.oracle import run_together, scored_tokens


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


@pytest.mark.parametrize("name", COMMON_ENCODINGS)
def test_the_check_at_start_passes(make_ops, name):
    assert list(failing_quantized_ops(make_ops(), ENCODINGS[name], ["embed", "linear", "grouped_linear"])) == []


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_a_rounded_model_scores_as_on_the_reference_and_is_exact(quantization):
    model, flag = trained_slice(), {"quantization": quantization, "dtype": "float16"}

    def prompt_logprobs(engine_args):
        (output,) = run_together(model, PROMPTS[:1], engine_args, prompt_logprobs=0, max_tokens=1)
        return torch.tensor([logprob for _, logprob in scored_tokens(output)][:-1])

    rounded = prompt_logprobs(ENGINE | flag | {"backend": "reference"})
    error = (prompt_logprobs(ENGINE | flag) - rounded).abs().mean()
    assert error < (prompt_logprobs(ENGINE | {"dtype": "float16"}) - rounded).abs().mean() / 2

    expected = answers(model, EXACT | flag | {"enforce_eager": True}, **SEEDED)
    assert answers(model, EXACT | flag, **SEEDED) == expected
    assert answers(model, EXACT | flag | {"max_num_seqs": 1, "max_num_batched_tokens": 50}, **SEEDED) == expected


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

    torch.testing.assert_close(scores(exact=exact), scores(backend="reference", device="cpu"), rtol=0, atol=0.03)
