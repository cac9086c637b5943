from tests.mutate.guard import Guard

GGUF, TENSORS = "asyncllm/checkpoints/gguf", "asyncllm/models/gguf_tensors.py"
STORED, OWN = f"{GGUF}/stored_tensor.py", f"{GGUF}/architectures"
HYBRIDS, CONVERTED = (f"tests/quantized/test_gguf_{name}.py::test_" for name in ("hybrids", "architectures"))
REFUSED = f"{HYBRIDS}what_we_cannot_honour_is_refused_by_name"
QUANTIZED = f"{CONVERTED}a_quantized_model_gives_the_logprobs_of_what_llama_cpp_decodes"

# fmt: off
GUARDS = [
    Guard("gguf-tiled-heads", f"{OWN}/qwen_hybrids.py", ", tiles_value_heads=True", "",
          f"{HYBRIDS}the_logprobs_are_llama_cpps[qwen3_5]"),
    Guard("gguf-tiled-input-order", STORED, ".argsort().int()", ".int()", f"{QUANTIZED}[qwen3_5-Q4_K_M]"),
    Guard("gguf-one-row", f"{GGUF}/weights.py", "if (1, *info.shape) == shape:", "if False:",
          f"{QUANTIZED}[qwen3_next-Q4_K_M]"),
    Guard("gguf-qkvz-adapter", "asyncllm/lora/places.py", "pair[1][rows]", "pair[1]",
          f"{CONVERTED}an_adapter_for_the_original_model_applies[qwen3_next]"),
    Guard("gguf-decay-rates", STORED, "if not (rates <= 0).all():", "if False:", REFUSED),
    Guard("gguf-hybrid-kv-heads", f"{OWN}/architecture.py", "self.keys.allow(KV_HEADS, heads,", "(", REFUSED),
    Guard("gguf-taps-dtype", f"{GGUF}/settings.py", '"ssm_conv1d", ', "",
          f"{HYBRIDS}small_matrices_in_float32_do_not_decide_the_dtype"),
]
# fmt: on
