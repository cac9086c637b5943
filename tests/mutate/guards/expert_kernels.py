"""The CPU kernels for experts, sinks and latent attention."""

from tests.mutate.guard import Guard

EXPERTS, GROUPED, ATTENTION = (f"ops/cpu/src/{name}.h" for name in ("experts", "grouped_linear", "attention"))
CONTRACT = "tests/ops/test_cpu.py::TestContract::"

# fmt: off
GUARDS = [
    Guard("kernel-router-ties", EXPERTS, "values[i] > values[best]", "values[i] >= values[best]",
          CONTRACT + "test_a_tie_goes_to_the_lowest_expert"),
    Guard("kernel-expert-input-order", GROUPED, "part.input_order += matrix * inputs;", "part.input_order += 0;",
          CONTRACT + "test_a_grouped_product_is_that_of_each_chosen_matrix_in_any_batch"),
    Guard("kernel-sink-by-segment", ATTENTION, "start(total, head, query);", "partial_.clear(total);",
          CONTRACT + "test_sinks"),
    Guard("kernel-reference-ties", "ops/reference/experts.py", "merits.argsort(dim=-1, descending=True, stable=True)",
          "merits.topk(merits.shape[-1]).indices",
          "tests/ops/test_reference.py::TestReference::test_a_tie_goes_to_the_lowest_expert"),
]
