"""BERT and its kin, made of the decoder's layers. They have no head, and a norm after each part instead of before."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from asyncllm.kvcache.paged import LayerKV
from asyncllm.models.decoder import load_table, load_token_table
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.layers.norm import Norm
from asyncllm.models.layers.parts import FeedForward, Mixer
from asyncllm.models.loader import Loader
from asyncllm.models.spec import ModelSpec
from asyncllm.ops.batch import Batch
from asyncllm.ops.program import Scratch


class Layer(NamedTuple):
    mixer: Mixer
    mixer_norm: Norm
    feed_forward: FeedForward
    feed_forward_norm: Norm


class Encoder:
    def __init__(self, spec: ModelSpec, loader: Loader) -> None:
        self.config = config = spec.config
        self.ops, self.ranks = loader.ops, loader.ranks
        names, own = config.family.names, config.family.encoder
        assert own
        assert config.encoder
        prefix = own.prefix if f"{own.prefix}{names.embedding}.weight" in loader.source else ""

        def norm(module: str) -> Norm:
            """The first checkpoints of BERT kept TensorFlow's names."""
            parts = ("gamma", "beta") if f"{module}.gamma" in loader.source else ("weight", "bias")
            weight, bias = (loader.vector(f"{module}.{part}", config.hidden_size) for part in parts)
            return Norm(weight, bias, config.norm_eps)

        self._tokens = load_token_table(config, loader, prefix + names.embedding)
        self._positions = load_table(config, loader, f"{prefix}{names.positions}", config.encoder.position_rows)
        self._token_types = load_table(config, loader, prefix + own.token_types, config.encoder.token_types)
        self._embedding_norm = norm(prefix + own.embedding_norm)
        self.layers = []
        for index, (mixer, feed_forward, _) in enumerate(spec.layers):
            layer = f"{prefix}{names.layers}.{index}."
            mixing = mixer.load(loader, layer), norm(layer + own.attention_norm)
            self.layers.append(Layer(*mixing, feed_forward.load(loader, layer), norm(layer + own.mlp_norm)))

    def forward(
        self,
        batch: Batch,
        scratch: Scratch,
        kv: Mapping[int, LayerKV],
        states: Tensor,
        position_ids: Tensor,
        token_types: Tensor,
    ) -> None:
        """For each logit row, leaves the final hidden state in `states`."""
        fwd = ForwardPass(self.ops, batch, scratch, kv, self.config, None, self.ranks)
        fwd.embed(self._tokens, 1, None, None)
        fwd.add_embedding(self._token_types, token_types)
        fwd.add_embedding(self._positions, position_ids)
        norm = self._embedding_norm
        for layer in self.layers:
            fwd.norm_residual(norm)
            mixed = layer.mixer.mix(fwd)
            layer.mixer.project(fwd, fwd.keep_logit_rows(mixed) if layer is self.layers[-1] else mixed)
            fwd.norm_residual(layer.mixer_norm)
            layer.feed_forward.forward(fwd)
            norm = layer.feed_forward_norm
        fwd.normed(norm, states[: len(batch.logit_rows)])
