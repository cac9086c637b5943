from tests.mutate.guard import Guard

CONTRACT = "tests/cuda/test_kernels.py::TestContract"
TESTS = "tests/cuda/test_experts.py"
REFUSED = f"{TESTS}::test_what_the_kernels_cannot_serve_is_refused"
BACKEND, ATTENTION = "ops/cuda/backend.py", "ops/cuda/attention.py"

# fmt: off
GUARDS = [
    Guard("gpu-experts-window", ATTENTION, "(key >= first_key) & (key < end_key)", "key < end_key",
          f"{CONTRACT}::test_blocks_before_the_window_may_hold_anything[decode]"),
    Guard("gpu-experts-latent-size", ATTENTION, " or key_size - value_size > MAX_PREFIX", "", REFUSED),
    Guard("gpu-experts-stack-count", BACKEND, "        _check_experts(count)\n", "", REFUSED),
    Guard("gpu-experts-route-count", BACKEND, "        _check_experts(experts)\n", "", REFUSED),
    Guard("gpu-experts-rotated-head", BACKEND, "if head_size % (2 * PACK):", "if False:", REFUSED),
    Guard("gpu-experts-checked", BACKEND, "self._replace(failing_checks(self, checks))", "pass",
          "tests/cuda/test_kinds.py::test_a_wrong_kernel_for_experts_is_replaced_at_start"),
    Guard("gpu-experts-refused-at-start", "ops/selftest/check.py", "(torch.OutOfMemoryError, UnsupportedError)",
          "torch.OutOfMemoryError", f"{TESTS}::test_the_check_at_start_passes_a_refusal_on"),
    Guard("gpu-experts-warm-up", BACKEND, ", *doublings)", ")",
          f"{TESTS}::test_the_warm_up_meets_every_tile_that_a_step_can_need"),
    Guard("gpu-experts-enough-tiles", "ops/cuda/row_tiles.py", "* (size - 1)) // size", "* (size - 2)) // size",
          f"{TESTS}::test_a_chosen_matrix_gets_the_fewest_tiles_that_hold_its_rows[True]"),
    Guard("gpu-experts-clamp-nan", "ops/cuda/kernels/rows.cu", "value > limit ? limit : value", "fminf(value, limit)",
          f"{CONTRACT}::test_a_clamp_keeps_a_nan"),
]
# fmt: on
