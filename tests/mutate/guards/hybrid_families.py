from tests.mutate.guard import Guard

MODELS = "asyncllm/models/"
DELTA, CONV = MODELS + "layers/delta_net.py", MODELS + "layers/short_conv.py"
LFM2, QWEN = MODELS + "families/lfm2.py", MODELS + "families/qwen_hybrid.py"
CONFIG = MODELS + "recurrent_config.py"
AGREES = "tests/architectures/test_families.py::test_logprobs_agree_with_transformers[{}]".format
OWN = "tests/architectures/test_hybrid.py::"
NAMED = OWN + "test_a_bad_setting_is_named"

# fmt: off
GUARDS = [
    Guard("qwen3_5-words", "asyncllm/text/tokenizer_config.py", "  _split_as_qwen3_5(backend)", "  pass",
          "tests/text/test_tokenizer_config.py::"
          "test_a_qwen3_5_that_was_saved_with_qwen2s_pattern_keeps_marks_in_their_words"),
    Guard("hybrid-key", MODELS + "config.py", ', "recurrent"', "", OWN + "test_each_setting_changes_the_key"),
    Guard("hybrid-unrounded", DELTA, "loader.unrounded(", "loader.vector(",
          OWN + "test_decays_keep_the_precision_that_they_are_stored_in"),
    Guard("hybrid-two-states", DELTA, "offset + spec.rule_floats", "offset", AGREES("qwen3_5")),
    Guard("hybrid-grouped-by-key-head", DELTA, '("qkvz", "ba")', '("qkvz",)', AGREES("qwen3_next")),
    Guard("hybrid-attention-gate", MODELS + "layers/attention.py", 'self.columns.gates), "sigmoid")',
          'self.columns.gates), "silu")', AGREES("qwen3_5")),
    Guard("hybrid-shared-expert-gate", QWEN, ', shared_gate="mlp.shared_expert_gate"', "", AGREES("qwen3_5_moe")),
    Guard("hybrid-convolution-bias", CONV, "if spec.bias else", "if False else", AGREES("lfm2-biased")),
    Guard("hybrid-router-epsilon", LFM2, "epsilon=1e-6", "epsilon=1e-20", AGREES("lfm2_moe-unbiased")),
    Guard("hybrid-needs-attention", CONFIG, "if ATTENTION not in kinds:", "if False:", NAMED),
    Guard("hybrid-kernel-limits", CONFIG, "settings.size(name)) > most:", "settings.size(name)) < 0:", NAMED),
    Guard("hybrid-output-gate", QWEN, '"output_gate_type": ("silu", "swish"),', "", NAMED),
]
# fmt: on
