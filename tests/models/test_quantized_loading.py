"""The loader with quantized modules: how they are fused, what their KV key covers, and what is refused."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
import xxhash

from asyncllm import StartupError
from asyncllm.checkpoints.source import WeightSource
from asyncllm.models import loader
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.formats.stored import QuantizedWeight
from asyncllm.ops.reference.backend import ReferenceOps
from tests.models.test_loader import replayed_product
from tests.ops.encodings import ENCODINGS, random_rows
from tests.ops.steps import assert_same_bits, randn

INPUTS = 288
QKV = MatrixSpec(("q", "k", "v"), (40, 21, 21), INPUTS)
ORDER, OTHER_ORDER = torch.arange(INPUTS).roll(1), torch.arange(INPUTS).roll(2)


class Modules(WeightSource):
    """Each module is its rows and its order of inputs, or None if it has floats."""

    def __init__(self, slab_rows, **modules):
        self._slab_rows, self._modules = slab_rows, modules

    def __contains__(self, name):
        return True

    def read(self, name, shape):
        yield randn(0, *shape)

    def quantized(self, module, outputs, inputs):
        if self._modules[module] is None:
            return None
        rows, order = self._modules[module]
        slabs = [rows._replace(data=slab) for slab in rows.data.split(self._slab_rows)]
        return QuantizedWeight(rows.layout.encoding, lambda: iter(slabs), order)


@pytest.fixture
def ops():
    with closing(CpuOps(torch.float16, threads=2)) as ops:
        yield ops


def module(name, order=None, outputs=21, seed=0):
    return random_rows(ENCODINGS[name], seed, outputs, INPUTS), order


def load(ops, spec=QKV, slab_rows=100, **modules):
    digest = xxhash.xxh3_128()
    return Loader(Modules(slab_rows, **modules), ops, 64, digest).matrix(spec), digest.hexdigest()


@pytest.mark.parametrize(
    ("k", "v", "outputs"),
    [
        (module("awq", ORDER), module("awq", ORDER, seed=1), [82]),
        (module("awq", ORDER), module("q6_k", ORDER), [61, 21]),
        (module("awq", OTHER_ORDER), module("awq"), [40, 21, 21]),
        (None, None, [40, 42]),
    ],
)
def test_only_modules_with_one_encoding_and_order_are_fused_and_each_keeps_its_bits(ops, k, v, outputs):
    modules = {"q": module("awq", ORDER, 40), "k": k, "v": v}
    fused, _ = load(ops, **modules)
    assert [segment.outputs for segment in fused.segments] == outputs
    alone = [load(ops, MatrixSpec((name,), (size,), INPUTS), **modules)[0] for name, size in zip(*QKV[:2], strict=True)]
    assert_same_bits(replayed_product(ops, fused, 5), torch.cat([replayed_product(ops, one, 5) for one in alone], 1))


def test_the_key_covers_the_weights_their_meaning_and_the_rounding_of_activations(ops):
    rows, _ = module("q4_0")

    def key(rows, order=None, ops=ops, slab_rows=100):
        return load(ops, MatrixSpec(("k",), (21,), INPUTS), slab_rows, k=(rows, order))[1]

    def relabelled(**changes):
        return rows._replace(layout=replace(rows.layout, **changes))

    changed = rows.data.clone()
    changed[20, 0] ^= 1
    keys = [
        key(rows),
        key(rows._replace(data=changed)),
        key(relabelled(encoding=replace(rows.layout.encoding, zero=7))),
        key(relabelled(name="another file's order of bits")),
        key(rows, ORDER),
        key(rows, OTHER_ORDER),
        key(rows, ops=ReferenceOps(ops.dtype)),
    ]
    assert len(set(keys)) == len(keys)
    assert key(rows, slab_rows=4) == keys[0]
    assert keys[0] == "44f382696c5f21d701e664101063dd41", "stored KV of quantized models would be orphaned"


def test_a_scale_that_is_not_finite_is_refused_with_its_module(ops):
    rows, _ = module("q4_0")
    rows.data[20, 256:258] = torch.tensor([torch.inf], dtype=torch.float16).view(torch.uint8)
    with pytest.raises(StartupError, match=r"^k has a scale that is not finite"):
        load(ops, q=module("q8_0", outputs=40), k=(rows, None), v=None)


def test_the_slabs_memory_is_given_back_as_matrices_add_up(ops, monkeypatch):
    released = []
    monkeypatch.setattr(loader, "release_freed_memory", lambda: released.append(True))
    modules = {"q": module("awq", outputs=40), "k": module("q6_k"), "v": module("awq")}
    first = load(ops, **modules)[0].segments[0]
    assert not released
    monkeypatch.setattr(loader, "RELEASE_EVERY", first.data.nbytes + 1)
    load(ops, **modules)
    assert len(released) == 1
