"""What may follow a layer's feed-forward part: its per-layer embedding, and a scale on the whole residual stream.

Only Gemma 4 has either. For the other families, this part does nothing.
"""

from dataclasses import dataclass

from asyncllm.models.config import ModelConfig
from asyncllm.models.cost import PartCost
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.layers.layer_embeddings import EmbeddingGate, EmbeddingGateSpec
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.models.shares import SplitDimension
from asyncllm.ops.operands import FusedMatrix


@dataclass(frozen=True)
class EndingSpec:
    config: ModelConfig
    layer: int

    @property
    def embedding(self) -> EmbeddingGateSpec | None:
        return EmbeddingGateSpec(self.config, self.layer) if self.config.layer_embedding_size else None

    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        return self.embedding.matrices if self.embedding else ()

    @property
    def cost(self) -> PartCost:
        return PartCost(sum(matrix.elements for matrix in self.matrices))

    @property
    def split_dimensions(self) -> list[SplitDimension]:
        return (
            [SplitDimension.width("per-layer embeddings", self.config.layer_embedding_size)] if self.embedding else []
        )

    def load(self, loader: Loader, prefix: str) -> "Ending":
        embedding, scale = self.embedding, self.config.family.names.layer_scale
        return Ending(
            embedding.load(loader, prefix) if embedding else None,
            loader.vector(prefix + scale, 1).item() if scale else None,
        )


@dataclass(frozen=True, eq=False)
class Ending:
    embedding: EmbeddingGate | None
    scale: float | None

    @property
    def matrices(self) -> tuple[FusedMatrix, ...]:
        return (self.embedding.gate, self.embedding.out) if self.embedding else ()

    def forward(self, fwd: ForwardPass) -> None:
        if self.embedding:
            self.embedding.forward(fwd)
        if self.scale is not None:
            fwd.scale_residual(self.scale)
