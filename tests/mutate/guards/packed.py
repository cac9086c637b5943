"""Quantized weights in the loader and in the CPU kernels."""

from tests.mutate.guard import Guard

LOADER, LOADING = "asyncllm/models/loader.py", "tests/models/test_quantized_loading.py::"
KEY = LOADING + "test_the_key_covers_the_weights_their_meaning_and_the_rounding_of_activations"
FUSING = LOADING + "test_only_modules_with_one_encoding_and_order_are_fused_and_each_keeps_its_bits"
KERNELS = "tests/ops/test_packed.py::"
FIT = KERNELS + "test_rows_that_do_not_fit_a_matrix_are_refused"

# fmt: off
GUARDS = [
    Guard("packed-key-weights", LOADER, "self._digest.update(rows.data.cpu().contiguous().numpy().data)", "pass", KEY),
    Guard("packed-key-layout", LOADER, "rows.layout.name.encode()", 'b""', KEY),
    Guard("packed-key-encoding", LOADER, "{encoding}; ", "", KEY),
    Guard("packed-key-rounding", LOADER, "{self.ops.describe_input_rounding(encoding)}", "", KEY),
    Guard("packed-key-order", LOADER, "; {order}", "", KEY),
    Guard("packed-fuse-order", LOADER, "weight.encoding, None if weight.input_order is None else", "weight.encoding or",
          FUSING),
    Guard("packed-finite-scales", LOADER, "not matrix.format.has_finite_factors(matrix.data)", "False",
          LOADING + "test_a_scale_that_is_not_finite_is_refused_with_its_module"),
    Guard("packed-same-encoding", "ops/cpu/kernels.py", "matrix.format != Packed(layout.encoding) or ", "", FIT),
    Guard("packed-decode-memory", "ops/formats/packed.py", "_DECODED_AT_ONCE // (PANEL * inputs)", "len(packed)",
          KERNELS + "test_decoding_needs_little_memory_besides_its_result"),
    Guard("packed-finite-inputs", "ops/cpu/src/packed_inputs.h", "sum_of(zeros) != 0 ? NAN :", "",
          KERNELS + "test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other"),
]
