"""Lists every tensor that the decoder will read, and where a GGUF file has it.

The names are those of `transformers`' bare decoder. The list is made lazily, so that a false claim in the metadata is
refused at its first tensor, before anything is sized by it.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

from asyncllm.checkpoints.gguf.architectures.architecture import Architecture
from asyncllm.checkpoints.gguf.file import GgufFile
from asyncllm.checkpoints.gguf.settings import EMBEDDING, HEAD, ROUTER
from asyncllm.checkpoints.gguf.value_heads import TiledHeads
from asyncllm.checkpoints.gguf.weights import Wanted
from asyncllm.checkpoints.head_matrices import WHOLE
from asyncllm.models.config import ModelConfig
from asyncllm.models.decoder import HEADS
from asyncllm.models.layers.attention import AttentionSpec
from asyncllm.models.layers.delta_net import DeltaNetSpec
from asyncllm.models.layers.ending import EndingSpec
from asyncllm.models.layers.experts import ExpertsSpec
from asyncllm.models.layers.experts_beside_mlp import ExpertsBesideMlpSpec
from asyncllm.models.layers.latent_attention import LatentAttentionSpec
from asyncllm.models.layers.mlp import MlpSpec
from asyncllm.models.layers.short_conv import ShortConvSpec
from asyncllm.models.loader import MatrixSpec
from asyncllm.models.spec import ModelSpec
from asyncllm.types.errors import StartupError

Tensors = Iterator[tuple[str, Wanted]]

# The parts of Gated DeltaNet's input projection, by their letters in `DeltaNetConfig.projections`.
_PROJECTIONS = {
    "qkv": "attn_qkv",
    "z": "attn_gate",
    "b": "ssm_beta",
    "a": "ssm_alpha",
    "qkvz": "ssm_in",
    "ba": "ssm_ba",
}


class _Scope(NamedTuple):
    """The whole model, or one layer: how its tensors' names start for us, and in the file."""

    file: GgufFile
    architecture: Architecture
    config: ModelConfig
    ours: str = ""
    theirs: str = ""

    def has(self, stored_as: str) -> bool:
        return f"{self.theirs}{stored_as}.weight" in self.file.tensors

    def tensor(self, name: str, stored_as: str, *shape: int) -> Tensors:
        yield self.ours + name, Wanted(self.theirs + stored_as, shape)

    def module(self, module: str, weight: Wanted, bias: bool = False) -> Tensors:
        """`weight` names the stored module, without the `.weight`."""
        stored_as = self.theirs + weight.stored_as
        yield f"{self.ours}{module}.weight", weight._replace(stored_as=f"{stored_as}.weight")
        if bias:
            shape = weight.shape[:-1] or weight.shape
            yield f"{self.ours}{module}.bias", weight._replace(stored_as=f"{stored_as}.bias", shape=shape)

    def norm(self, module: str | None, stored_as: str, size: int = 0) -> Tensors:
        if module:
            weight = Wanted(stored_as, (size or self.config.hidden_size,))
            yield from self.module(module, weight, self.config.family.layer_norm)

    def matrix(self, matrix: MatrixSpec, *stored_as: str) -> Tensors:
        for (module, rows), name in zip(_rows_by_module(matrix), stored_as, strict=True):
            yield from self.module(module, Wanted(name, (len(rows), matrix.inputs)), matrix.bias)


def wanted_tensors(file: GgufFile, architecture: Architecture, config: ModelConfig) -> Tensors:
    model, names, hidden = _Scope(file, architecture, config), config.family.names, config.hidden_size
    yield from model.module(names.embedding, Wanted(EMBEDDING, (config.vocab_size, hidden)))
    # Ollama gives every final norm the usual name.
    yield from model.norm(names.final_norm, "output_norm" if model.has("output_norm") else architecture.final_norm)
    if model.has(HEAD):
        yield from model.module(HEADS[0], Wanted(HEAD, (config.vocab_size, hidden)))
    if names.positions:
        yield from model.module(names.positions, Wanted("position_embd", (config.max_positions, hidden)))
    spec = ModelSpec(config)
    if spec.layer_embeddings:
        table, projection = spec.layer_embeddings.matrices
        yield from model.matrix(table, "per_layer_token_embd")
        yield from model.matrix(projection, "per_layer_model_proj")
        yield from model.norm("per_layer_projection_norm", "per_layer_proj_norm", config.layer_embedding_size)
    for index, parts in enumerate(spec.layers):
        layer = model._replace(ours=f"{names.layers}.{index}.", theirs=f"blk.{index}.")
        yield from layer.norm(names.attention_norm, "attn_norm")
        yield from layer.norm(names.attention_out_norm, "post_attention_norm")
        yield from layer.norm(names.mlp_norm, architecture.mlp_norm)
        yield from layer.norm(names.mlp_out_norm, "post_ffw_norm")
        for part in parts:
            yield from _part(layer, part)


