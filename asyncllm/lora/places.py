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
from asyncllm.models.recurrent_config import SORTED_QKVZ, DeltaNetConfig
from asyncllm.models.shares import WHOLE, Share
from asyncllm.ops.operands import FusedMatrix, FusedStack


def _alone(pair: LoraPair) -> LoraPair:
    return pair[0][None], pair[1][None]


class Place(NamedTuple):
    """A run of one product's outputs. Each slot has a pair for it, or one for each matrix if it is a stack's."""

    product: Product | None  # None for the embedding
    first_column: int  # these three count only what this rank holds of the product
    inputs: int
    outputs: int
    module: str  # the short name of what an adapter targets
    key: str  # of its pair in `AdapterWeights.pairs`
    matrices: int = 1
    split: Callable[[LoraPair], LoraPair] = _alone  # gives that pair a first dimension, with an entry for each matrix
    share: Share = WHOLE

    def own_pairs(self, pair: LoraPair) -> LoraPair:
        """This rank's share of the pair, for each matrix."""
        a, b = self.split(pair)
        members = self.share.own_members(len(a))
        own = slice(members.start, members.stop)
        return self.share.take_inputs(a[own]), self.share.take_outputs(b[own], 1)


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
            self._add(router, 0, WHOLE, short_name(module), Target(config.hidden_size, router.outputs, module))
        placed = {place.product for place in self.all}
        for stack in loader.stacked_modules:
            if stack not in placed:
                self._add_experts(stack, bool(config.family.mixture and config.family.mixture.gpt_oss_layout))
        (stored_as,) = loader.modules[model.head]
        self._add(
            model.head, 0, loader.shares[model.head], HEAD, Target(config.hidden_size, config.vocab_size, stored_as)
        )
        (stored_as,) = loader.modules[model.embedding]
        table = Target(
            config.vocab_size, config.hidden_size, stored_as, is_embedding=True, scale=config.embedding_scale
        )
        self._add(None, 0, WHOLE, config.family.names.embedding, table)

    def _add(self, product: Product | None, first_column: int, share: Share, name: str, target: Target) -> None:
        self.modules[name] = target
        shape = share.count_inputs(target.inputs), share.count_outputs(target.outputs)
        self.all.append(Place(product, first_column, *shape, name, name, share=share))

    def _add_matrix(self, matrix: FusedMatrix) -> None:
        for first_column, share, target in self._columns(matrix, self._loader.modules[matrix]):
            self._add(matrix, first_column, share, short_name(target.stored_as), target)

    def _add_experts(self, stack: FusedStack, gpt_oss_layout: bool) -> None:
        count = len(stack.segments[0])
        for first_column, share, target in self._columns(stack, self._loader.stacked_modules[stack]):
            name, _, projection = short_name(target.stored_as).partition(".{}.")
            self.experts.setdefault(name, ExpertsTarget(count, {}, gpt_oss_layout)).projections[projection] = target
            shape, key = (stack.inputs, share.count_outputs(target.outputs)), f"{name}.{projection}"
            self.all.append(Place(stack, first_column, *shape, name, key, count, lambda pair: pair, share))

    def _add_heads(self, mixer: LatentAttention) -> None:
        """The pair of `kv_b_proj` is cut up as that matrix itself is."""
        keys, values, name = mixer.keys, mixer.values, short_name(mixer.expansion)
        heads, plain = mixer.spec.config.heads, keys.inputs
        self.modules[name] = Target(values.inputs, heads * (plain + values.outputs), mixer.expansion)
        for stack, split in ((keys, _key_pairs), (values, _value_pairs)):
            own = partial(split, heads=heads, plain=plain)
            shape = stack.inputs, stack.outputs
            self.all.append(Place(stack, 0, *shape, name, name, mixer.heads, own, self._loader.shares[stack]))

    def _join_qkvz(self, mixer: DeltaNet) -> None:
        """An adapter is made for the original `in_proj_qkvz`, so the rows of its B are sorted as the weights were."""
        qkv, z, _ = (place for place in self.all if place.product is mixer.projection)
        name, whole = f"{qkv.module}z", mixer.spec.config.recurrent
        assert isinstance(whole, DeltaNetConfig)
        outputs = whole.width("qkvz")
        rows = usual_order(whole._replace(projections=("qkvz", "ba")))[:outputs]
        self.modules[name] = self.modules.pop(qkv.module)._replace(outputs=outputs)
        del self.modules[z.module]
        self.all.remove(z)
        self.all[self.all.index(qkv)] = qkv._replace(
            outputs=qkv.outputs + z.outputs,
            module=name,
            key=name,
            split=lambda pair: _alone((pair[0], pair[1][rows])),
            share=self._loader.shares[mixer.projection].section(0, outputs),
        )

    def _columns(self, fused: FusedMatrix | FusedStack, modules: dict[str, int]) -> Iterator[tuple[int, Share, Target]]:
        """For each of its modules: the first column here, the share that this rank holds, and the whole."""
        share = self._loader.shares[fused]
        inputs = fused.inputs * (1 if share.inputs is None else self._loader.ranks.size)
        for (module, outputs), start in zip(modules.items(), accumulate(modules.values(), initial=0), strict=False):
            first_column = share.section(0, start).count_outputs(start)
            yield first_column, share.section(start, outputs), Target(inputs, outputs, module)


def _key_pairs(pair: LoraPair, heads: int, plain: int) -> LoraPair:
    """A head's key matrix is transposed, and so A and B trade places."""
    a, b = pair
    return b.unflatten(0, (heads, -1))[:, :plain].mT, a.T.expand(heads, -1, -1)


def _value_pairs(pair: LoraPair, heads: int, plain: int) -> LoraPair:
    a, b = pair
    return a.expand(heads, -1, -1), b.unflatten(0, (heads, -1))[:, plain:]
