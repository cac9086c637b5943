"""The signature of each op. A model is written once over these, and every back end implements them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from asyncllm.ops.batch import Batch
from asyncllm.ops.operands import AdapterStack, Convolution, DeltaRule, KVCache, Matrix, MatrixStack, Router, StatePool

# One row's settings for `Ops.sample`, passed to it as eight int32s.
SAMPLE_SETTINGS = np.dtype(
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
NO_TOKEN = -1  # what `sample` gives for a row from which no token can be sampled
MAX_EXPERTS = 1024  # in one layer
MAX_TAPS = 8  # of a convolution
MAX_KEY_SIZE = 256  # of a delta rule

GateFunction = Literal["softplus", "sigmoid", "silu"]


class Activation(NamedTuple):
    """The activation `x * sigmoid(linear * x + cubic * x**3)`."""

    linear: float
    cubic: float
    # These two need a gate.
    limit: float = math.inf  # the gate is first cut to at most this, and the up projection to plus or minus this
    up_offset: float = 0  # then this is added to the up projection
    is_erf: bool = False  # it is GELU in its exact form, `x * Phi(x)`, and `linear` and `cubic` are not used


_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
SILU = Activation(1.0, 0.0)
ACTIVATIONS = {
    "silu": SILU,
    "gelu": Activation(_GELU_SLOPE, 0.044715 * _GELU_SLOPE),  # in its tanh form
    "gelu_erf": Activation(0, 0, is_erf=True),
}


class Kernels(ABC):
    """Activations are contiguous `[rows, width]` tensors; vectors and logits are float32; sums are taken in float32.

    In an `exact` back end a row's result does not depend on what else is in the batch.
    """

    def over_logit_rows(self) -> "Kernels":
        """The same ops, for activations that have a row for each logit row, not one for each token.

        A back end that records a step replays it at other sizes, so it must know which of the two counts an op follows.
        """
        return self

    def over_head_rows(self) -> "Kernels":
        """Likewise for the logit rows that go through the head: all but the batch's `pooled_rows`."""
        return self

    def over_choices(self, count: int) -> "Kernels":
        """The same ops, for activations that have `count` consecutive rows for each of these ops' rows."""
        return self

    def call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        """Run torch code, such as a collective, between two ops. Unlike a direct call, it is replayed with them.

        Each tensor has one of these ops' rows in each entry of its first dimension, and is cut to each step's count.
        The function must not read their values on the host, which a CUDA graph could not replay.
        """
        function(*tensors)

    # The model's step

    @abstractmethod
    def embed(self, batch: Batch, table: Matrix, out: Tensor, scale: float = 1) -> None:
        """Look up each row's token, times `scale`. Where the previous step sampled NO_TOKEN, token 0 is read."""

    @abstractmethod
    def add_norm(
        self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, out: Tensor, bias: Tensor | None = None
    ) -> None:
        """`residual += x`, then `out` is its RMS norm, or with a `bias` its LayerNorm. `out` may be `residual`."""

    @abstractmethod
    def head_norm(self, qkv: Tensor, weight: Tensor, eps: float, first_column: int = 0) -> None:
        """RMS-norm a row's heads in place, from `first_column` on, one for each row of `weight`."""

    @abstractmethod
    def add_scale(self, x: Tensor | None, out: Tensor, scale: float) -> None:
        """`out = (out + x) * scale`. Without `x`, `out` may hold logits."""

    @abstractmethod
    def gather_columns(self, x: Tensor, columns: Tensor, out: Tensor, first_column: int = 0) -> None:
        """Write `x[:, columns]` to the columns of `out` from `first_column`, and leave the others alone."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, first_column: int = 0) -> None:
        """Write `x @ matrix.T + bias` to the columns of `out` from `first_column`, and leave the others alone."""

    @abstractmethod
    def rope_write_kv(self, batch: Batch, qkv: Tensor, rope: Tensor, kv: KVCache, layer: int) -> None:
        """Rotate the queries in place, and write rotated keys and values to the cache at `batch.kv_slots`.

        `qkv` holds query, key and value heads in turn. Row p of `rope` is position p's cosines, then its
        sines. Only a head's first `rope.shape[1]` elements are rotated, the first half paired with the second.
        There may be no query heads.
        """

    @abstractmethod
    def rotate(self, batch: Batch, x: Tensor, rope: Tensor, head_size: int) -> None:
        """Rotate each of a row's heads in place, as `rope_write_kv` does the queries."""

    @abstractmethod
    def scale_by_position(self, batch: Batch, x: Tensor, scales: Tensor, columns: int) -> None:
        """Multiply a row's first `columns` by `scales[position]`."""

    @abstractmethod
    def attention(
        self,
        batch: Batch,
        qkv: Tensor,
        kv: KVCache,
        layer: int,
        scale: float,
        window: int,
        out: Tensor,
        cap: float = 0,
        sinks: Tensor | None = None,
    ) -> None:
        """Causal attention of the queries over the cache. A `window` above 0 keeps that many latest positions.

        The queries are the first columns of `qkv`, as many as `out` has. A `cap` above 0 bounds the scaled scores, as
        `soft_cap` does. `sinks` has one more score for each head, which joins the softmax unscaled and has no value.

        With `batch.lengths`, a row also sees as far ahead as it sees back, here and in `latent_attention`.
        """

    @abstractmethod
    def latent_attention(
        self, batch: Batch, queries: Tensor, kv: KVCache, layer: int, scale: float, out: Tensor
    ) -> None:
        """Causal attention where a token caches one vector, which is every head's key and also holds their value.

        The cache has one head, whose key and value are that vector's two halves, so it is written and stored like any
        other. A query head is as long as the vector. The value is the vector's end, as long as a head of `out`.
        """

    @abstractmethod
    def short_conv(
        self, batch: Batch, x: Tensor, convolution: Convolution, states: StatePool, offset: int, out: Tensor
    ) -> None:
        """Convolve the first columns of `x` along each sequence. Its state is the floats from `offset` on.

        This op and the next follow `batch.states`, and write all of the layer's floats in each target and copy. On an
        exact back end, a row's result and state are the same bits wherever steps begin.
        """

    @abstractmethod
    def gated_delta(
        self, batch: Batch, qkv: Tensor, gates: Tensor, rule: DeltaRule, states: StatePool, offset: int, out: Tensor
    ) -> None:
        """Run the rule along each sequence. It may overwrite `qkv`, which holds query, key and value heads in turn.

        The last columns of `gates` are each value head's b, and then each one's a.
        """

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, function: GateFunction, columns: range | None = None) -> None:
        """`x *= function(gates[:, columns])`. If there are fewer gates than `x` has columns, each serves a run of them.

        `columns` are consecutive, and by default all.
        """

    @abstractmethod
    def activate(self, x: Tensor, out: Tensor, activation: Activation = SILU) -> None:
        """`out = activation(x)`. If `x` is twice as wide, it holds gate and up: `out = activation(gate) * up`."""

    @abstractmethod
    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """`logits = cap * tanh(logits / cap)`."""

    @abstractmethod
    def keep_logit_rows(self, batch: Batch, x: Tensor, out: Tensor) -> None:
        """Gather the rows of `x` that need logits. Use `over_logit_rows()` for the ops that go on from `out`."""

    @abstractmethod
    def route(self, logits: Tensor, router: Router, choices: Tensor, weights: Tensor) -> None:
        """Fill the int32 `choices` and the float32 `weights`, both of `[rows, top_k]`.

        Even a row of NaN gets experts that exist, with weights of NaN.
        """

    @abstractmethod
    def grouped_linear(
        self, x: Tensor, stack: MatrixStack, choices: Tensor | None, out: Tensor, first_column: int = 0
    ) -> None:
        """`linear` for each of each row's `choices`, with the matrix that it names. None chooses all of them in turn.

        `out` has a row for each choice. So has `x`, or else one row that all of a row's choices read.
        """

    @abstractmethod
    def add_choices(self, x: Tensor, weights: Tensor, add: bool, out: Tensor) -> None:
        """Add or write to each row of `out` the weighted sum of its choices' rows of `x`, taken in order."""

    @abstractmethod
    def choice_slots(self, slots: Tensor, choices: Tensor | None, matrices: int, out: Tensor) -> None:
        """For adapters on a stack of `matrices`: `out[t, j] = slots[t] * matrices + choices[t, j]`, or NO_SLOT.

        `choices` is as for `grouped_linear`.
        """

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

    # Sampling. These are called directly, and are never part of a recording.

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> None:
        """In place, by row."""

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor, out: Tensor) -> None:
        """Pick a token for each row by its SAMPLE_SETTINGS, overwriting `logits`. `reference/sampling.py` says how.

        A row that holds a NaN, or whose best logit is not finite, gives NO_TOKEN.
        """

    # Offload. These block until done, and may be called from any thread while a step runs on other blocks.

    @abstractmethod
    def gather_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
        """Copy `blocks` to `chunk`, which is in `host_pool` memory and has `KVLayout.chunk_shape`."""

    @abstractmethod
    def scatter_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
        """The reverse of `gather_kv`. A negative block is skipped."""

    @abstractmethod
    def gather_pages(self, states: StatePool, blocks: Sequence[int], pages: Tensor) -> None:
        """Copy these blocks' pages to `pages`, which is in `host_pool` memory and is `[blocks, page_floats]`."""

    @abstractmethod
    def scatter_pages(self, states: StatePool, blocks: Sequence[int], pages: Tensor) -> None:
        """The reverse of `gather_pages`. No block may be negative."""
