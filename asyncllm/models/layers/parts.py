"""A layer is a mixer, which moves information between tokens, and a feed-forward part, which works on each alone.

It closes with an ending (`ending.py`), which has the form of a feed-forward part and in most families does nothing.

Each part comes in two forms. Its spec is made from the config alone, and declares the part's weights, cache and cost,
so that memory can be checked before anything is read. Loading the spec gives the part that runs.

A part reads the residual stream through its own norm, and hands its result to `ForwardPass.project_to_residual`.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from asyncllm.kvcache.groups.layers import Cache
from asyncllm.models.cost import PartCost
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.models.shares import SplitDimension
from asyncllm.ops.operands import FusedMatrix


class Mixer(Protocol):
    """It runs in two halves, because the last layer needs the second only for the rows that get logits."""

    @property
    def matrices(self) -> Sequence[FusedMatrix]:
        """The matrices that an adapter may change."""

    def mix(self, fwd: ForwardPass) -> Tensor:
        """Write the cache, and return each row's mix of earlier tokens."""

    def project(self, fwd: ForwardPass, mixed: Tensor) -> None: ...


class FeedForward(Protocol):
    @property
    def matrices(self) -> Sequence[FusedMatrix]: ...

    def forward(self, fwd: ForwardPass) -> None: ...


class PartSpec(Protocol):
    @property
    def matrices(self) -> Sequence[MatrixSpec]: ...

    @property
    def cost(self) -> PartCost: ...

    @property
    def split_dimensions(self) -> Sequence[SplitDimension]:
        """What the ranks share out when they load it."""


class MixerSpec(PartSpec, Protocol):
    @property
    def cache(self) -> Cache: ...

    def load(self, loader: Loader, prefix: str) -> Mixer:
        """`prefix` starts the names of this layer's tensors."""


class FeedForwardSpec(PartSpec, Protocol):
    def load(self, loader: Loader, prefix: str) -> FeedForward: ...
