"""How real models' layers are grouped, and the bytes of a stored part."""

import pytest
import torch

from asyncllm.connectors.formats.sealed import SealedFormat
from asyncllm.connectors.store import ChunkSpec
from asyncllm.kvcache.groups.layers import LayerCache, SharedCache
from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.kvcache.paged import PagedKV
from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.reference.backend import ReferenceOps


def every(period, layers, window, shape=(8, 128), full_shape=None):
    full, sliding = LayerCache(*full_shape or shape), LayerCache(*shape, window)
    return [sliding if (layer + 1) % period else full for layer in range(layers)]


# Each model's layers, its number of groups, and the most padding in a sequence of 16,384 tokens.
MODELS = {
    "Llama 3 70B": (every(1, 80, 0), 1, 0),
    "Mistral 7B": ([LayerCache(8, 128, 4096)] * 32, 1, 0),
    "Gemma 2 2B": (every(2, 26, 4096), 2, 0),
    "Gemma 2 27B": (every(2, 46, 4096), 2, 0),
    "Gemma 3 1B": (every(6, 26, 512), 7, 0.014),
    "Gemma 3 4B": (every(6, 34, 1024), 7, 0.01),
    "Gemma 3 12B": (every(6, 48, 1024), 6, 0),
    "Gemma 3 27B": (every(6, 62, 1024), 13, 0.015),
    "Gemma 4 E2B": (every(5, 15, 512, (1, 256), (1, 512)) + [SharedCache(13)] * 20, 3, 0),
    "Gemma 4 E4B": (every(6, 24, 512, (2, 256), (2, 512)) + [SharedCache(22)] * 18, 7, 0),
    "Gemma 4 26B": (every(6, 30, 1024, (8, 256), (2, 512)), 10, 0.16),
    "Gemma 4 31B": (every(6, 60, 1024, (16, 256), (4, 512)), 11, 0),
    "gpt-oss-120b": (every(2, 36, 128), 2, 0),
    "Laguna XS": (every(4, 40, 512), 4, 0),
    "OLMo 3 7B": (every(4, 32, 4096), 4, 0),
}


@pytest.mark.parametrize(("caches", "groups", "padding"), MODELS.values(), ids=MODELS)
def test_real_models_have_few_groups_and_little_padding(caches, groups, padding):
    layout = PoolLayout(caches, 16, torch.bfloat16)
    taken = sum(group.window or 16384 for group in layout.groups) * layout.block_bytes // 16
    needed = sum((group.window or 16384) * group.layout.token_bytes for group in layout.groups)
    assert len(layout.groups) == groups
    assert taken <= needed * (1 + padding)
    assert sorted(layout.places) == [*range(len(caches))]


MIXED = [LayerCache(2, 64, 8), LayerCache(1, 192), LayerCache(2, 64, 8), SharedCache(1), LayerCache(1, 64, 8)]


def assert_parts_are_copied_layer_by_layer(ops):
    """A whole chunk goes in, and each part comes out. Other groups' blocks lie between, and must stay as they are."""
    layout = PoolLayout(MIXED, 16, ops.dtype)
    kv, count = PagedKV(ops, layout, 2 * len(layout.groups)), len(layout.groups)
    blocks = [block for group in range(count) for block in (count + group, group)]
    widths = dict(zip(layout.whole.layers, layout.whole.widths, strict=True))
    layers = {layer: torch.randn(2, 32 * width).to(ops.dtype) for layer, width in widths.items()}
    buffer = kv.take_buffer(32 * layout.token_bytes)

    def payload(part):
        return buffer.allocation.view(ops.dtype, 2, 32 * sum(part.widths))

    payload(layout.whole).copy_(torch.cat([*layers.values()], 1))
    kv.scatter(blocks, buffer)
    payload(layout.whole).zero_()
    kv.scatter([-1] * len(blocks), buffer)
    assert [part.layers for part in layout.parts] == [(1,), (0, 2, 4)]
    for part in layout.parts:
        kv.gather([block for group in part.groups for block in (count + group, group)], buffer, part)
        assert torch.equal(payload(part), torch.cat([layers[layer] for layer in part.layers], 1))
    buffer.release()


@pytest.mark.parametrize("backend", [CpuOps, ReferenceOps])
def test_a_part_has_its_layers_in_the_models_order_however_they_are_grouped(backend):
    ops = backend(torch.bfloat16)
    assert_parts_are_copied_layer_by_layer(ops)
    ops.close()


def test_the_keys_of_parts_stay_what_they_are():
    layout = PoolLayout(MIXED, 16, torch.bfloat16)
    keys = SealedFormat(ChunkSpec("any", "bfloat16", layout.whole.chunk_shape(32))).keys([*range(48)], None)
    found = [keys.of(span, part) for part in layout.parts for span in (range(32), range(32, 48))]
    assert [(key.hex()[:12], key.kind, key.size) for key in found] == [
        ("32c9b40f5db1", "chunk", 24600),
        ("3636c946aee9", "tail", 12312),
        ("12820c80edbc", "window", 40984),
        ("2a14d96e1091", "window", 20504),
    ]
