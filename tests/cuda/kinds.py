"""A tiny model of each kind, and its comparison with the reference back end. It runs on the host, and on a GPU."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from asyncllm import LLM
from asyncllm.engine import build
from asyncllm.engine.scheduling.scheduler import Scheduler
from asyncllm.ops.batch import BatchBuffer
from tests.adapters import run_mixed
from tests.architectures.adapters import write_adapter
from tests.architectures.cases.experts import reach_the_clamp
from tests.architectures.cases.gemma4 import FULL, SLIDING, tame_scores
from tests.architectures.cases.hybrid import CONV, LINEAR, remember_for_long
from tests.architectures.harness import TINY, TOKENS, Case, write_case
from tests.encoders import vectors, write_encoder
from tests.engine.scheduling.simulation import Oracle
from tests.oracle import WHOLE_ROWS, scored_tokens

_TINY = TINY | {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
_TINY |= {"head_dim": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOWS = _TINY | {"sliding_window": 4, "layer_types": [SLIDING, FULL]}
_EXPERTS = _TINY | {"model_type": "qwen3_moe", "num_experts": 4, "num_hidden_layers": 1}
_GEMMA = _WINDOWS | {"model_type": "gemma4_text", "global_head_dim": 512, "attention_k_eq_v": True}
_GEMMA |= {"num_key_value_heads": 2, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0}
_GEMMA |= {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, FULL], "num_kv_shared_layers": 1}
_GEMMA |= {"vocab_size_per_layer_input": TOKENS["vocab_size"], "hidden_size_per_layer_input": 8}
_LAGUNA = _WINDOWS | {"model_type": "laguna", "head_dim": 32, "num_attention_heads_per_layer": [2, 3], "gating": True}
_LAGUNA |= {"num_experts": 4, "shared_expert_intermediate_size": 16, "moe_router_logit_softcapping": 1.5}
_LATENT = {name: value for name, value in _TINY.items() if name != "head_dim"} | {"model_type": "deepseek_v3"}
_LATENT |= {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_key_value_heads": 2, "q_lora_rank": 16}
_LATENT |= {"kv_lora_rank": 48, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 24}
_LATENT |= {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
_LFM2 = _TINY | {"model_type": "lfm2", "layer_types": [CONV, FULL], "block_multiple_of": 16}
# Three value heads make the input projection's width no multiple of 8.
_DELTA = _TINY | {"model_type": "qwen3_5_moe_text", "layer_types": [FULL, LINEAR], "head_dim": 64, "num_experts": 4}
_DELTA |= {"linear_num_key_heads": 1, "linear_key_head_dim": 32, "linear_num_value_heads": 3}
_DELTA |= {"linear_value_head_dim": 8, "shared_expert_intermediate_size": 16}


class Kind(NamedTuple):
    case: Case
    engine_args: tuple = ()  # as pairs
    has_adapter: bool = False


KINDS = {
    "experts, with an adapter": Kind(Case(_EXPERTS), has_adapter=True),
    "quantized experts": Kind(Case(_EXPERTS), (("quantization", "int8"),)),
    "windows with sinks": Kind(
        Case(_WINDOWS | {"model_type": "gpt_oss", "num_local_experts": 4}, adjust=reach_the_clamp)
    ),
    "mixed shapes and shared KV": Kind(Case(_GEMMA, adjust=tame_scores)),
    "heads that vary by layer": Kind(Case(_LAGUNA)),
    "latent attention": Kind(Case(_LATENT)),
    "8-bit KV": Kind(Case(_LAGUNA), (("kv_cache_dtype", "int8"),)),
    "short convolutions": Kind(Case(_LFM2)),
    "Gated DeltaNet, with experts": Kind(Case(_DELTA, adjust=remember_for_long)),
}
# Two ranks can share these out.
_DENSE = _TINY | {"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": 64, "num_key_value_heads": 2}
_EVEN_DELTA = {name: value for name, value in _DELTA.items() if "expert" not in name and "moe" not in name}
_EVEN_DELTA |= {"model_type": "qwen3_5_text", "linear_num_key_heads": 2, "linear_num_value_heads": 4}
KINDS_FOR_RANKS = {
    "dense": Kind(Case(_DENSE | {"num_hidden_layers": 2}), has_adapter=True),
    "quantized": Kind(Case(_DENSE), (("quantization", "int8"),), has_adapter=True),
    "experts": Kind(Case(_EXPERTS), has_adapter=True),
    "hybrid": Kind(Case(_EVEN_DELTA, adjust=remember_for_long), has_adapter=True),
}


def write_kind(folder, kind):
    """Returns a function that runs prompts through an engine for that model."""
    written = write_case(folder / "model", kind.case)
    adapter = write_adapter(folder / "adapter", written).folder if kind.has_adapter else None

    def answer(prompts, max_tokens, prompts_scored=True, **engine_args):
        """A prompt that is scored is always computed, and so never comes from a cache."""
        engine_args = {"dtype": "float16", "enable_lora": kind.has_adapter} | dict(kind.engine_args) | engine_args
        # Only the first has the adapter, so that a batch mixes rows with and without one.
        adapters = [adapter, *[None] * (len(prompts) - 1)]
        params = WHOLE_ROWS if prompts_scored else {}
        return run_mixed(written.folder, prompts, adapters, engine_args, max_tokens=max_tokens, **params)

    return answer


def write_embedder(folder, prompts):
    """Returns a function that embeds the prompts with a tiny encoder, and the reference's embeddings."""
    write_encoder(folder, num_hidden_layers=1, hidden_size=32, intermediate_size=16)

    def embed(**settings):
        with LLM(str(folder), dtype="float16", **settings) as llm:
            return vectors(llm.embed(prompts, use_tqdm=False))

    return embed, embed(backend="reference", device="cpu")


@contextmanager
def replaying_drafts(outputs):
    """Engines that start in here guess most of these outputs. On leaving, some guesses must have gone to a graph."""
    texts = {tuple(one.prompt_token_ids): [*one.prompt_token_ids, *one.outputs[0].token_ids] for one in outputs}
    oracle = Oracle(lambda one: texts[tuple(one.tokens[: one.prompt_length])], longest=16)
    with (
        patch.object(build, "Scheduler", lambda *parts, **named: Scheduler(*parts, **named | {"drafter": oracle})),
        patch.object(BatchBuffer, "load_bucket", autospec=True, side_effect=BatchBuffer.load_bucket) as load,
    ):
        yield
    assert any(span.logit_rows > 1 for call in load.mock_calls for span in call.args[1])


def errors_against_the_reference(answer, outputs):
    """The worst logprob at each position of the outputs, whose tokens the reference is given as prompts."""
    texts = [[*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]] for output in outputs]
    expected = answer(texts, 1, backend="reference", device="cpu", max_model_len=max(map(len, texts)) + 1)
    return np.abs(_rows(outputs) - _rows(expected)).max(1)


def _rows(outputs):
    return np.stack([logprob.row for output in outputs for _, logprob in scored_tokens(output)])
