"""Experts: each trap of their families, their layouts on disk, their refusals and their cost."""

from tests.mutate.guard import Guard

MODELS, CHECKPOINTS = "asyncllm/models/", "asyncllm/checkpoints/"
CONFIG, LOADER, STACKED = MODELS + "experts_config.py", MODELS + "loader.py", CHECKPOINTS + "stacked_experts.py"
LAYER, ROUTER, BESIDE = (f"{MODELS}layers/{name}.py" for name in ("experts", "router", "experts_beside_mlp"))
MIXTRAL, GLM, GPT_OSS, LAGUNA = (f"{MODELS}families/{name}.py" for name in ("mixtral", "glm_moe", "gpt_oss", "laguna"))
REFERENCE, COST_MODEL = "ops/reference/experts.py", "asyncllm/engine/scheduling/cost_model.py"
OWN, SCHEMES = "tests/architectures/test_experts.py::", "tests/quantized/schemes/test_experts.py::"
COST = "tests/engine/scheduling/test_cost_of_experts.py::"
UNROUNDED = OWN + "test_a_router_keeps_every_bit_whatever_the_rest_is_rounded_to"
REFUSED = OWN + "test_bad_settings"
GEMMA = "gemma-4-26B-A4B-it"


def agrees(case, test="test_logprobs_agree_with_transformers"):
    return f"tests/architectures/test_families.py::{test}[{case}]"


def reference_agrees(case):
    return agrees(case, "test_the_reference_back_end_agrees_too")


