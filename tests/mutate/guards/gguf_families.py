from tests.mutate.guard import Guard

GGUF, TENSORS = "asyncllm/checkpoints/gguf", "asyncllm/models/gguf_tensors.py"
OWN = f"{GGUF}/architectures"
TYPES, PUBLISHED = (f"tests/checkpoints/test_gguf_{name}.py::test_" for name in ("types", "published"))
MODELS, EXPERTS = (f"tests/models/test_{name}.py::test_" for name in ("gguf", "gguf_experts"))
REFUSED = f"{EXPERTS}what_we_cannot_honour_is_refused_by_name"

# fmt: off
GUARDS = [
    Guard("gguf-expert-count", TENSORS, "and info.shape[0] != count:", "and False:", REFUSED),
    Guard("gguf-router", f"{GGUF}/metadata.py", "and self._all[key] not in values:", "and False:", REFUSED),
    Guard("gguf-deepseek-v2", f"{OWN}/deepseek.py", "if not (has_biases or ", "if not (True or ", REFUSED),
    Guard("gguf-v3-groups", f"{OWN}/deepseek.py", "if is_v3 else", "if False else",
          f"{PUBLISHED}deepseek_v3_gets_its_groups_of_experts_back"),
    Guard("gguf-gemma4-rope", f"{OWN}/gemma.py", "factor < _STILL", "False",
          f"{PUBLISHED}gemma4_needs_its_own_rope_factors"),
    Guard("gguf-unrounded-yarn", f"{OWN}/gpt_oss.py", '{"truncate": False}', "{}",
          f"{PUBLISHED}gpt_oss_gets_the_yarn_that_it_was_trained_with"),
    Guard("gguf-router-dtype", f"{GGUF}/settings.py", " and not name.endswith(_OFTEN_FLOAT32)", "",
          f"{EXPERTS}a_router_in_float32_does_not_decide_the_dtype"),
    Guard("gguf-real-gemma4-dtype", f"{GGUF}/settings.py", '"inp_gate", "proj"', '"inp_gate"',
          f"{PUBLISHED}gemma4s_small_matrices_in_float32_do_not_decide_the_dtype"),
    Guard("gguf-real-gemma4-bos", f"{GGUF}/vocabulary.py", 'if kind == "gemma4":', "if False:",
          f"{PUBLISHED}gemma4_gets_bos_whatever_its_file_says"),
    Guard("gguf-real-olmo3-gain", f"{OWN}/olmo.py", "if is_yarn else", "if False else",
          f"{PUBLISHED}olmo3_gets_its_yarn_gain_once_under_either_name"),
    Guard("gguf-real-glm4-rope", f"{OWN}/glm.py", "default=0.5", "",
          f"{PUBLISHED}glm4_turns_half_of_a_head_unless_its_file_says_otherwise"),
    Guard("gguf-experts-scales", f"{GGUF}/weights.py", "[wanted.entry or 0]", "[0]",
          f"{TYPES}experts_in_nvfp4_have_their_own_scales_but_one_layout"),
    Guard("gguf-harmony-end", f"{GGUF}/generation.py", 'ends -= {"<|end|>"}', "pass",
          f"{MODELS}which_markers_end_an_answer_depends_on_the_model"),
    Guard("gguf-long-name", "asyncllm/checkpoints/files.py", '(path / "config.json").exists()', "pass",
          f"{MODELS}a_name_that_is_too_long_for_a_path_is_refused"),
]
# fmt: on
