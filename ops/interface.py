"""What every back end provides. A model is written once over this."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import pad

from asyncllm.ops.batch import Batch, BatchBuffer
from asyncllm.ops.pool import DevicePool, Fence
from asyncllm.ops.program import EagerProgram, Forward, Program

# One row's settings for `Ops.draw`, passed to it as eight int32s.
DRAW_SETTINGS = np.dtype(
    [
        ("seed", "<u8"),
        ("position", "<i4"),
        ("top_k", "<i4"),
        ("temperature", "<f4"),
        ("top_p", "<f4"),
        ("min_p", "<f4"),
        ("unused", "<i4"),
    ]
)
NO_TOKEN = -1
RANK_STEP = 16  # adapters' ranks are padded with zeros to a multiple of this


class Curve(NamedTuple):
    """The activation `x * sigmoid(linear * x + cubic * x**3)`."""

    linear: float
    cubic: float


_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
SILU = Curve(1.0, 0.0)
ACTIVATIONS = {"silu": SILU, "gelu": Curve(_GELU_SLOPE, 0.044715 * _GELU_SLOPE)}  # GELU in its tanh form


class UnsupportedError(ValueError):
    """This device or back end can't do what was asked. The message names the remedy."""


@dataclass(eq=False)
class Matrix:
    """A weight of `[outputs, inputs]`, with `data` in its back end's own layout."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None  # float32 [outputs]


@dataclass(eq=False)
class AdapterStack:
    """One module's LoRA adapters, a slot each. Only as much of a slot is read as its own rank needs."""

    a: Tensor  # [slots, room for max_rank * inputs], in the back end's own layout
    b: Tensor  # [slots, room for outputs * max_rank]
    ranks: Tensor  # int32 [slots], padded; 0 where the slot's adapter leaves this module alone
    slots: int
    max_rank: int  # padded
    inputs: int
    outputs: int


class KVLayout(NamedTuple):
    layers: int
    kv_heads: int
    head_size: int
    block_size: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * self.dtype.itemsize

    def chunk_shape(self, tokens: int) -> tuple[int, int, int, int]:
        """LMCache's layout: keys then values, by layer, by token."""
        return (2, self.layers, tokens, self.kv_heads * self.head_size)


class KVCache(NamedTuple):
    """Paged keys and values, with `data` in its back end's own layout. Unwritten slots may hold anything."""

    data: Tensor
    layout: KVLayout
    blocks: int


class Download(NamedTuple):
    """A copy to the host. `read` may be called once, after `fence` has passed."""

    fence: Fence | None
    read: Callable[[], npt.NDArray[Any]]


