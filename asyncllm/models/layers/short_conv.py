"""LFM2's mixer: a convolution over the last few tokens, with a gate before it and one after it."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from asyncllm.kvcache.groups.layers import RecurrentCache
from asyncllm.models.config import ModelConfig
from asyncllm.models.cost import PartCost
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.layers.norm import Norm, load_optional_norm
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.models.recurrent_config import ShortConvConfig
from asyncllm.models.shares import Share, SplitDimension
from asyncllm.ops.operands import Convolution, FusedMatrix


@dataclass(frozen=True)
class ShortConvSpec:
    config: ModelConfig
    own: ShortConvConfig
    layer: int

    @cached_property
    def matrices(self) -> tuple[MatrixSpec, MatrixSpec, MatrixSpec]:
        """The projection to both gates and the input; the convolution's taps; and the projection back."""
        hidden, bias = self.config.hidden_size, self.own.bias
        return (
            MatrixSpec(("conv.in_proj",), (3 * hidden,), hidden, bias),
            MatrixSpec(("conv.conv",), (hidden,), self.own.taps, bias),
            MatrixSpec(("conv.out_proj",), (hidden,), hidden, bias),
        )

    @property
    def cache(self) -> RecurrentCache:
        return RecurrentCache.of([self.config.hidden_size] * (self.own.taps - 1))

    @property
    def cost(self) -> PartCost:
        return PartCost(sum(matrix.elements for matrix in self.matrices))

    @property
    def split_dimensions(self) -> list[SplitDimension]:
        return [SplitDimension.width("convolution's width", self.config.hidden_size)]

    def load(self, loader: Loader, prefix: str) -> "ShortConv":
        projection, taps, out = self.matrices
        projection = projection._replace(share=Share.of_each(loader.ranks, [self.config.hidden_size] * 3))
        return ShortConv(
            self.layer,
            norm=load_optional_norm(self.config, loader, prefix, self.config.family.names.attention_norm),
            projection=loader.matrix(projection, prefix),
            convolution=load_convolution(loader, taps.shared_out(loader.ranks), prefix, is_gated=True),
            out=loader.projection(out, prefix),
        )


@dataclass(frozen=True, eq=False)
class ShortConv:
    layer: int
    norm: Norm | None
    projection: FusedMatrix
    convolution: Convolution
    out: FusedMatrix

    @property
    def matrices(self) -> tuple[FusedMatrix, FusedMatrix]:
        return self.projection, self.out

    def mix(self, fwd: ForwardPass) -> Tensor:
        states, offset = fwd.state(self.layer)
        projected = fwd.linear(fwd.normed(self.norm), self.projection, fwd.buffer("projected", self.projection.outputs))
        convolved = fwd.buffer("convolved", self.convolution.weights.shape[1])
        fwd.ops.short_conv(fwd.batch, projected, self.convolution, states, offset, convolved)
        return convolved

    def project(self, fwd: ForwardPass, mixed: Tensor) -> None:
        fwd.project_to_residual(mixed, self.out, None)


def load_convolution(loader: Loader, spec: MatrixSpec, prefix: str, is_gated: bool) -> Convolution:
    """`spec` has an output for each channel, and an input for each tap."""
    module, (channels,) = prefix + spec.modules[0], spec.outputs
    weights = spec.share.take_outputs(loader.unrounded(f"{module}.weight", channels, 1, spec.inputs))
    bias = spec.share.take_outputs(loader.unrounded(f"{module}.bias", channels)).clone() if spec.bias else None
    return Convolution(weights[:, 0].T.contiguous(), bias, is_gated)
