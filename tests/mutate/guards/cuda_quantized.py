from tests.mutate.guard import Guard

TESTS = "tests/cuda/test_quantized.py"
TILES = f"{TESTS}::test_every_tile_gives_a_row_the_same_bits_and_rounds_no_weight[q4_k]"
REFUSED = f"{TESTS}::test_what_the_kernels_cannot_serve_is_refused"

# fmt: off
GUARDS = [
    Guard("gpu-quantized-checked", "asyncllm/models/loader.py", "self.ops.prepare_encoding(encoding)", "pass",
          f"{TESTS}::test_an_encoding_with_a_wrong_kernel_is_replaced_or_refused"),
    Guard("gpu-quantized-zero", "ops/cuda/backend.py", "quantized.check_encoding(encoding)", "pass", REFUSED),
    Guard("gpu-quantized-width", "ops/cuda/backend.py", "whole_packs(inputs)\n        _check_experts(count)",
          "_check_experts(count)", REFUSED),
    Guard("gpu-quantized-order-of-sums", "ops/cuda/kernels/packed_tiled.cu", "min(first + slice_groups, groups)",
          "groups", TILES),
    Guard("gpu-quantized-sliced-tail", "ops/cuda/kernels/packed_sliced.cu",
          "input + quad_of_thread() * kQuad < inputs", "input < inputs", TILES),
    Guard("gpu-quantized-tiled-tail", "ops/cuda/kernels/packed_tiled.cu", " && input < inputs", "", TILES),
    Guard("gpu-quantized-copies-arrive", "ops/cuda/kernels/packed_tiled.cu", "finish_copies();\n      __syncthreads();",
          "__syncthreads();\n      finish_copies();", TILES),
    Guard("gpu-quantized-doctor", "asyncllm/cli/doctor.py", "for op, fault in failing]", "for op, fault in []]",
          "tests/cli/test_doctor.py::test_a_product_that_is_a_little_off_for_one_encoding_fails"),
]
# fmt: on
