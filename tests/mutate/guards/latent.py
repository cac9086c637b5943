from tests.mutate.guard import Guard

MIXER, CONFIG = "asyncllm/models/layers/latent_attention.py", "asyncllm/models/latent_config.py"
FAMILY, HEADS = "asyncllm/models/families/deepseek.py", "asyncllm/checkpoints/head_matrices.py"
AGREES = "tests/architectures/test_families.py::test_logprobs_agree_with_transformers[{}]".format
LATENT = "tests/architectures/test_latent.py::"

# fmt: off
GUARDS = [
    Guard("latent-query-rank", CONFIG, 'size("q_lora_rank") if "q_lora_rank" in values else 0', 'size("q_lora_rank")',
          AGREES("Moonlight-16B-A3B")),
    Guard("latent-query-norm", MIXER, "fwd.ops.head_norm(x, self.query_norm, INNER_NORM_EPS)", "pass",
          AGREES("deepseek_v3")),
    Guard("latent-plain-first", MIXER, "cls(plain, latent.plain_size + rotary,",
          "cls(latent.rotary_size + plain, rotary,", AGREES("deepseek_v3")),
    Guard("latent-only-it-is-normed", MIXER, ", first_column=latent.rotary_size)\n        ops.rope_write_kv",
          ")\n        ops.rope_write_kv", AGREES("deepseek_v3")),
    Guard("latent-cached-alone", MIXER, "LayerCache(1, ", "LayerCache(self.config.heads, ",
          LATENT + "test_a_store_holds_only_the_latent_and_the_rotary_key"),
    Guard("latent-keys-first", HEADS, "rows = self._floats[int(head)]",
          "rows = self._floats[int(head)].roll(self._plain, 0)", AGREES("DeepSeek-V3")),
    Guard("latent-quantized-values", HEADS, "[int(head), self._plain :]", "[int(head), : -self._plain]",
          LATENT + "test_a_quantized_kv_b_proj"),
    Guard("latent-input-order", HEADS, "weight._replace(read=", "weight._replace(input_order=None, read=",
          LATENT + "test_a_quantized_kv_b_proj"),
    Guard("latent-neighbours", FAMILY, '"rope_interleave": True', '"rope_interleave": False', AGREES("DeepSeek-V3")),
    Guard("latent-halves", MIXER, "if latent.interleaved:", "if True:", AGREES("deepseek_v3")),
    Guard("latent-scale", CONFIG, "(self.plain_size + self.rotary_size) ** -0.5", "self.cached_size ** -0.5",
          AGREES("Moonlight-16B-A3B")),
    Guard("latent-mscale-squared", CONFIG, '"mscale_all_dim", 0)) ** 2', '"mscale_all_dim", 0))',
          AGREES("DeepSeek-V3")),
    Guard("latent-mscale-all-dim", CONFIG, 'number("mscale_all_dim", 0)', 'number("mscale", 0)', AGREES("deepseek_v3")),
    Guard("latent-mscale-ratio", "asyncllm/models/rope.py", ' / yarn_gain(rope, rope["mscale_all_dim"])', "",
          AGREES("Kimi-K2-Instruct")),
    Guard("latent-query-eps", MIXER, "self.query_norm, INNER_NORM_EPS", "self.query_norm, self.spec.config.norm_eps",
          AGREES("GLM-4.7-Flash")),
    Guard("latent-eps", MIXER, "self.latent_norm, INNER_NORM_EPS", "self.latent_norm, config.norm_eps",
          AGREES("GLM-4.7-Flash")),
    Guard("latent-sigmoid", FAMILY, "mixture=SIGMOID_GROUPS,", "mixture=replace(SIGMOID_GROUPS, implied={}),",
          AGREES("glm4_moe_lite")),
    Guard("latent-expert-groups", "asyncllm/models/layers/router.py", "top_groups=experts.top_groups",
          "top_groups=experts.groups", AGREES("DeepSeek-V3")),
    Guard("latent-dense-first", FAMILY, '"first_k_dense_replace": 3, ', "", AGREES("DeepSeek-V3")),
    Guard("latent-layer-types", FAMILY, '"mlp_layer_types": None, ', "", AGREES("glm4_moe_lite")),
    Guard("latent-prediction-layer", "asyncllm/models/config.py", 'size("num_hidden_layers")',
          'size("num_hidden_layers") + config.get("num_nextn_predict_layers", 0)', AGREES("DeepSeek-V3")),
    Guard("latent-key", "asyncllm/models/config.py", ', "latent"', "", LATENT + "test_each_setting_changes_the_key"),
    Guard("latent-sizes", CONFIG, " or latent.rotary_size > latent.size", "", LATENT + "test_bad_settings_are_named"),
    Guard("latent-vllm", "asyncllm/engine/build.py", "config.latent or ", "",
          LATENT + "test_sharing_with_vllm_is_refused"),
]
# fmt: on
