from tests.mutate.guard import Guard

GGUF, MATCH = "asyncllm/checkpoints/gguf", "asyncllm/models/gguf.py"
HEADER, HUB, PUBLISHED = (f"tests/checkpoints/test_gguf_{name}.py::test_" for name in ("header", "hub", "published"))
MODELS = "tests/models/test_gguf.py::test_"
CLAIM, REFUSED = f"{HEADER}a_false_claim_in_a_large_file", f"{MODELS}what_we_cannot_honour_is_refused_by_name"

# fmt: off
GUARDS = [
    Guard("gguf-values", f"{GGUF}/header.py", "if self._values_left < 0:", "if False:", CLAIM),
    Guard("gguf-header-bytes", f"{GGUF}/header.py", "min(len(content), MAX_HEADER_BYTES)", "len(content)", CLAIM),
    Guard("gguf-overlap", f"{GGUF}/header.py", "tensor.offset < end or ", "", CLAIM),
    Guard("gguf-cut-off", f"{GGUF}/header.py", "if tensors and start + end > len(self._content):", "if False:",
          f"{HEADER}a_file_that_is_cut_off_anywhere"),
    Guard("gguf-short-read", f"{GGUF}/file.py", "if count != rows.numel():", "if False:",
          f"{HEADER}a_file_that_shrinks_while_it_loads"),
    Guard("gguf-mixed-splits", f"{GGUF}/file.py", "if claimed != [number, count, total] or total != len(tensors):",
          "if False:", f"{HEADER}splits"),
    Guard("gguf-unused-tensors", f"{GGUF}/weights.py", "if self._unused:", "if False:", REFUSED),
    Guard("gguf-shapes", f"{GGUF}/weights.py", "if info.shape != shape:", "if False:", REFUSED),
    Guard("gguf-unknown-keys", f"{GGUF}/settings.py", "raise StartupError(refusal)", "pass", REFUSED),
    Guard("gguf-head-order", f"{GGUF}/architectures/llama.py", "_correct, interleaves_heads=True", "_correct",
          f"{MODELS}a_float_file_gives_the_bits_of_its_original_however_it_is_named"),
    Guard("gguf-norms", f"{GGUF}/weights.py", "keeps_vectors = True", "keeps_vectors = False",
          f"{MODELS}norms_are_not_rounded_to_the_dtype"),
    Guard("gguf-gpu-dtype", MATCH, 'config.dtype or "bfloat16"', "None",
          f"{MODELS}the_default_dtype_holds_the_files_floats"),
    Guard("gguf-sampler", MATCH, "refusal or config.generation_refusal", "None",
          f"{MODELS}a_sampler_that_we_lack_is_refused_unless_the_defaults_are_ignored"),
    Guard("gguf-whole-tag", f"{GGUF}/names.py", r"(?!\w)", "",
          f"{HUB}a_name_that_matches_no_whole_model_downloads_nothing"),
    Guard("gguf-corrections", "asyncllm/models/stored.py", "corrected(open_gguf(path))", "open_gguf(path)",
          f"{PUBLISHED}ollamas_gemma3_is_the_model_that_llama_cpp_converts"),
    Guard("gguf-later-mistral", f"{GGUF}/architectures/llama.py", "= has_first_rope and ", "= ",
          f"{PUBLISHED}a_window_that_the_converter_dropped_is_restored"),
    Guard("gguf-adapter-copy", "asyncllm/lora/peft.py", "errors <= 1.5 * largest / 2**bits", "errors <= 64 / 2**bits",
          f"{MODELS}an_adapters_copy_of_a_table_must_be_what_the_file_was_made_from"),
]
# fmt: on
