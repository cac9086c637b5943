"""The recurrent ops on the CPU, and the descriptor that says where their states are."""

from tests.mutate.guard import Guard

KERNELS, WRAPPERS, BATCH = "ops/cpu/src/recurrent.h", "ops/cpu/kernels.py", "ops/batch.py"
CPU, PLANS = "tests/ops/test_cpu_recurrent.py::", "tests/ops/test_batch.py::"
CONTRACT, REFUSED = CPU + "TestContract::", PLANS + "test_a_plan_that_a_step_cannot_follow_is_refused"

# fmt: off
GUARDS = [
    Guard("scan-page-end", KERNELS, "states.page_floats - (states.offset + first + done) % states.page_floats",
          "states.page_floats",
          CONTRACT + "test_a_step_writes_the_whole_stretch_of_its_targets_and_copies_and_nothing_else"),
    Guard("scan-same-bits-when-cut", KERNELS, "fma(next_k, updated, recalled[0][p])",
          "next_k * updated + recalled[0][p]",
          CONTRACT + "test_a_row_and_its_state_owe_nothing_to_where_steps_begin_or_to_the_batch"),
    Guard("scan-subnormal-state", KERNELS, "fma(decay, load(at), negligible)", "decay * load(at)",
          CPU + "test_a_state_that_only_decays_stays_above_the_slow_subnormal_floats"),
    Guard("scan-padding", BATCH, "fillers += [NO_SLOT] * len(state_fields)", "fillers += [0] * len(state_fields)",
          PLANS + "test_padding_and_rows_without_a_copy_have_no_table_whatever_the_step_before_had"),
    Guard("scan-copy-before-the-rows", BATCH, "not 0 <= row < len(tokens)", "row >= len(tokens)", REFUSED),
    Guard("scan-two-copies-in-a-row", BATCH, " or by_row[row] != NO_SLOT", "", REFUSED),
    Guard("scan-table-length", BATCH, "if len(table) != self._state_blocks:", "if False:", REFUSED),
    Guard("scan-stretch-in-its-table", WRAPPERS, "0 <= offset <= room - floats", "0 <= offset",
          CPU + "test_a_bad_delta_rule_never_reaches_the_kernel"),
    Guard("scan-negative-page", WRAPPERS, "not 0 <= block < len(states.data)", "block >= len(states.data)",
          CPU + "test_a_bad_copy_of_pages_writes_nothing"),
]
