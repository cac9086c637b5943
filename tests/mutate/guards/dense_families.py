"""Each row plants a mistake that is easy to make in one of the families without experts."""

from tests.mutate.guard import Guard

MODELS, FAMILIES, LAYERS = "asyncllm/models/", "asyncllm/models/families/", "asyncllm/models/layers/"
FEATURES, SETTINGS = (f"tests/architectures/test_dense_{name}.py::" for name in ("features", "settings"))


def agrees(case):
    return f"tests/architectures/test_families.py::test_logprobs_agree_with_transformers[{case}]"


GRANITE, OLMO3, GEMMA4 = agrees("granite-3.3-2b-instruct"), agrees("Olmo-3-7B-Instruct"), agrees("gemma4")

# fmt: off
GUARDS = [
    Guard("dense-query-growth", LAYERS + "qkv_steps.py", "np.arange(positions) // growth.period",
          "np.arange(positions) / growth.period", agrees("ministral3")),
    Guard("dense-outer-tie", MODELS + "config.py", ' or stored.get("tie_word_embeddings")', "",
          agrees("mistral3-respelt")),
    Guard("dense-granite-embedding", MODELS + "config.py", "self.embedding_multiplier or 1", "1", GRANITE),
    Guard("dense-granite-residual", LAYERS + "forward_pass.py", "if self._residual_multiplier:", "if False:", GRANITE),
    Guard("dense-granite-scale", FAMILIES + "granite.py", "scale=settings", "scale=usual.scale * settings", GRANITE),
    Guard("dense-granite-logits", MODELS + "decoder.py", "1 / self.config.logit_divisor", "self.config.logit_divisor",
          GRANITE),
    Guard("dense-granite-own-head", "asyncllm/lora/tables.py", "self._model.finish_logits(self._ops, logits)", "pass",
          FEATURES + "test_an_adapter_on_every_linear_layer_with_its_own_embedding_and_head[granite-3.3-2b-instruct]"),
    Guard("dense-olmo-norm-place", FAMILIES + "olmo.py",
          'mlp_norm=None,\n        mlp_out_norm="post_feedforward_layernorm",',
          'mlp_norm="post_feedforward_layernorm",', agrees("olmo2")),
    Guard("dense-olmo-qk-norm", LAYERS + "qkv_steps.py", "queries[None]", "queries.view(-1, size)", agrees("olmo2")),
    Guard("dense-olmo-windows", FAMILIES + "olmo.py", "(layer + 1) % 4", "layer % 4", agrees("olmo3")),
    Guard("dense-olmo-rope", MODELS + "rope.py", "_normalize(local, ", "_normalize(local | scaling, ", OLMO3),
    Guard("dense-rope-finite-settings", MODELS + "rope.py", "not math.isfinite(value)", "False",
          SETTINGS + "test_a_bad_setting_is_named"),
    Guard("dense-rope-finite-table", MODELS + "rope.py", 'divide="raise", invalid="raise"', 'all="ignore"',
          SETTINGS + "test_a_bad_setting_is_named"),
    Guard("dense-smollm3-list", FAMILIES + "smollm3.py", "return bool(settings", "return not (settings",
          agrees("SmolLM3-3B")),
    Guard("dense-smollm3-interval", FAMILIES + "smollm3.py", "(layer + 1) %", "layer %", agrees("smollm3")),
    Guard("dense-glm4-pairs", FAMILIES + "glm4.py", '"neighbours"', '"halves"', agrees("glm4")),
    Guard("dense-glm4-half", FAMILIES + "glm4.py", ', "partial_rotary_factor": 0.5', "", agrees("glm4")),
    Guard("dense-glm4-biases", FAMILIES + "glm4.py", ', "attention_bias": True', "", agrees("glm4")),
    Guard("dense-glm4-norms", FAMILIES + "glm4.py", '"post_mlp_layernorm"', "None", agrees("glm4")),
    Guard("dense-glm4-vllm", "asyncllm/engine/build.py", " or config.reorders_keys", "",
          SETTINGS + "test_glm4s_reordered_keys_are_not_shared_with_vllm"),
    Guard("dense-gemma4-norms", FAMILIES + "gemma4.py", "norm_offset=0", "norm_offset=1", GEMMA4),
    Guard("dense-gemma4-scale", FAMILIES + "gemma4.py", "scale=1.0", "scale=head_size**-0.5", GEMMA4),
    Guard("dense-gemma4-value-norm", FAMILIES + "gemma4.py", "value_norm=True", "value_norm=False", GEMMA4),
    Guard("dense-gemma4-rope", MODELS + "rope.py", '{"width": head_size, "turning_pairs"', '{"turning_pairs"',
          agrees("gemma-4-31B-it")),
    Guard("dense-gemma4-k-eq-v", LAYERS + "qkv_steps.py", "steps += _load_norms(", "steps[:0] = _load_norms(", GEMMA4),
    Guard("dense-gemma4-kv-heads", FAMILIES + "gemma4.py", 'has_own = values.get("attention_k_eq_v") and ',
          "has_own = ", agrees("gemma4-defaults")),
    Guard("dense-gemma4-shared-kv", FAMILIES + "gemma4.py", "return owners[-1]", "return owners[0]", GEMMA4),
    Guard("dense-gemma4-double-mlp", LAYERS + "mlp.py", " and config.attention[self.layer].kv_layer is not None", "",
          GEMMA4),
    Guard("dense-gemma4-last-layer", FAMILIES + "gemma4.py", "[*kinds[:-1], _FULL]", "kinds", GEMMA4),
    Guard("dense-gemma4-scalar", LAYERS + "forward_pass.py", "self.ops.add_scale(update, self._residual, scale)",
          "self.ops.add_scale(None, update, scale); self._update = update", GEMMA4),
    Guard("dense-gemma4-embeddings", LAYERS + "layer_embeddings.py", "looked_up, size**0.5", "looked_up, width**0.5",
          GEMMA4),
    Guard("dense-gemma4-logit-rows", LAYERS + "forward_pass.py", "keep(self.layer_embeddings)",
          "self.layer_embeddings[:rows]",
          "tests/architectures/test_families.py::test_the_same_bits_however_it_is_run[gemma4]"),
    Guard("dense-gemma4-unused", MODELS + "config.py", "image_modules, *of_kv)", "image_modules,)",
          "tests/architectures/test_adapters.py::test_pairs_for_the_keys_of_a_layer_that_shares_anothers_are_ignored"),
    Guard("dense-key-attention", MODELS + "config.py",
          "self.family.attention and [layer.describe() for layer in self.attention]", "None",
          "tests/models/test_kv_key.py::test_all_that_a_family_can_change_in_a_layers_attention_changes_the_key"),
]
# fmt: on
