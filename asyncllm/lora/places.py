"""Where in a loaded model each of an adapter's pairs is applied."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from asyncllm.lora.targets import HEAD, ExpertsTarget, LoraPair, Target, short_name
from asyncllm.models.decoder import Decoder
from asyncllm.models.layers.delta_net import DeltaNet, usual_order
from asyncllm.models.layers.forward_pass import Product
from asyncllm.models.layers.latent_attention import LatentAttention
from asyncllm.models.loader import Loader
from asyncllm.models.recurrent_config import SORTED_QKVZ
from asyncllm.ops.operands import FusedMatrix, FusedStack


def _alone(pair: LoraPair) -> LoraPair:
    return pair[0][None], pair[1][None]


class Place(NamedTuple):
    """A run of one product's outputs. Each slot has a pair for it, or one for each matrix if it is a stack's."""

    product: Product | None  # None for the embedding
    first_column: int
    inputs: int
    outputs: int
    module: str  # the short name of what an adapter targets
    key: str  # of its pair in `AdapterWeights.pairs`
    matrices: int = 1
    split: Callable[[LoraPair], LoraPair] = _alone  # gives that pair a first dimension, with an entry for each matrix


class Places:
    def __init__(self, model: Decoder, loader: Loader) -> None:
        """`loader` is the one that has loaded `model`, and so knows the checkpoint's names for its matrices."""
        self.all: list[Place] = []
        self.modules: dict[str, Target] = {}
        self.experts: dict[str, ExpertsTarget] = {}
        config, self._loader = model.config, loader
        for matrix in model.matrices:
            self._add_matrix(matrix)
        for layer in model.layers:
            if isinstance(layer.mixer, LatentAttention):
                self._add_heads(layer.mixer)
            elif isinstance(layer.mixer, DeltaNet) and layer.mixer.spec.own.projections == SORTED_QKVZ:
                self._join_qkvz(layer.mixer)
        for router, module in loader.routers.items():
            self._add(router, 0, short_name(module), Target(config.hidden_size, router.outputs, module))
        placed = {place.product for place in self.all}
        for stack in loader.stacked_modules:
            if stack not in placed:
                self._add_experts(stack, bool(config.family.mixture and config.family.mixture.gpt_oss_layout))
        (stored_as,) = loader.modules[model.head]
        self._add(model.head, 0, HEAD, Target(config.hidden_size, config.vocab_size, stored_as))
        (stored_as,) = loader.modules[model.embedding]
        table = Target(
            config.vocab_size, config.hidden_size, stored_as, is_embedding=True, scale=config.embedding_scale
        )
        self._add(None, 0, config.family.names.embedding, table)

    def _add(self, product: Product | None, first_column: int, name: str, target: Target) -> None:
        self.modules[name] = target
        self.all.append(Place(product, first_column, target.inputs, target.outputs, name, name))

    def _add_matrix(self, matrix: FusedMatrix) -> None:
        for module, first_column, outputs in _columns(self._loader.modules[matrix]):
            self._add(matrix, first_column, short_name(module), Target(matrix.inputs, outputs, module))

    def _add_experts(self, stack: FusedStack, gpt_oss_layout: bool) -> None:
        count = len(stack.segments[0])
        for module, first_column, outputs in _columns(self._loader.stacked_modules[stack]):
            name, _, projection = short_name(module).partition(".{}.")
            target = self.experts.setdefault(name, ExpertsTarget(count, {}, gpt_oss_layout))
            target.projections[projection] = Target(stack.inputs, outputs, module)
            key = f"{name}.{projection}"
            self.all.append(Place(stack, first_column, stack.inputs, outputs, name, key, count, lambda pair: pair))

    def _add_heads(self, mixer: LatentAttention) -> None:
        """The pair of `kv_b_proj` is cut up as that matrix itself is."""
        keys, values, name = mixer.keys, mixer.values, short_name(mixer.expansion)
        heads, plain = len(keys.segments[0]), keys.inputs
        self.modules[name] = Target(values.inputs, heads * (plain + values.outputs), mixer.expansion)
        for stack, split in ((keys, _key_pairs), (values, _value_pairs)):
            own = partial(split, heads=heads, plain=plain)
            self.all.append(Place(stack, 0, stack.inputs, stack.outputs, name, name, heads, own))

    def _join_qkvz(self, mixer: DeltaNet) -> None:
        """An adapter is made for the original `in_proj_qkvz`, so the rows of its B are sorted as the weights were."""
        qkv, z, _ = (place for place in self.all if place.product is mixer.projection)
        name, outputs = f"{qkv.module}z", qkv.outputs + z.outputs
        rows = usual_order(mixer.spec.own._replace(projections=("qkvz", "ba")))[:outputs]
        self.modules[name] = self.modules.pop(qkv.module)._replace(outputs=outputs)
        del self.modules[z.module]
        self.all.remove(z)
        self.all[self.all.index(qkv)] = qkv._replace(
            outputs=outputs, module=name, key=name, split=lambda pair: _alone((pair[0], pair[1][rows]))
        )


def _columns(modules: dict[str, int]) -> Iterator[tuple[str, int, int]]:
    """Each module of a fused matrix, with its first column and its outputs."""
    return zip(modules, accumulate(modules.values(), initial=0), modules.values(), strict=False)


def _key_pairs(pair: LoraPair, heads: int, plain: int) -> LoraPair:
    """A head's key matrix is transposed, and so A and B trade places."""
    a, b = pair
    return b.unflatten(0, (heads, -1))[:, :plain].mT, a.T.expand(heads, -1, -1)


def _value_pairs(pair: LoraPair, heads: int, plain: int) -> LoraPair:
    a, b = pair
    return a.expand(heads, -1, -1), b.unflatten(0, (heads, -1))[:, plain:]
