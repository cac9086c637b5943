"""Gemma 4's feed-forward part with experts. They run beside the MLP, and the two results are normed and added.

The MLP, the experts and the router each read the residual stream through a norm of their own.
"""

from dataclasses import dataclass, replace

from asyncllm.models.cost import PartCost
from asyncllm.models.layers.experts import Experts, ExpertsSpec
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.layers.mlp import Mlp, MlpSpec
from asyncllm.models.layers.norm import Norm, load_norm
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.models.shares import SplitDimension
from asyncllm.ops.operands import FusedMatrix


@dataclass(frozen=True)
class ExpertsBesideMlpSpec:
    mlp: MlpSpec
    experts: ExpertsSpec

    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        return *self.mlp.matrices, *self.experts.matrices

    @property
    def cost(self) -> PartCost:
        return self.experts.cost._replace(per_token=self.mlp.cost.per_token + self.experts.cost.per_token)

    @property
    def split_dimensions(self) -> list[SplitDimension]:
        return [*self.mlp.split_dimensions, *self.experts.split_dimensions]

    def load(self, loader: Loader, prefix: str) -> "ExpertsBesideMlp":
        config, mlp = self.mlp.config, self.mlp.load(loader, prefix)
        assert mlp.out_norm is not None
        router_scale = loader.unrounded(prefix + "router.scale", config.hidden_size) * config.hidden_size**-0.5
        return ExpertsBesideMlp(
            replace(mlp, out_norm=load_norm(config, loader, prefix + "post_feedforward_layernorm_1")),
            self.experts.load(loader, prefix),
            router_norm=Norm(router_scale, None, config.norm_eps),
            experts_out_norm=load_norm(config, loader, prefix + "post_feedforward_layernorm_2"),
            out_norm=mlp.out_norm,
        )


@dataclass(frozen=True, eq=False)
class ExpertsBesideMlp:
    mlp: Mlp
    experts: Experts
    router_norm: Norm
    experts_out_norm: Norm
    out_norm: Norm  # of the sum

    @property
    def matrices(self) -> tuple[FusedMatrix, ...]:
        return self.mlp.matrices

    def forward(self, fwd: ForwardPass) -> None:
        """The MLP comes last, since the next norm would add its result to the stream that the others must read."""
        routing = self.experts.router.route(fwd, fwd.normed(self.router_norm))
        routed = fwd.buffer("experts' sum", len(self.out_norm.weight))
        with fwd.joined(routed, self.experts.down.outputs) as own:
            self.experts.run_chosen(fwd, fwd.normed(self.experts.norm), routing, own, add=False)
        fwd.ops.add_norm(None, routed, self.experts_out_norm.weight, self.experts_out_norm.eps, routed)
        self.mlp.forward(fwd)
        update = fwd.update()  # it holds the MLP's result
        fwd.ops.add_norm(routed, update, self.out_norm.weight, self.out_norm.eps, update)