# fmt: off
GUARDS = [
    # Routers
    Guard("experts-trap-normalize-only-if-asked", CONFIG, 'bool(values["norm_topk_prob"])', "True",
          agrees("qwen3_moe")),
    Guard("experts-trap-mixtral-normalizes", MIXTRAL, '"norm_topk_prob": True', '"norm_topk_prob": False',
          agrees("mixtral")),
    Guard("experts-trap-choose-with-bias", ROUTER, "if has_choice_bias else", "if False else",
          agrees("glm4_moe")),
    Guard("experts-trap-weigh-without-bias", REFERENCE, "shares = scores.gather(1, chosen)",
          'shares = (merits if router.scoring == "sigmoid" else scores).gather(1, chosen)', reference_agrees("laguna")),
    Guard("experts-trap-groups", ROUTER, "top_groups=experts.top_groups", "top_groups=experts.groups",
          agrees("glm4_moe")),
    Guard("experts-trap-two-best-of-a-group", REFERENCE, "topk(2)", "topk(1)", reference_agrees("glm4_moe")),
    Guard("experts-trap-routed-scale", LAGUNA, '"routed_scaling_factor": "moe_routed_scaling_factor"', "",
          agrees("Laguna-XS.2")),
    Guard("experts-trap-shared-unscaled", LAYER, "down.inputs), down, update)",
          "down.inputs), down, update); fwd.ops.add_scale(None, update, self.router.rule.scale)", agrees("glm4_moe")),
    Guard("experts-trap-soft-cap", ROUTER, "if self.logit_cap:", "if False:", agrees("laguna")),
    Guard("experts-router-bits", ROUTER, "MAX_TERMS = 3", "MAX_TERMS = 1",
          OWN + "test_logits_that_would_tie_in_16_bits_still_choose"),
    Guard("experts-router-unrounded", LOADER, "*shape, dtype=torch.float32)", "*shape)", UNROUNDED),
    # Which layers have experts
    Guard("experts-trap-mlp-only-layers", CONFIG, " and layer not in dense", "", agrees("qwen3_moe")),
    Guard("experts-trap-sparse-step", CONFIG, "(layer + 1) % step", "layer % step", agrees("qwen3_moe")),
    Guard("experts-trap-dense-first", CONFIG, "layer >= first", "layer >= min(first, 1)", agrees("glm4_moe")),
    Guard("experts-trap-lagunas-first-layer", LAGUNA, ', "first_k_dense_replace": 1', "", agrees("laguna")),
    # Layouts and names
    Guard("experts-trap-gate-first", STACKED, '_GATE_AND_UP = ("gate_proj", "up_proj")',
          '_GATE_AND_UP = ("up_proj", "gate_proj")', agrees("mixtral")),
    Guard("experts-trap-w1-is-the-gate", MIXTRAL, '("w1", "w3")', '("w3", "w1")', agrees("Mixtral-8x7B-Instruct-v0.1")),
    Guard("experts-trap-alternating", STACKED, "if gpt_oss_layout else", "if False else", agrees("gpt_oss")),
    Guard("experts-trap-transposed", STACKED, "aligned(part).contiguous().T",
          "part.T if self.rows else part", agrees("gpt_oss")),
    Guard("experts-trap-mxfp4-not-transposed", STACKED, " and part not in _NEVER_TRANSPOSED", "",
          SCHEMES + "test_experts_stay_packed_and_agree_with_transformers[experts-mxfp4]"),
    Guard("experts-trap-lagunas-bias", LAGUNA, '("gate", "experts")', '("gate",)', agrees("Laguna-XS.2")),
    Guard("experts-trap-lagunas-shared", LAGUNA, '("shared_experts", "shared_expert")', '("shared_experts",)',
          agrees("Laguna-XS.2")),
    # gpt-oss
    Guard("experts-trap-clamp", LAYER, "experts.swiglu_limit, up_offset", "1e9, up_offset", agrees("gpt-oss-20b")),
    Guard("experts-trap-up-plus-one", LAYER, "up_offset=1", "up_offset=0", agrees("gpt-oss-20b")),
    Guard("experts-trap-slope", GPT_OSS, "1.702", "1", agrees("gpt-oss-20b")),
    Guard("experts-trap-softmax-after-top-k", GPT_OSS, '"norm_topk_prob": True', '"norm_topk_prob": False',
          agrees("gpt_oss")),
    Guard("experts-trap-router-bias", ROUTER, "if spec.bias:", "if False:", agrees("gpt_oss")),
    Guard("experts-trap-biases", LOADER, "self._own_bias(torch.cat(biases).view(spec.stacked, -1), own.share)",
          "None", agrees("gpt_oss")),
    Guard("experts-trap-attention-biases", GPT_OSS, '"attention_bias": True, ', "", agrees("gpt_oss")),
    Guard("experts-trap-sinks", GPT_OSS, 'sinks="self_attn.sinks"', "", agrees("gpt_oss")),
    Guard("experts-trap-even-windows", GPT_OSS, "layer % 2 == 0", "layer % 2 == 1", agrees("gpt_oss")),
    Guard("experts-trap-untruncated-yarn", GPT_OSS, '"truncate": False, ', "", agrees("gpt_oss")),
    # GLM-4 and Laguna
    Guard("experts-trap-glm-half-rope", GLM, '"partial_rotary_factor": 0.5', '"partial_rotary_factor": 1',
          agrees("glm4_moe")),
    Guard("experts-trap-glm-pairs", GLM, "usual._replace(query_key_norm=None)",
          'usual._replace(query_key_norm=None, rope_pairs="neighbours")', agrees("GLM-4.5-Air")),
    Guard("experts-trap-glm-qk-norm", GLM, 'settings.values.get("use_qk_norm")', "False", agrees("glm4_moe")),
    Guard("experts-trap-laguna-heads", LAGUNA, "heads=heads, ", "", agrees("Laguna-XS.2")),
    Guard("experts-trap-laguna-gate", LAGUNA, ', gate="head" if by_head else "element"', "", agrees("laguna")),
    Guard("experts-trap-laguna-half-rope", LAGUNA, '500000, "partial_rotary_factor": 0.5', "500000", agrees("laguna")),
    # Gemma 4
    Guard("experts-trap-gemma-router-norm", BESIDE, "fwd.normed(self.router_norm)", "fwd.normed(self.experts.norm)",
          agrees(GEMMA)),
    Guard("experts-trap-gemma-root", BESIDE, " * config.hidden_size**-0.5", "", agrees(GEMMA)),
    Guard("experts-trap-gemma-expert-scales", ROUTER, "if names.expert_scales else", "if False else", agrees(GEMMA)),
    # Refusals
    Guard("experts-refuse-too-many", LAYER, "if stored and stored[-1] == count:", "if False:", REFUSED),
    Guard("experts-refuse-too-few", LAYER, "if stored and len(stored) < count:", "if False:", REFUSED),
    Guard("experts-refuse-unused-shared", LAYER, "if not shared and f", "if False and f", REFUSED),
    Guard("experts-refuse-settings", CONFIG, "for name in _SIMPLEST:", "for name in ():", REFUSED),
    Guard("experts-refuse-laguna-scores", LAGUNA, '"moe_router_score_func": ("sigmoid",),', "", REFUSED),
    Guard("experts-refuse-laguna-second-rope", LAGUNA, " and inherited | copy == inherited | original", "", REFUSED),
    Guard("experts-refuse-laguna-missing-rope", LAGUNA, ".get(kind):", ".get(kind, 1):", REFUSED),
    Guard("experts-refuse-straddling", CHECKPOINTS + "schemes/assembly.py", "rows and tile > 1", "False",
          SCHEMES + "test_blocks_that_straddle_the_gate_and_the_up_projection_are_refused"),
    # Stacks and keys
    Guard("experts-stack-own-orders", LOADER, ", [_order_bytes(weight) for weight in weights]", "",
          SCHEMES + "test_each_expert_has_its_own_order_of_inputs_and_the_key_covers_it"),
    Guard("experts-stack-key-orders", LOADER, 'b";".join(map(_order_bytes, first))', 'b""',
          SCHEMES + "test_each_expert_has_its_own_order_of_inputs_and_the_key_covers_it"),
    Guard("experts-key-settings", MODELS + "config.py", "self.experts and self.experts.describe()", "None",
          "tests/models/test_kv_key.py::test_each_setting_of_the_experts_changes_the_key"),
    Guard("shard-rewritten", CHECKPOINTS + "shard.py", "_version(os.fstat(file.fileno())) != self._version", "False",
          "tests/checkpoints/test_shard.py::test_a_file_that_is_rewritten_is_not_read_at_its_old_offsets"),
    # Cost
    Guard("experts-cost-chosen-only", LAYER, "routed // self.experts.count * self.experts.top_k", "routed",
          COST + "test_a_row_does_only_its_own_experts_arithmetic_and_memory_holds_them_all"),
    Guard("experts-cost-drafts", COST_MODEL, "weight_reads(sequences + drafted)", "weight_reads(sequences)",
          COST + "test_a_drafts_rows_are_known_to_bring_more_experts_to_read"),
    Guard("experts-cost-one-row", COST_MODEL, "reading / self._reads(rows)", "reading",
          COST + "test_the_time_to_read_weights_carries_over_to_another_number_of_streams"),
    Guard("experts-cost-saturation", COST_MODEL, " * model.weight_reads(math.inf)", "",
          COST + "test_a_prompt_beside_streams_is_not_cut_so_fine_that_reading_the_experts_takes_its_time"),
]
