from tests.mutate.guard import Guard

NO_ADAPTER = "test_lora_leaves_rows_without_an_adapter_untouched"
CPU_SLOTS = f"tests/ops/test_cpu.py::TestContract::{NO_ADAPTER}"
CUDA_SLOTS = f"tests/cuda/test_kernels.py::TestContract::{NO_ADAPTER}[decode-True]"
TRITON_SLOTS = "tests/cuda/test_kernels.py::TestGroupedLora::test_guards[prefill-True]"
REFERENCE_SLOTS = f"tests/ops/test_reference.py::TestReference::{NO_ADAPTER}"
OVERFLOW = "tests/ops/test_int8.py::test_no_sum_overflows_when_inputs_line_up_with_the_weights"

# Upper bounds move by one. Without any, a kernel would read wild memory, and the result would vary.
# fmt: off
GUARDS = [
    Guard("slot-cpu-low", "ops/cpu/src/lora.h", "slot < 0 || ", "", CPU_SLOTS),
    Guard("slot-cpu-high", "ops/cpu/src/lora.h", "slot >= adapters.slots", "slot > adapters.slots", CPU_SLOTS),
    Guard("slot-cuda-low", "ops/cuda/kernels/lora.cu", "slot < 0 || ", "", CUDA_SLOTS),
    Guard("slot-cuda-high", "ops/cuda/kernels/lora.cu", "slot >= slot_count", "slot > slot_count", CUDA_SLOTS),
    Guard("slot-triton-low", "ops/cuda/grouped_lora.py", "slot_count, slot, -1)", "slot_count, tl.abs(slot), -1)",
          TRITON_SLOTS),
    Guard("slot-triton-high", "ops/cuda/grouped_lora.py", "slot < slot_count", "slot <= slot_count", TRITON_SLOTS),
    Guard("slot-reference-low", "ops/reference/lora.py", "slots == slot,", "slots.clamp(min=0) == slot,",
          REFERENCE_SLOTS),
    Guard("slot-reference-high", "ops/reference/lora.py", "slots == slot,",
          "slots.clamp(max=stack.slots - 1) == slot,", REFERENCE_SLOTS),
    Guard("int8-weight-length", "ops/cpu/src/int8_format.h", "length / kWeightLength, ", "", OVERFLOW),
    Guard("int8-input-length", "ops/cpu/src/int8_format.h", "(1.0f / kInputLength)", "0", OVERFLOW),
    Guard("library-stale", "ops/cpu/library.py", "library.asyncllm_abi().decode() == digest", "digest",
          "tests/ops/test_abi.py::test_a_stale_library_is_no_reason_to_run_on_the_reference"),
    Guard("pool-lock", "ops/pool.py", "threading.Lock()", "threading.Semaphore(1000)",
          "tests/ops/test_pool.py::test_a_second_thread_cannot_enter_while_one_reclaims"),
    Guard("pool-pre-grow", "ops/cuda/graphs.py", "pool.pre_grow(pool.step_demand())", "pass",
          "tests/cuda/test_backend.py::test_a_capture_makes_no_driver_call_thanks_to_pre_growing"),
]
# fmt: on
