"""Small GGUF files, written by the `gguf` package. tests/quantized has those of llama.cpp's own converter."""

import gguf
import numpy as np
import torch

from asyncllm.ops.select import select_ops
from tests.gguf_vocabularies import small_byte_level
from tests.tiny_models import CHAT_TEMPLATE, TINY_CONFIG, tiny_weights

Type = gguf.GGMLQuantizationType
CONFIG = TINY_CONFIG | {"vocab_size": 272, "head_dim": 16}
METADATA = small_byte_level() | {
    "tokenizer.chat_template": CHAT_TEMPLATE,
    "llama.block_count": 2,
    "llama.context_length": 256,
    "llama.embedding_length": 64,
    "llama.feed_forward_length": 96,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}


def write_gguf(path, metadata, tensors, architecture="llama", **options):
    """A tensor is an array, or its bytes and their type. A key or a tensor of None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(
                key, *value if isinstance(value, tuple) else (value, gguf.GGUFValueType.get_type(value))
            )
    for name, tensor in tensors.items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tiny_tensors(kind="F32", seed=0):
    """The weights of `write_tiny_llama` with CONFIG, as llama.cpp stores them."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, weight in tiny_weights(CONFIG, seed, torch.float32).items():
        if "q_proj" in name or "k_proj" in name:
            weight = torch.cat([torch.stack(head.chunk(2), 1).flatten(0, 1) for head in weight.split(16)])
        stored_as = Type[kind if weight.dim() == 2 else "F32"]
        tensors[names.get_name(name, [".weight"])] = gguf.quantize(weight.numpy(), stored_as), stored_as
    return tensors


def write_tiny_gguf(path, kind="F32", metadata=(), tensors=(), seed=0, **options):
    return write_gguf(path, METADATA | dict(metadata), tiny_tensors(kind, seed) | dict(tensors), **options)


def random_blocks(kind, rows, inputs, seed=0):
    """The package can't encode most types, but any bytes that decode to finite weights will do."""
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(0, 256, (4 * rows * inputs // weights, nbytes), np.uint8)
    with np.errstate(all="ignore"):
        sound = np.isfinite(gguf.dequantize(blocks, kind)).all(1)
    if kind == Type.NVFP4:
        sound &= (blocks[:, :4] & 0x7F != 0x7F).all(1)  # E4M3's NaN, which the package reads as a number
    return blocks[sound][: rows * inputs // weights].reshape(rows, -1)


def decoded(source, module, outputs, inputs, backend="auto"):
    """A module's weights, once a back end has repacked them."""
    ops, weight = select_ops(backend, torch.device("cpu"), torch.float32), source.quantized(module, outputs, inputs)
    matrix, row = ops.new_quantized(outputs, inputs, weight.encoding), 0
    for rows in weight.read():
        ops.fill_quantized(matrix, row, rows)
        row += len(rows.data)
    weights = matrix.decode().numpy()
    ops.close()
    return weights