def _part(layer: _Scope, part: object) -> Tensors:
    match part:
        case AttentionSpec():
            return _attention(layer, part)
        case LatentAttentionSpec():
            return _latent_attention(layer, part)
        case ShortConvSpec():
            return _short_conv(layer, part)
        case DeltaNetSpec():
            return _delta_net(layer, part)
        case MlpSpec():
            return _mlp(layer, part.matrices)
        case ExpertsSpec():
            return _experts(layer, part)
        case ExpertsBesideMlpSpec():
            return _experts_beside_mlp(layer, part)
        case EndingSpec():
            return _ending(layer, part)
    raise TypeError(f"GGUF has no names for {type(part).__name__}")


def _attention(layer: _Scope, spec: AttentionSpec) -> Tensors:
    own, names, (qkv, out, *gate) = spec.own, layer.config.family.names, spec.matrices
    queries, keys = own.heads * own.head_size, own.kv_heads * own.head_size
    is_fused, fused_rows = layer.has("attn_qkv") or not names.qkv[1:], qkv.outputs[0] + 2 * keys
    for (module, rows), name in zip(_rows_by_module(qkv), ("attn_q", "attn_k", "attn_v"), strict=False):
        head = own.head_size if layer.architecture.interleaves_heads and name != "attn_v" else 0
        if is_fused:
            yield from layer.module(module, Wanted("attn_qkv", (fused_rows, qkv.inputs), head, rows), qkv.bias)
        else:
            yield from layer.module(module, Wanted(name, (len(rows), qkv.inputs), head), qkv.bias)
    yield from layer.matrix(out, "attn_output")
    if gate:
        yield from layer.matrix(gate[0], "attn_gate")
    if names.sinks:
        yield from layer.tensor(names.sinks, "attn_sinks.weight", own.heads)
    if names.query_key_norms and own.query_key_norm:
        sizes = (queries, keys) if own.query_key_norm == "all heads" else (own.head_size, own.head_size)
        yield from layer.norm(names.query_key_norms[0], "attn_q_norm", sizes[0])
        if own.kv_layer is None:
            yield from layer.norm(names.query_key_norms[1], "attn_k_norm", sizes[1])


def _latent_attention(layer: _Scope, spec: LatentAttentionSpec) -> Tensors:
    *queries, compress, keys, values, out = spec.matrices
    for matrix, stored_as in zip(queries, ("attn_q_a", "attn_q_b") if queries[1:] else ("attn_q",), strict=True):
        yield from layer.matrix(matrix, stored_as)
    if spec.latent.query_rank:
        yield from layer.norm("self_attn.q_a_layernorm", "attn_q_a_norm", spec.latent.query_rank)
    yield from layer.matrix(compress, "attn_kv_a_mqa")
    yield from layer.norm("self_attn.kv_a_layernorm", "attn_kv_a_norm", spec.latent.size)
    yield from layer.matrix(out, "attn_output")
    if layer.has("attn_kv_b"):  # older files have it whole, and newer ones in the two stacks that we load
        rows = keys.stacked * (spec.latent.plain_size + spec.latent.value_size)
        yield from layer.module(f"self_attn.{WHOLE}", Wanted("attn_kv_b", (rows, spec.latent.size)))
        return
    for matrix, stored_as in ((keys, "attn_k_b"), (values, "attn_v_b")):
        stack = Wanted(stored_as, (matrix.stacked, *matrix.outputs, matrix.inputs))
        for head in range(matrix.stacked):
            yield from layer.module(matrix.modules[0].format(head), stack._replace(entry=head))


def _short_conv(layer: _Scope, spec: ShortConvSpec) -> Tensors:
    for matrix, stored_as in zip(spec.matrices, ("in_proj", "conv", "out_proj"), strict=True):
        yield from layer.matrix(matrix, f"shortconv.{stored_as}")


