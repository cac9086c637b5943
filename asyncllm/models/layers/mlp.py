"""The dense feed-forward part, with or without a gate."""

from dataclasses import dataclass
from functools import cached_property

from asyncllm.models.config import ModelConfig
from asyncllm.models.cost import PartCost
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.layers.norm import Norm, load_optional_norm
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.models.shares import SplitDimension
from asyncllm.ops.kernels import ACTIVATIONS, Activation
from asyncllm.ops.operands import FusedMatrix


@dataclass(frozen=True)
class MlpSpec:
    config: ModelConfig
    layer: int

    @cached_property
    def matrices(self) -> tuple[MatrixSpec, MatrixSpec]:
        config, family = self.config, self.config.family
        is_doubled = config.doubles_mlp and config.attention[self.layer].kv_layer is not None
        hidden, inner = config.hidden_size, config.intermediate_size * (2 if is_doubled else 1)
        return (
            MatrixSpec(family.names.up, (inner,) * (1 + family.gated), hidden, config.mlp_bias, family.transposed),
            MatrixSpec((family.names.down,), (hidden,), inner, config.mlp_bias, family.transposed),
        )

    @property
    def cost(self) -> PartCost:
        return PartCost(sum(matrix.elements for matrix in self.matrices))

    @property
    def split_dimensions(self) -> list[SplitDimension]:
        return [SplitDimension.width("MLP width", self.matrices[1].inputs)]

    def load(self, loader: Loader, prefix: str) -> "Mlp":
        config, names, (up, down) = self.config, self.config.family.names, self.matrices
        return Mlp(
            ACTIVATIONS[config.activation],
            width=down.inputs // loader.ranks.size,
            norm=load_optional_norm(config, loader, prefix, names.mlp_norm),
            up=loader.matrix(up.shared_out(loader.ranks), prefix),
            down=loader.projection(down, prefix),
            out_norm=load_optional_norm(config, loader, prefix, names.mlp_out_norm),
        )


@dataclass(frozen=True, eq=False)
class Mlp:
    activation: Activation
    width: int  # of this rank's activations
    norm: Norm | None
    up: FusedMatrix  # with a gate: the gate's rows, then the up projection's
    down: FusedMatrix
    out_norm: Norm | None

    @property
    def matrices(self) -> tuple[FusedMatrix, FusedMatrix]:
        return self.up, self.down

    def forward(self, fwd: ForwardPass) -> None:
        up = fwd.linear(fwd.normed(self.norm), self.up, fwd.buffer("up", self.up.outputs))
        activated = fwd.buffer("activated", self.width)
        fwd.ops.activate(up, activated, self.activation)
        fwd.project_to_residual(activated, self.down, self.out_norm)
