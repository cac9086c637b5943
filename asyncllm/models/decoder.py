"""The one decoder that every family but the encoders runs on: an embedding, a loop over the layers, and a head."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor

from asyncllm.kvcache.paged import LayerKV, LayerState
from asyncllm.models.config import ModelConfig
from asyncllm.models.layers.forward_pass import Adapters, ForwardPass
from asyncllm.models.layers.norm import load_norm
from asyncllm.models.layers.parts import FeedForward, Mixer
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.models.spec import ModelSpec
from asyncllm.ops.batch import Batch
from asyncllm.ops.kernels import Kernels
from asyncllm.ops.operands import FusedMatrix
from asyncllm.ops.program import Scratch

# Some versions of `transformers` saved fine-tunes of Qwen3.5 with this prefix, by mistake.
_REPEATED_PREFIX = "model.language_model.language_model.language_model."
# The prefixes that checkpoints give the decoder's tensors: in a language model, in a multimodal one, and in a bare one.
PREFIXES = ("model.", "transformer.", "language_model.model.", "model.language_model.", _REPEATED_PREFIX, "")
HEADS = ("lm_head", "language_model.lm_head")


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForward
    ending: FeedForward


class Decoder:
    def __init__(self, spec: ModelSpec, loader: Loader) -> None:
        self.config = config = spec.config
        self.ops, self.ranks = loader.ops, loader.ranks
        names = config.family.names
        prefix = next((one for one in PREFIXES if f"{one}{names.final_norm}.weight" in loader.source), PREFIXES[0])
        self.has_head = not (
            config.bidirectional or config.classifier or _is_saved_without_head(config, loader, prefix)
        )
        # The embedding stands in for a missing head. Only `prefetch` runs it, and those logits are never shown.
        tied = config.tied_embeddings or not self.has_head
        self.embedding, self.head = _load_embedding_and_head(config, loader, prefix + names.embedding, tied)
        self._positions = None
        if names.positions:
            self._positions = load_table(config, loader, prefix + names.positions, config.max_positions)
        self._layer_embeddings = spec.layer_embeddings.load(loader, prefix) if spec.layer_embeddings else None
        self.layers = []
        for index, (mixer, feed_forward, ending) in enumerate(spec.layers):
            layer = f"{prefix}{names.layers}.{index}."
            self.layers.append(
                Layer(mixer.load(loader, layer), feed_forward.load(loader, layer), ending.load(loader, layer))
            )
        self._final_norm = load_norm(config, loader, prefix + names.final_norm)

    @property
    def matrices(self) -> list[FusedMatrix]:
        """Those that an adapter may change, other than the embedding and the head."""
        parts = (part for layer in self.layers for part in (layer.mixer, layer.feed_forward, layer.ending))
        matrices = [matrix for part in parts for matrix in part.matrices]
        return [*matrices, self._layer_embeddings.projection] if self._layer_embeddings else matrices

    def forward(
        self,
        batch: Batch,
        scratch: Scratch,
        kv: Mapping[int, LayerKV | LayerState],
        states: Tensor,
        logits: Tensor | None,
        adapters: Adapters | None = None,
        embedded: Tensor | None = None,
    ) -> None:
        """For each logit row, leaves the final hidden state in `states`, and unless it is pooled, its `logits`.

        A caller that looks up the tokens itself gives their vectors as `embedded`, which the pass overwrites.
        """
        config, logit_rows = self.config, len(batch.logit_rows)
        fwd = ForwardPass(self.ops, batch, scratch, kv, config, adapters, self.ranks)
        fwd.embed(self.embedding, config.embedding_scale, self._positions, embedded)
        if self._layer_embeddings:
            self._layer_embeddings.forward(fwd)
        for layer in self.layers:
            mixed = layer.mixer.mix(fwd)
            if layer is self.layers[-1]:
                fwd.wait_for_ranks()
                # All KV and states are written by now, so only the rows that need logits go on.
                if not logit_rows:
                    return
                mixed = fwd.keep_logit_rows(mixed)
            layer.mixer.project(fwd, mixed)
            layer.feed_forward.forward(fwd)
            layer.ending.forward(fwd)
        fwd.normed(self._final_norm, states[:logit_rows])
        if logits is not None and (rows := fwd.keep_head_rows()):
            fwd.head(states[:rows], self.head, logits[:rows])
            self.finish_logits(fwd.ops, logits[:rows])

    def finish_logits(self, ops: Kernels, logits: Tensor) -> None:
        """What some families do to the head's output."""
        if self.config.logit_divisor:
            ops.add_scale(None, logits, 1 / self.config.logit_divisor)
        if self.config.logit_cap:
            ops.soft_cap(logits, self.config.logit_cap)


def load_table(config: ModelConfig, loader: Loader, module: str, rows: int) -> FusedMatrix:
    return loader.matrix(MatrixSpec((module,), (rows,), config.hidden_size))


def load_token_table(config: ModelConfig, loader: Loader, module: str) -> FusedMatrix:
    """Each rank keeps its share of the vocabulary."""
    return loader.matrix(MatrixSpec((module,), (config.vocab_size,), config.hidden_size).shared_out(loader.ranks))


def _is_saved_without_head(config: ModelConfig, loader: Loader, prefix: str) -> bool:
    """Embedding models are saved as bare decoders, or with their pooling. Any other that lacks its head is damaged."""
    for_embeddings = not prefix or config.pooling.type is not None
    has_embedding = f"{prefix}{config.family.names.embedding}.weight" in loader.source
    has_head = config.tied_embeddings or any(f"{head}.weight" in loader.source for head in HEADS)
    return for_embeddings and has_embedding and not has_head


def _load_embedding_and_head(
    config: ModelConfig, loader: Loader, embedding: str, tied: bool
) -> tuple[FusedMatrix, FusedMatrix]:
    """A tied checkpoint may hold either name, or both. If both are there and differ, `transformers` unties them."""
    load = partial(load_token_table, config, loader)
    head = next((one for one in HEADS if f"{one}.weight" in loader.source), HEADS[0])
    stored = [module for module in (embedding, head) if f"{module}.weight" in loader.source]
    if tied and (len(stored) < 2 or loader.equal(embedding, head, config.vocab_size, config.hidden_size)):
        shared = load(stored[0] if stored else embedding)
        return shared, shared
    return load(embedding), load(head)
