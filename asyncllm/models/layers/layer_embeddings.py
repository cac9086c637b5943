"""Per-layer embeddings: the small Gemma 4 models look up a short vector for each token and layer.

`LayerEmbeddings` makes all layers' vectors at the start of a pass, and each layer's `EmbeddingGate` adds its own.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from asyncllm.models.config import ModelConfig
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.layers.norm import Norm, load_norm
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.ops.kernels import ACTIVATIONS, Activation
from asyncllm.ops.operands import FusedMatrix


@dataclass(frozen=True)
class LayerEmbeddingsSpec:
    config: ModelConfig

    @property
    def matrices(self) -> tuple[MatrixSpec, MatrixSpec]:
        """The table, and a projection of the token's ordinary embedding, which is added to its row."""
        config, width = self.config, self.config.layers * self.config.layer_embedding_size
        return (
            MatrixSpec(("embed_tokens_per_layer",), (config.vocab_size,), width),
            MatrixSpec(("per_layer_model_projection",), (width,), config.hidden_size),
        )

    def load(self, loader: Loader, prefix: str) -> "LayerEmbeddings":
        config, (table, projection) = self.config, self.matrices
        norm = load_norm(config, loader, prefix + "per_layer_projection_norm", config.layer_embedding_size)
        norm = norm._replace(weight=norm.weight.repeat(config.layers, 1))
        own_table = loader.matrix(table.shared_out(loader.ranks), prefix)
        return LayerEmbeddings(own_table, loader.matrix(projection, prefix), norm)


@dataclass(frozen=True, eq=False)
class LayerEmbeddings:
    table: FusedMatrix
    projection: FusedMatrix
    norm: Norm  # its weight has a row for each layer

    def forward(self, fwd: ForwardPass) -> None:
        ops, width, size = fwd.ops, self.projection.outputs, self.norm.weight.shape[1]
        vectors = fwd.linear(fwd.normed(None), self.projection, fwd.buffer("layer embeddings", width))
        ops.add_scale(None, vectors, self.projection.inputs**-0.5)
        ops.head_norm(vectors, self.norm.weight, self.norm.eps)
        looked_up = fwd.buffer("looked up", width)
        fwd.look_up(self.table, looked_up, size**0.5)
        ops.add_scale(looked_up, vectors, 0.5**0.5)
        fwd.layer_embeddings = vectors


@dataclass(frozen=True)
class EmbeddingGateSpec:
    config: ModelConfig
    layer: int

    @property
    def matrices(self) -> tuple[MatrixSpec, MatrixSpec]:
        hidden, size = self.config.hidden_size, self.config.layer_embedding_size
        gate = MatrixSpec(("per_layer_input_gate",), (size,), hidden)
        return gate, MatrixSpec(("per_layer_projection",), (hidden,), size)

    def load(self, loader: Loader, prefix: str) -> "EmbeddingGate":
        config, (gate, out), size = self.config, self.matrices, self.config.layer_embedding_size
        own = torch.tensor(loader.ranks.share(size), dtype=torch.int32, device=loader.ops.device)
        return EmbeddingGate(
            ACTIVATIONS[config.activation],
            columns=self.layer * size + own,
            gate=loader.matrix(gate.shared_out(loader.ranks), prefix),
            out=loader.projection(out, prefix),
            out_norm=load_norm(config, loader, prefix + "post_per_layer_input_norm"),
        )


@dataclass(frozen=True, eq=False)
class EmbeddingGate:
    """A gated MLP, in which the layer's embedding takes the place of the up projection."""

    activation: Activation
    columns: Tensor  # this layer's, among all layers' embeddings
    gate: FusedMatrix
    out: FusedMatrix
    out_norm: Norm

    def forward(self, fwd: ForwardPass) -> None:
        assert fwd.layer_embeddings is not None
        size = self.gate.outputs
        both = fwd.linear(fwd.normed(None), self.gate, fwd.buffer("gate and embedding", 2 * size))
        fwd.ops.gather_columns(fwd.layer_embeddings, self.columns, both, first_column=size)
        gated = fwd.buffer("gated embedding", size)
        fwd.ops.activate(both, gated, self.activation)
        fwd.project_to_residual(gated, self.out, self.out_norm)
