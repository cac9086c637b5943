"""The one decoder that every family runs on."""

from torch import Tensor

from asyncllm.lora.stacks import AdapterStacks
from asyncllm.models.config import ModelConfig
from asyncllm.models.loader import Loader
from asyncllm.models.weights import Norm, load_weights
from asyncllm.ops.batch import Batch
from asyncllm.ops.kernels import ACTIVATIONS
from asyncllm.ops.operands import KVCache, Matrix
from asyncllm.ops.program import Scratch


class Decoder:
    def __init__(self, config: ModelConfig, loader: Loader, context: int) -> None:
        self.config = config
        self.ops = loader.ops
        self.weights = load_weights(config, loader, context)
        self.adapters: AdapterStacks | None = None

    def forward(
        self, batch: Batch, scratch: Scratch, kv: KVCache, states: Tensor, logits: Tensor, adapted: bool = False
    ) -> None:
        """For each logit row, leaves the final hidden state in `states` and the logits in `logits`."""
        ops, config, weights = self.ops, self.config, self.weights
        rows, logit_rows = len(batch.tokens), len(batch.logit_rows)
        residual, normed, update = (scratch.take(rows, config.hidden_size) for _ in range(3))
        first = weights.layers[0]
        qkv, attended = scratch.take(rows, first.qkv.outputs), scratch.take(rows, first.attention_out.inputs)
        up, activated = scratch.take(rows, first.up.outputs), scratch.take(rows, first.down.inputs)

        adapters, slots = self.adapters if adapted else None, batch.adapter_slots

        def linear(x: Tensor, matrix: Matrix, out: Tensor) -> None:
            ops.linear(x, matrix, out)
            if adapters:
                adapters.add_to_linear(x, matrix, slots, out)

        ops.embed(batch, weights.embedding, residual, config.embedding_scale)
        if adapters:
            adapters.add_to_embedding(batch, residual)
        if weights.positions:
            ops.embed(batch._replace(tokens=batch.positions), weights.positions, update)
        for index, layer in enumerate(weights.layers):
            self._norm(layer.attention_norm, update if index or weights.positions else None, residual, normed)
            linear(normed, layer.qkv, qkv)
            if layer.query_key_norm is not None:
                ops.head_norm(qkv, layer.query_key_norm, config.norm_eps)
            ops.rope_write_kv(batch, qkv, layer.rope, kv, index)
            ops.attention(batch, qkv, kv, index, config.attention_scale, layer.window, attended, config.attention_cap)
            if layer is weights.layers[-1]:  # all KV is written, so only the rows that need logits go on
                if not logit_rows:
                    return
                kept = scratch.take(logit_rows, attended.shape[1]), scratch.take(logit_rows, config.hidden_size)
                ops.keep_logit_rows(batch, attended, kept[0])
                ops.keep_logit_rows(batch, residual, kept[1])
                attended, residual, slots = *kept, batch.logit_adapter_slots
                normed, update, up, activated = (one[:logit_rows] for one in (normed, update, up, activated))
            linear(attended, layer.attention_out, update)
            self._norm(layer.attention_out_norm, None, update, update)

            self._norm(layer.mlp_norm, update, residual, normed)
            linear(normed, layer.up, up)
            ops.activate(up, activated, ACTIVATIONS[config.activation])
            linear(activated, layer.down, update)
            self._norm(layer.mlp_out_norm, None, update, update)
        self._norm(weights.final_norm, update, residual, states[:logit_rows])
        linear(states[:logit_rows], weights.head, logits[:logit_rows])
        if config.logit_cap:
            ops.soft_cap(logits[:logit_rows], config.logit_cap)

    def _norm(self, norm: Norm | None, x: Tensor | None, residual: Tensor, out: Tensor) -> None:
        if norm is not None:
            self.ops.add_norm(x, residual, norm.weight, self.config.norm_eps, out, norm.bias)
