from tests.mutate.guard import Guard

CONTRACT = "tests/cuda/test_kernels.py::TestContract"
TESTS = "tests/cuda/test_recurrent.py"
REFUSED = f"{TESTS}::test_what_the_kernels_cannot_serve_is_refused"
EVERY_STEP = f"{CONTRACT}::test_outputs_and_states_in_every_kind_of_step[delta]"
LAUNCH, STATES, DELTA = "ops/cuda/recurrent.py", "ops/cuda/kernels/states.cuh", "ops/cuda/kernels/gated_delta.cu"

# fmt: off
GUARDS = [
    Guard("gpu-recurrent-page-end", STATES, "in_one_page && is_aligned(start)", "is_aligned(start)", EVERY_STEP),
    Guard("gpu-recurrent-far-block", STATES, "* block_stride +", "* block_stride % (1ll << 31) +",
          f"{CONTRACT}::test_offsets_past_32_bits_in_a_shared_pool"),
    Guard("gpu-recurrent-tile-ready", DELTA, "    __syncthreads();\n    next =", "    next =", EVERY_STEP),
    Guard("gpu-recurrent-shares-ready", DELTA, "__syncthreads();  // the shares", "// the shares", EVERY_STEP),
    Guard("gpu-recurrent-waits", DELTA, "  wait_for_previous_kernel();\n", "", EVERY_STEP),
    Guard("gpu-recurrent-first-tile-once", "ops/cuda/kernels/short_conv.cu", " || (later && first == start)", "",
          f"{CONTRACT}::test_a_long_prompt_may_overwrite_its_source[conv]"),
    Guard("gpu-recurrent-later-tiles", "ops/batch.py", "rows - (sequences - 1)", "rows - sequences",
          f"{CONTRACT}::test_a_prompt_that_is_one_row_longer_than_a_tile_beside_decoding"),
    Guard("gpu-recurrent-taps", LAUNCH, "if taps > MAX_TAPS:", "if False:", REFUSED),
    Guard("gpu-recurrent-key-size", LAUNCH, '    whole_packs(key_size, "a DeltaNet key size")\n', "", REFUSED),
    Guard("gpu-recurrent-value-size", LAUNCH, '    whole_packs(rule.value_size, "a DeltaNet value size")\n', "",
          REFUSED),
    Guard("gpu-recurrent-pages-checked", "ops/selftest/usage.py", "for name in PAGE_OP_NAMES]", "for name in ()]",
          f"{TESTS}::test_a_model_is_checked_in_its_own_shapes_and_for_copies_of_pages"),
    Guard("gpu-replaced-load-lands", "ops/cuda/backend.py", "    runtime.fence().synchronize()\n", "",
          "tests/cuda/test_backend.py::test_a_load_by_the_reference_has_landed_when_it_returns"),
    Guard("gpu-recurrent-trial-step", "asyncllm/worker/memory.py", "others, state=state)", "others)",
          "tests/cuda/test_kinds.py::test_the_step_that_sizes_a_hybrids_pool_fits_in_one_block"),
]
# fmt: on
