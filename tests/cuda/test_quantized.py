"""The kernels for quantized weights on the host: what the common contract leaves out, and the check at start."""

import logging
import shutil

import pytest
import torch

from asyncllm.ops.batch import Span
from asyncllm.ops.cuda import quantized
from asyncllm.ops.cuda.nvrtc import KERNEL_FOLDER
from asyncllm.ops.cuda.row_tiles import Grouping
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.formats.encoding import Encoding, Factor
from asyncllm.ops.selftest import check
from asyncllm.ops.selftest.encodings import ENCODINGS
from asyncllm.types.errors import StartupError
from tests.cuda.host import HostRuntime
from tests.cuda.test_backend import ENGINE
from tests.ops.contract import linear
from tests.ops.encodings import quantized_matrix
from tests.ops.steps import Sequences, activations, assert_same_bits, poisoned
from tests.oracle import random_prompt, run_together, scored_tokens
from tests.tiny_models import write_tiny_llama

# No file has this one. Its scales take the most registers, and its zero points are too large to come off the codes.
UNUSUAL = Encoding("int4", Factor("float32", 16), "bfloat16", Factor("uint8", 16))
# In bfloat16, each of these takes a path of its own from codes to 16-bit floats.
CASES = {name: ENCODINGS[name] for name in ("q2_k", "q3_k", "q4_k", "q6_k", "iq4_xs", "nvfp4", "fp8", "awq", "gptq8")}
CASES["unusual"] = UNUSUAL


@pytest.mark.parametrize("name", CASES)
def test_every_tile_gives_a_row_the_same_bits_and_rounds_no_weight(make_ops, name):
    """There are two blocks to a slice, the inputs end within a group, and the outputs within a panel."""
    ops, inputs = make_ops(torch.bfloat16), 2088
    x, weight = activations(ops, 0, 3, inputs), quantized_matrix(ops, CASES[name], 1, 40, inputs, bias=True)
    results = []
    for tile in quantized.TILES.values():
        results.append(poisoned(ops, 3, 40, dtype=torch.float32))
        quantized.product(ops.runtime, x, weight, Grouping(3), results[-1], tile)
        assert_same_bits(results[-1], results[0])
    expected = x.double() @ weight.decode().double().T + weight.bias
    assert (results[0] - expected).norm() < 1e-6 * expected.norm()


def test_a_product_of_several_thread_blocks_each_way(make_ops):
    ops = make_ops()
    x, weight = activations(ops, 0, 300, 40), quantized_matrix(ops, ENCODINGS["q4_k"], 1, 264, 40)
    expected = x.float() @ weight.decode().T
    torch.testing.assert_close(linear(ops, x, weight), expected.to(ops.dtype))


@pytest.mark.parametrize("name", ["nvfp4", "fp8", "q8_0", "iq4_xs"])
def test_every_code_has_its_value_in_bfloat16(make_ops, name):
    ops = make_ops(torch.bfloat16)
    table, sequences, out = (
        quantized_matrix(ops, ENCODINGS[name], 0, 8, 1024),
        Sequences(ops, [8]),
        poisoned(ops, 8, 1024),
    )
    ops.embed(sequences.buffer.load([Span(range(8), 0, sequences.tables[0], 0)]), table, out, scale=3)
    assert torch.equal(out, (3 * table.decode()).to(ops.dtype))


def test_what_the_kernels_cannot_serve_is_refused(make_ops):
    with pytest.raises(UnsupportedError, match=r"width of 60.*--backend reference"):
        make_ops().new_quantized(8, 60, ENCODINGS["q4_0"])
    with pytest.raises(UnsupportedError, match=r"zero point of 129.*--backend reference"):
        make_ops().prepare_encoding(Encoding("int4", Factor("float16", 32), zero=129))


@pytest.fixture
def run_int8(make_ops, tmp_path, monkeypatch):
    folder = write_tiny_llama(tmp_path / "model", dtype=torch.float16, num_attention_heads=2, num_key_value_heads=1)
    for name in ("failing_ops", "failing_checks"):
        monkeypatch.setattr(f"asyncllm.ops.cuda.backend.{name}", lambda *_: [])

    def run(ops, **engine_args):
        with monkeypatch.context() as patch:
            if ops:
                patch.setattr("asyncllm.engine.build_ranks.select_ops", lambda *_, **__: ops)
            engine_args |= ENGINE | {"quantization": "int8"}
            return dict(scored_tokens(run_together(folder, [random_prompt(0, 11)], engine_args, max_tokens=3)[0]))

    return run


def test_a_rounded_model_answers_from_graphs_as_on_the_reference(make_ops, run_int8, monkeypatch):
    monkeypatch.setattr(check, "QUANTIZED_ROWS", [3])
    ops = make_ops()
    assert run_int8(ops) == pytest.approx(run_int8(None, backend="reference"), abs=0.01)
    assert ops.runtime.counts["replays"]
    assert not ops.replaced_kernels


def test_an_encoding_with_a_wrong_kernel_is_replaced_or_refused(make_ops, run_int8, tmp_path, monkeypatch, caplog):
    source = shutil.copytree(KERNEL_FOLDER, tmp_path / "kernels") / "packed_product.cuh"
    source.write_text(source.read_text().replace("fmaf(factors.scale", "fmaf(-factors.scale"))
    monkeypatch.setattr(check, "QUANTIZED_ROWS", [3])
    with pytest.raises(StartupError, match=r"linear failed its check.*weights of int8.*--exact"):
        run_int8(make_ops(runtime=HostRuntime(source.parent)))

    ops = make_ops(runtime=HostRuntime(source.parent), exact=False)
    with caplog.at_level(logging.WARNING):
        assert run_int8(ops) == pytest.approx(run_int8(None, backend="reference"), abs=0.01)
    assert ops.replaced_kernels == ["linear"]
    assert "linear failed its check (relative error" in caplog.text


def test_the_check_at_start_has_rows_for_every_tile():
    assert {quantized.choose_tile(rows) for rows in check.QUANTIZED_ROWS} == set(quantized.TILES.values())
