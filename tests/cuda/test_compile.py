import os
import shutil
import subprocess
import sys

import pytest
import torch

from asyncllm.ops.cuda import nvrtc, quantized, recurrent, scaled_kv
from asyncllm.ops.kernels import MAX_KEY_SIZE, MAX_TAPS
from asyncllm.ops.selftest.encodings import ENCODINGS

ARCHS = [80, 90, 100]
SOURCES = sorted(source for source in nvrtc.KERNEL_FOLDER.glob("*.cu") if not source.name.startswith("packed"))
QWEN_MACROS = {"short_conv": recurrent.convolution_macros(4, False), "gated_delta": recurrent.delta_macros(128)}
QWEN_MACROS["scaled_kv"] = scaled_kv.write_macros(256, torch.int8)


def quantized_builds(name):
    """Each file and set of macros that the back end may compile for an encoding."""
    encoding = ENCODINGS[name]
    builds = [(tile.kernel, quantized.product_macros(encoding, tile)) for tile in quantized.TILES.values()]
    builds.append(("packed_embed", quantized.embedding_macros(encoding)))
    return [((nvrtc.KERNEL_FOLDER / kernel).with_suffix(".cu"), macros) for kernel, macros in builds]


BUILDS = [*((source, QWEN_MACROS.get(source.stem, ())) for source in SOURCES), *quantized_builds("q4_k")]
each_source = pytest.mark.parametrize(("source", "macros"), BUILDS, ids=[source.name for source, _ in BUILDS])
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def run_nvcc(source, macros, dtype, archs, folder, *more):
    if not shutil.which("nvcc") and not os.environ.get("CI"):
        pytest.skip("needs nvcc, from the CUDA toolkit")
    targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
    options = [*nvrtc.source_options(dtype, macros), *targets, "-Werror=all-warnings", "-Xptxas=--warn-on-spills"]
    result = subprocess.run(["nvcc", *options, *more, "-fatbin", source, "-o", folder / "out"], capture_output=True)
    return result.returncode, result.stderr


@each_source
@each_dtype
def test_nvcc_has_no_warning(source, macros, dtype, tmp_path):
    assert run_nvcc(source, macros, dtype, ARCHS, tmp_path) == (0, b"")


@pytest.mark.parametrize(
    ("name", "macros"),
    [
        ("short_conv", recurrent.convolution_macros(MAX_TAPS, True)),
        ("gated_delta", recurrent.delta_macros(MAX_KEY_SIZE)),
        ("scaled_kv", scaled_kv.write_macros(512, torch.float8_e4m3fn)),
    ],
)
def test_the_largest_states_and_heads_stay_in_registers(name, macros, tmp_path):
    source, no_stack = nvrtc.KERNEL_FOLDER / f"{name}.cu", "-Xptxas=--warn-on-local-memory-usage"
    assert run_nvcc(source, macros, torch.bfloat16, [90], tmp_path, no_stack) == (0, b"")


@each_source
@each_dtype
@pytest.mark.parametrize("arch", ARCHS)
def test_nvrtc_has_no_warning(source, macros, dtype, arch):
    cubin, messages = nvrtc.compile_cubin(source, dtype, arch, macros)
    assert (cubin[:4], messages) == (b"\x7fELF", "")


@pytest.mark.parametrize("arch", ARCHS)
def test_triton_kernels_compile_ahead_of_time(arch):
    command = [sys.executable, "-m", "tests.cuda.compile_triton", str(arch)]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()) == {"_attend", "_matmul", "_merge_splits", "_shrink", "_expand"}


def test_a_compile_error_names_its_line(tmp_path):
    (tmp_path / "broken.cu").write_text("\n__global__ void kernel() { missing(); }")
    with pytest.raises(RuntimeError, match=r"broken\.cu\(2\).*missing"):
        nvrtc.compile_cubin(tmp_path / "broken.cu", torch.float16, 80)


def test_the_cache_serves_only_the_same_kernel_undamaged(tmp_path, monkeypatch):
    compiles = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *call: compiles.append(call) or (repr(call).encode(), ""))
    source = shutil.copy(SOURCES[0], tmp_path / "kernel.cu")

    def compiled(dtype=torch.float16, arch=80, macros=()):
        before = len(compiles)
        assert nvrtc.cached_cubin(source, dtype, arch, macros) == repr((source, dtype, arch, macros)).encode()
        return len(compiles) > before

    assert [compiled(), compiled(), compiled(arch=90), compiled(torch.bfloat16)] == [True, False, True, True]
    assert [compiled(macros=("A=1",)), compiled(macros=("A=2",)), compiled(macros=("A=1",))] == [True, True, False]
    for file in (tmp_path / "asyncllm" / "kernels").iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    assert [compiled(), compiled()] == [True, False]
    source.write_text("// edited")
    assert compiled()
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))  # not a folder
    assert [compiled(), compiled()] == [True, True]
