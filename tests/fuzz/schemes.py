"""A quantized checkpoint with any settings, and one module whose tensors have any names, types, shapes and bytes.

It is refused with a `StartupError`, or it gives a whole matrix.
"""

import json
import math
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file

from asyncllm.checkpoints.schemes.tensors import ModuleTensors
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.models.stored import FolderModel
from asyncllm.ops.reference.backend import ReferenceOps
from asyncllm.types.errors import StartupError
from tests.fuzz.target import Target

OUTPUTS, INPUTS, MOST_ELEMENTS = 8, 64, 4096
DTYPES = {"i32": torch.int32, "i64": torch.int64, "i8": torch.int8, "u8": torch.uint8, "f16": torch.float16}
DTYPES |= {"f32": torch.float32, "e4": torch.float8_e4m3fn, "e5": torch.float8_e5m2, "e8": torch.float8_e8m0fnu}
# The input is a line of JSON, and then a line for each tensor: its name, type, shape and bytes, which are repeated.
TENSOR = re.compile(rb"^(\w+) (%b) ([\d ]{0,12}):(.+)$" % "|".join(DTYPES).encode(), re.MULTILINE)


def make_tensors(data):
    tensors = {}
    for name, dtype, sizes, content in TENSOR.findall(data):
        dtype, shape = DTYPES[dtype.decode()], list(map(int, sizes.split()))
        if (count := math.prod(shape)) <= MOST_ELEMENTS and max(shape, default=0) <= MOST_ELEMENTS:
            repeated = torch.tensor(list(content), dtype=torch.uint8).repeat(count * dtype.itemsize + 1)
            tensors[f"m.{name.decode()}"] = repeated[: count * dtype.itemsize].clone().view(dtype).view(shape)
    return tensors


def load(data):
    with tempfile.TemporaryDirectory() as path:
        Path(path, "config.json").write_bytes(b'{"quantization_config": %b}' % data.partition(b"\n")[0])
        save_file(make_tensors(data), Path(path, "model.safetensors"))
        loader = Loader(FolderModel(Path(path)).open_weights(), ReferenceOps(torch.float32), 16)
        return loader.matrix(MatrixSpec(("m",), (OUTPUTS,), INPUTS)).segments[0]


def check(data):
    with suppress(StartupError):
        assert load(data).decode().shape == (OUTPUTS, INPUTS)


def compressed(**weights):
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"g": {"weights": weights}},
    }


def seeds():
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "dynamic": {"+:x": {"bits": 8}}}
    groups = b"g_idx i32 64:\1\0\0\0\0\0\0\0\n"
    integers = b"qzeros i32 2 1:ab\nscales f16 2 8:01\n"
    nvfp4 = b" u8 8 32:ab\nweight_scale e4 8 4:0\n"
    for settings, tensors in [
        (gptq, b"qweight i32 8 8:ab\n" + integers + groups),
        (gptq | {"quant_method": "auto-round", "packing_format": "auto_round"}, b"qweight i32 8 8:ab\n" + integers),
        ({"quant_method": "awq", "group_size": 32, "version": "gemm"}, b"qweight i32 64 1:ab\n" + integers),
        ({"quant_method": "fp8", "weight_block_size": [4, 32]}, b"weight e4 8 64:ab\nweight_scale_inv f32 2 2:0"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, b"weight" + nvfp4 + b"weight_scale_2 f32 :0"),
        (
            compressed(type="float", num_bits=4, group_size=16),
            b"weight_packed" + nvfp4 + b"weight_global_scale f32 1:0",
        ),
        (
            compressed(strategy="channel", symmetric=False),
            b"weight i8 8 64:a\nweight_scale f16 8 1:0\nweight_zero_point i8 8 1:1",
        ),
        (
            compressed(num_bits=3, group_size=32, symmetric=False),
            b"weight_packed i32 8 6:ab\nweight_scale f16 8 2:0\nweight_zero_point i32 1 2:ab\nweight_" + groups,
        ),
    ]:
        load(seed := json.dumps(settings).encode() + b"\n" + tensors)  # a seed must not be refused
        yield seed


def trust_the_shapes():
    expect = ModuleTensors.expect
    return patch.object(ModuleTensors, "expect", lambda self, part, dtypes, *shapes: expect(self, part, dtypes))


WORDS = [b"null", b"true", b"-1", b"[]", b"{}", b"99999999999999999999", *(f" {name} ".encode() for name in DTYPES)]
SCHEMES = Target(check, seeds, trust_the_shapes, WORDS)
