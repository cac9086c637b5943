"""Writes down native calls, with the memory that they read and leave, for replay.cpp.

A dump is 8-byte words: the size of an Op, the number of threads, then these commands.

    REGION size misalignment    allocate the next region: one tensor's storage
    WRITE region bytes          what Python put there
    CALL beside rows sequences logit_rows pooled_rows count ops count (place region offset)...
    RUN                         the calls so far, each one that is `beside` on a thread of its own
    CHECK region dtype bytes    what the calls must have left there; unless dtype is -1, its NaNs are all alike
    END
"""

import ctypes
import struct
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, UntypedStorage, dtype

from asyncllm.ops.cpu.abi import DTYPES, OP_BYTES, WORD_BYTES
from asyncllm.ops.cpu.library import NativeKernels

REGION, WRITE, CALL, RUN, CHECK, END = range(6)
THREADS = 3


@dataclass(eq=False)
class Region:
    index: int
    storage: UntypedStorage  # held, so that its address is never another's
    known: bytes | None = None  # what the replay has there
    used_as: dtype | None = None

    def read(self):
        return ctypes.string_at(self.storage.data_ptr(), self.storage.nbytes())


class DumpingKernels(NativeKernels):
    """While `overlap` is set, KV copies are replayed beside the call that follows them.

    While `any_nan` is set, a NaN may be replayed as any other: its sign and payload depend on the architecture, and on
    the order in which a compiler puts the operands.
    """

    def __init__(self, file):
        super().__init__(THREADS, None)
        self.kinds = set()  # of the ops so far, each with its matrix's format if it has one
        self.overlap = self.any_nan = False
        self._file = file
        self._regions = {}
        self._touched = {}
        self._words(OP_BYTES, THREADS)

    def run(self, array, counts, seconds=None):
        self.describe(array, counts, beside=False)
        super().run(array, counts, seconds)
        self.finish()

    def run_beside(self, array, counts):
        self.describe(array, counts, beside=True)
        super().run_beside(array, counts)
        if not self.overlap:
            self.finish()

    def describe(self, array, counts, beside):
        pointers = []
        for index, op in enumerate(array.ops):
            self.kinds.add((op.kind, op.words.get("matrix.format") or op.words.get("table.format")))
            for word, (name, field) in enumerate(op.words.items()):
                if isinstance(field, Tensor) and field.numel():
                    region = self._region(field.untyped_storage())
                    region.used_as = field.dtype
                    # What is left in a thread's scratch depends on which tiles it took, and each instruction set has
                    # its own form for quantized activations.
                    self._touch(region, is_scratch=name.startswith(("scratch", "tile_", "quantized_x")))
                    offset = field.data_ptr() - region.storage.data_ptr()
                    pointers += [index * OP_BYTES + WORD_BYTES * word, region.index, offset]
        self._words(CALL, beside, *counts, len(array.ops))
        self._file.write(array.encoded)
        self._words(len(pointers) // 3, *pointers)

    def finish(self):
        self._words(RUN)
        for region, is_scratch in self._touched.items():
            nans = DTYPES.index(region.used_as) if self.any_nan and region.used_as in DTYPES else -1
            region.known = None if is_scratch else self._contents(CHECK, region, nans)
        self._touched.clear()

    def end(self):
        self.finish()
        self._words(END)

    def _region(self, storage):
        key = (storage.data_ptr(), storage.nbytes())
        if key not in self._regions:
            self._regions[key] = Region(len(self._regions), storage)
            self._words(REGION, storage.nbytes(), storage.data_ptr() % 64)
        return self._regions[key]

    def _touch(self, region, is_scratch):
        if region not in self._touched and not is_scratch and region.read() != region.known:
            self._contents(WRITE, region)
        self._touched[region] = is_scratch or self._touched.get(region, False)

    def _contents(self, command, region, *words):
        self._words(command, region.index, *words)
        self._file.write(contents := region.read())
        return contents

    def _words(self, *words):
        self._file.write(struct.pack(f"{len(words)}q", *words))


@contextmanager
def dumping(path, kernels_type=DumpingKernels):
    with open(path, "wb") as file:
        kernels = kernels_type(file)
        try:
            yield kernels
            kernels.end()
        finally:
            kernels.close()