def _delta_net(layer: _Scope, spec: DeltaNetSpec) -> Tensors:
    own, (projection, taps, out) = spec.own, spec.matrices

    def tiled(parts: str) -> TiledHeads | None:
        """For a dimension with these parts, the last of which goes by value head."""
        if not layer.architecture.tiles_value_heads or own.key_heads == own.value_heads:
            return None
        size = own.width(parts[-1]) // own.value_heads
        return TiledHeads(own.key_heads, own.value_heads, size, first=own.width(parts[:-1]))

    for module, parts in zip(projection.modules, own.projections, strict=True):
        shape = own.width(parts), projection.inputs
        yield from layer.module(module, Wanted(_PROJECTIONS[parts], shape, tiled_rows=tiled(parts)))
    yield from layer.module(
        taps.modules[0], Wanted("ssm_conv1d", (*taps.outputs, taps.inputs), tiled_rows=tiled("qkv"))
    )
    yield from layer.module(out.modules[0], Wanted("ssm_out", (*out.outputs, out.inputs), tiled_inputs=tiled("v")))
    yield from layer.norm("linear_attn.norm", "ssm_norm", own.value_size)
    rates = Wanted(f"{layer.theirs}ssm_a", (own.value_heads,), tiled_rows=tiled("a"))
    yield f"{layer.ours}linear_attn.A_log", rates._replace(is_rate=True)
    ollamas = f"{layer.theirs}ssm_dt"
    biases = rates._replace(stored_as=ollamas if ollamas in layer.file.tensors else f"{ollamas}.bias")
    yield f"{layer.ours}linear_attn.dt_bias", biases


def _mlp(layer: _Scope, matrices: Sequence[MatrixSpec], suffix: str = "") -> Tensors:
    up, down = matrices
    yield from layer.matrix(up, *(f"ffn_gate{suffix}", f"ffn_up{suffix}")[-len(up.modules) :])
    yield from layer.matrix(down, f"ffn_down{suffix}")


def _experts(layer: _Scope, spec: ExpertsSpec) -> Tensors:
    names, (router, up, down, *shared) = spec.mixture.spellings[0], spec.matrices
    _check_expert_count(layer, up.stacked)
    is_fused = layer.has("ffn_gate_up_exps")
    for matrix, roles in ((up, ("gate", "up")), (down, ("down",))):
        for (module, rows), role in zip(_rows_by_module(matrix), roles, strict=True):
            stack = Wanted(f"ffn_{role}_exps", (matrix.stacked, len(rows), matrix.inputs))
            if matrix is up and is_fused:
                stack = Wanted("ffn_gate_up_exps", (matrix.stacked, sum(up.outputs), up.inputs), rows=rows)
            stack = stack._replace(owns_scale=matrix is up or not names.expert_scales)
            is_stacked = not layer.has(f"ffn_{role}.0")  # the first files of Mixtral have a tensor for each expert
            for at in range(matrix.stacked):
                weight = stack._replace(entry=at) if is_stacked else Wanted(f"ffn_{role}.{at}", stack.shape[1:])
                yield from layer.module(module.format(at), weight, matrix.bias)
    yield from layer.matrix(router, ROUTER)
    if spec.experts.scoring == "sigmoid":
        yield from layer.tensor(names.choice_bias, "exp_probs_b.bias", up.stacked)
    if names.expert_scales:  # in NVFP4, the converter has multiplied them by the down projections' own scales
        yield from layer.tensor(names.expert_scales, "ffn_down_exps.scale", up.stacked)
    yield from layer.norm(names.norm, "pre_ffw_norm_2")
    if shared:
        yield from _mlp(layer, shared[:2], "_shexp")
    if names.shared_gate:
        yield from layer.matrix(shared[2], f"{ROUTER}_shexp")


def _experts_beside_mlp(layer: _Scope, spec: ExpertsBesideMlpSpec) -> Tensors:
    yield from _mlp(layer, spec.mlp.matrices)
    yield from _experts(layer, spec.experts)
    yield from layer.tensor("router.scale", f"{ROUTER}.scale", layer.config.hidden_size)
    yield from layer.norm("post_feedforward_layernorm_1", "post_ffw_norm_1")
    yield from layer.norm("post_feedforward_layernorm_2", "post_ffw_norm_2")


def _ending(layer: _Scope, spec: EndingSpec) -> Tensors:
    if spec.embedding:
        gate, out = spec.embedding.matrices
        yield from layer.matrix(gate, "inp_gate")
        yield from layer.matrix(out, "proj")
        yield from layer.norm("post_per_layer_input_norm", "post_norm")
    if scale := layer.config.family.names.layer_scale:
        yield from layer.tensor(scale, "layer_output_scale.weight", 1)


def _check_expert_count(layer: _Scope, count: int) -> None:
    for stored_as in (ROUTER, *(f"ffn_{role}_exps" for role in ("gate", "up", "gate_up", "down"))):
        name = f"{layer.theirs}{stored_as}.weight"
        if (info := layer.file.tensors.get(name)) and info.shape[0] != count:
            raise StartupError(f"{info.path}: tensor {name} has {info.shape[0]} experts, but expert_count is {count}")


def _rows_by_module(matrix: MatrixSpec) -> Iterator[tuple[str, range]]:
    sizes = matrix.outputs if matrix.modules[1:] else [sum(matrix.outputs)]
    return zip(matrix.modules, starmap(range, pairwise(accumulate(sizes, initial=0))), strict=True)
