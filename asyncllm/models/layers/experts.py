"""The feed-forward part that is a mixture of experts. Each token runs a few of them, and maybe a shared one too.

Every rank holds a share of every expert, so that all have the same work whichever experts are chosen.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from asyncllm.checkpoints.source import WeightSource
from asyncllm.models.config import ModelConfig
from asyncllm.models.cost import PartCost
from asyncllm.models.experts_config import ExpertsConfig
from asyncllm.models.families.mixture import ExpertNames, Mixture
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.layers.norm import Norm, load_optional_norm
from asyncllm.models.layers.router import ExpertRouter, Routing, load_router
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.models.shares import SplitDimension
from asyncllm.ops.kernels import ACTIVATIONS, Activation
from asyncllm.ops.operands import FusedMatrix, FusedStack
from asyncllm.types.errors import StartupError


class ExpertMatrices(NamedTuple):
    router: MatrixSpec
    up: MatrixSpec
    down: MatrixSpec
    shared: tuple[MatrixSpec, ...]  # up, down and maybe a gate, or nothing


@dataclass(frozen=True)
class ExpertsSpec:
    config: ModelConfig
    experts: ExpertsConfig
    mixture: Mixture

    @cached_property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        router, up, down, shared = self._matrices(self.mixture.spellings[0])
        return router, up, down, *shared

    @property
    def cost(self) -> PartCost:
        routed = sum(matrix.elements for matrix in self.matrices if matrix.stacked)
        others = sum(matrix.elements for matrix in self.matrices) - routed
        return PartCost(others + routed // self.experts.count * self.experts.top_k, expert_weights=routed)

    @property
    def split_dimensions(self) -> list[SplitDimension]:
        widths = {"experts' width": self.experts.width, "shared expert's width": self.experts.shared_width}
        return [SplitDimension.width(name, width) for name, width in widths.items()]

    def load(self, loader: Loader, prefix: str) -> "Experts":
        config, experts, source = self.config, self.experts, loader.source
        # Of the family's ways to name these tensors, the checkpoint uses the one that finds the most of them.
        names = max(self.mixture.spellings, key=lambda names: _tensors_found(source, prefix, names))
        _check_count(source, prefix, names, experts.count)
        router, up, down, shared = self._matrices(names)
        if not shared and f"{prefix}{names.shared}.{names.down}.weight" in source:
            raise StartupError(f"{prefix}{names.shared} is in the checkpoint, but config.json gives no shared expert")
        down, *shared_down = loader.split_projections(prefix, down, *shared[1:2])
        shared = (shared[0].shared_out(loader.ranks), *shared_down, *shared[2:]) if shared else ()
        activation = ACTIVATIONS[config.activation]
        if experts.swiglu_alpha:
            activation = Activation(experts.swiglu_alpha, 0, experts.swiglu_limit, up_offset=1)
        return Experts(
            activation,
            norm=load_optional_norm(config, loader, prefix, names.norm or config.family.names.mlp_norm),
            router=load_router(experts, loader, router, prefix, names, self.mixture.epsilon),
            up=loader.stack(up.shared_out(loader.ranks), prefix),
            down=loader.stack(down, prefix),
            shared=tuple(loader.matrix(matrix, prefix) for matrix in shared),
        )

    def _matrices(self, names: ExpertNames) -> ExpertMatrices:
        hidden, count, bias = self.config.hidden_size, self.experts.count, self.mixture.biases

        def mlp(prefix: str, width: int, count: int) -> tuple[MatrixSpec, MatrixSpec]:
            return (
                MatrixSpec(tuple(f"{prefix}.{name}" for name in names.up), (width, width), hidden, bias, stacked=count),
                MatrixSpec((f"{prefix}.{names.down}",), (hidden,), width, bias, stacked=count),
            )

        gate = (MatrixSpec((names.shared_gate,), (1,), hidden),) if names.shared_gate else ()
        return ExpertMatrices(
            MatrixSpec((names.router,), (count,), hidden, bias),
            *mlp(names.experts + ".{}", self.experts.width, count),
            mlp(names.shared, self.experts.shared_width, 0) + gate if self.experts.shared_width else (),
        )


@dataclass(frozen=True, eq=False)
class Experts:
    activation: Activation
    norm: Norm | None
    router: ExpertRouter
    up: FusedStack  # the gate's rows, then the up projection's
    down: FusedStack
    shared: tuple[FusedMatrix, ...]  # the shared expert's up, down and maybe its gate, or nothing

    @property
    def matrices(self) -> tuple[FusedMatrix, ...]:
        return self.shared

    def forward(self, fwd: ForwardPass) -> None:
        x = fwd.normed(self.norm)
        with fwd.joined(fwd.update(), self.down.outputs) as update:
            if self.shared:
                up, down, *gates = self.shared
                activated = fwd.buffer("activated", up.outputs // 2)
                fwd.ops.activate(fwd.linear(x, up, fwd.buffer("up", up.outputs)), activated, self.activation)
                fwd.linear(fwd.all_columns(activated, down.inputs), down, update)
                for gate in gates:
                    fwd.ops.gate(update, fwd.linear(x, gate, fwd.buffer("gates", gate.outputs)), "sigmoid")
            self.run_chosen(fwd, x, self.router.route(fwd, x), update, add=bool(self.shared))

    def run_chosen(self, fwd: ForwardPass, x: Tensor, routing: Routing, out: Tensor, add: bool) -> None:
        """Add or write to `out` the weighted sum of the chosen experts' results."""
        choices, weights = routing
        top_k = choices.shape[1]

        def by_choice(name: str, width: int) -> Tensor:
            return fwd.buffer(name, top_k * width).view(-1, width)

        up = fwd.grouped_linear(x, self.up, choices, by_choice("experts' up", self.up.outputs))
        activated = by_choice("experts' activated", self.up.outputs // 2)
        fwd.ops.over_choices(top_k).activate(up, activated, self.activation)
        activated = fwd.all_columns(activated, self.down.inputs)
        down = fwd.grouped_linear(activated, self.down, choices, by_choice("experts' down", self.down.outputs))
        fwd.ops.add_choices(down, weights, add, out)


def _tensors_found(source: WeightSource, prefix: str, names: ExpertNames) -> int:
    modules = names.router, f"{names.experts}.0.{names.down}", f"{names.shared}.{names.down}"
    return sum(prefix + name in source for name in (names.choice_bias, *(f"{module}.weight" for module in modules)))


def _check_count(source: WeightSource, prefix: str, names: ExpertNames, count: int) -> None:
    """An expert that is missing from among others is named when its turn comes to be read."""
    experts, modules = prefix + names.experts, (*names.up, names.down)
    stored = [at for at in range(count + 1) if any(f"{experts}.{at}.{one}.weight" in source for one in modules)]
    if stored and stored[-1] == count:
        raise StartupError(f"{experts} has more than the {count} experts that config.json gives a layer")
    if stored and len(stored) < count:
        missing = min(set(range(count)) - set(stored))
        raise StartupError(
            f"{experts}.{missing} is missing: config.json gives a layer {count} experts, not {len(stored)}"
        )