class Ops(ABC):
    """Activations are contiguous `[rows, width]` tensors; vectors and logits are float32; sums are taken in float32.

    In an `exact` back end a row's result does not depend on what else is in the batch.
    """

    name: str
    exact: bool
    device: torch.device
    dtype: torch.dtype  # of weights and KV
    activation_dtype: torch.dtype
    pool: DevicePool  # scratch for the model's steps
    host_pool: DevicePool  # host memory that the device can copy to and from
    quantization = ""  # how matrices are rounded, if they are. It is part of the KV's identity: never reword it
    replaced_kernels: Sequence[str] = ()  # ops that failed their check at start, and run on `reference`

    def prepare(self, layout: KVLayout, heads: int, varied: bool = False) -> None:
        """Called before the weights load, to refuse or get ready for a model. It is `varied` unless plain Llama."""
        if layout.head_size % 2:
            raise UnsupportedError(f"head size {layout.head_size} is not supported: RoPE needs an even one")

    def bind_thread(self) -> None:
        """Called first by each thread that will run steps."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    # Memory

    @abstractmethod
    def new_matrix(self, outputs: int, inputs: int) -> Matrix: ...

    @abstractmethod
    def fill_matrix(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        """Copy in `rows`, of `self.dtype`. They may lie at any address, aligned or not."""

    @abstractmethod
    def new_kv(self, layout: KVLayout, blocks: int) -> KVCache:
        """Host memory is not touched until used. A layout that the kernels can't serve is an `UnsupportedError`."""

    def new_adapters(self, slots: int, max_rank: int, inputs: int, outputs: int) -> AdapterStack:
        """All slots start empty. Host memory is not touched until it is used."""
        max_rank = _padded(max_rank)
        a, b = (
            torch.empty(slots, max_rank * width, dtype=self.dtype, device=self.device)
            for width in (inputs, self.adapter_outputs(outputs))
        )
        ranks = torch.zeros(slots, dtype=torch.int32, device=self.device)
        return AdapterStack(a, b, ranks, slots, max_rank, inputs, outputs)

    def fill_adapter(self, stack: AdapterStack, slot: int, halves: tuple[Tensor, Tensor] | None) -> None:
        """Put `[rank, inputs]` and `[outputs, rank]` in a slot, or empty it. Call it in step order."""
        rank = _padded(len(halves[0])) if halves else 0
        if halves:
            a, b = halves
            if (a.shape[1], b.shape) != (stack.inputs, (stack.outputs, len(a))) or rank > stack.max_rank:
                raise ValueError(f"{list(a.shape)} and {list(b.shape)} are no adapter for this stack")
            for room, half in ((stack.a, pad(a, (0, 0, 0, rank - len(a)))), (stack.b, pad(b, (0, rank - len(a))))):
                packed = self.pack_adapter(half).flatten()
                room[slot, : len(packed)] = packed
        stack.ranks[slot] = rank

    def adapter_outputs(self, outputs: int) -> int:
        """With the padding that `pack_adapter` adds."""
        return outputs

    def pack_adapter(self, half: Tensor) -> Tensor:
        """One half of an adapter, with its elements in the order that the kernels read."""
        return half

    def upload(self, values: npt.NDArray[Any], out: Tensor) -> None:
        """Copy in step order; `values` may be reused at once."""
        out.copy_(torch.from_numpy(values))

    def download(self, values: Tensor) -> Download:
        copy = values.cpu().numpy().copy()
        return Download(None, lambda: copy)

    def pools(self) -> dict[str, DevicePool]:
        return {"scratch": self.pool, "host": self.host_pool}

    def close(self) -> None:
        for pool in self.pools().values():
            pool.drain()

    # The model's step

    def record(self, forward: Forward, buffer: BatchBuffer) -> Program:
        """Prepare `forward` to be run for any batch within the buffer's limits."""
        return EagerProgram(self.pool, self.activation_dtype, forward, buffer)

    @abstractmethod
    def embed(self, batch: Batch, table: Matrix, out: Tensor, scale: float = 1) -> None:
        """Look up each row's token, times `scale`. One that was to be drawn and is NO_TOKEN reads as token 0."""

    @abstractmethod
    def add_norm(
        self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, out: Tensor, bias: Tensor | None = None
    ) -> None:
        """`residual += x`, then `out` is its RMS norm, or with a `bias` its LayerNorm. `out` may be `residual`."""

    @abstractmethod
    def head_norm(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        """RMS-norm a row's leading heads in place, one for each row of `weight`."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """`out = x @ matrix.T + bias`."""

    @abstractmethod
    def rope_write_kv(self, batch: Batch, qkv: Tensor, rope: Tensor, kv: KVCache, layer: int) -> None:
        """Rotate the queries in place, and write rotated keys and values to each row's slot.

        `qkv` holds query, key and value heads in turn. Row p of `rope` is position p's cosines, then its
        sines. Only as many of a head's elements as it has are rotated, the first half paired with the second.
        """

    @abstractmethod
    def attention(
        self, batch: Batch, qkv: Tensor, kv: KVCache, layer: int, scale: float, window: int, out: Tensor, cap: float = 0
    ) -> None:
        """Causal attention of the queries over the cache. A `window` above 0 keeps that many latest positions.

        A `cap` above 0 bounds the scaled scores, as `soft_cap` does.
        """

    @abstractmethod
    def activate(self, x: Tensor, out: Tensor, curve: Curve = SILU) -> None:
        """`out = curve(x)`; or `curve(gate) * up`, if a row of `x` is twice as wide and holds those two."""

    @abstractmethod
    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """`logits = cap * tanh(logits / cap)`."""

    @abstractmethod
    def keep_logit_rows(self, batch: Batch, x: Tensor, out: Tensor) -> None:
        """Gather the rows that need logits. Every later op of the step runs over those rows only."""

    @abstractmethod
    def lora_shrink(self, x: Tensor, stack: AdapterStack, slots: Tensor, scale: float, out: Tensor) -> None:
        """`out[t, :rank] = scale * x[t] @ a[slots[t]].T`, for a float32 `out` of `[rows, stack.max_rank]`.

        In all three LoRA ops, a row whose slot is negative, past the last or empty is left untouched.
        """

    @abstractmethod
    def lora_lookup(self, batch: Batch, stack: AdapterStack, out: Tensor) -> None:
        """`lora_shrink` for an embedding, where each row's token stands for a one-hot `x`."""

    @abstractmethod
    def lora_expand(self, x: Tensor, stack: AdapterStack, slots: Tensor, offset: int, add: bool, out: Tensor) -> None:
        """Add or write `x[t, :rank] @ b[slots[t]].T` to the columns of `out` from `offset`, clipped to its width.

        `out` holds activations, or logits.
        """

    # Sampling; never recorded

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> None:
        """In place, by row."""

    @abstractmethod
    def draw(self, logits: Tensor, settings: Tensor, out: Tensor) -> None:
        """Pick a token for each row, by DRAW_SETTINGS, overwriting `logits`. `ReferenceOps` spells out how.

        A row that holds a NaN, or whose best logit is not finite, gives NO_TOKEN.
        """

    # Offload. These block until done, and may be called from any thread while a step runs on other blocks.

    @abstractmethod
    def gather_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
        """Copy `blocks` to `chunk`, which is in `host_pool` memory and has `KVLayout.chunk_shape`."""

    @abstractmethod
    def scatter_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
        """The reverse of `gather_kv`. A negative block is skipped."""


def _padded(size: int) -> int:
    return -(-size // RANK_STEP) * RANK_STEP
