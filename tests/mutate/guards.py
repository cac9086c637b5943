"""The guards that matter. Each row takes one away, and names the test that must then fail."""

from typing import NamedTuple


class Guard(NamedTuple):
    name: str
    file: str
    text: str  # occurs once in the file
    without: str
    test: str

    def removed_from(self, source):
        if (count := source.count(self.text)) != 1:
            raise LookupError(f"{self.file} has {self.text!r} {count} times, not once")
        return source.replace(self.text, self.without)


NO_ADAPTER = "test_lora_leaves_rows_without_an_adapter_untouched"
CPU_SLOTS = f"tests/ops/test_cpu.py::TestContract::{NO_ADAPTER}"
CUDA_SLOTS = f"tests/cuda/test_kernels.py::TestContract::{NO_ADAPTER}[decode-True]"
TRITON_SLOTS = "tests/cuda/test_kernels.py::TestGroupedLora::test_guards[prefill-True]"
REFERENCE_SLOTS = f"tests/ops/test_reference.py::TestReference::{NO_ADAPTER}"
OVERFLOW = "tests/ops/test_int8.py::test_no_sum_overflows_when_inputs_line_up_with_the_weights"
OFFLOAD = "tests/engine/test_offload.py::"
KEY = OFFLOAD + "test_a_key_covers_all_that_shapes_the_kv_and_nothing_else"
ADAPTER_KEY = "tests/lora/test_serving.py::test_stored_kv_is_keyed_by_contents"
CHUNK = "tests/connectors/test_chunk.py::"
SHUTDOWN = "tests/mutate/test_endings.py::test_streams_end_then_stores_flush_then_steps_end_then_memory_goes"
SCRAPE = "tests/watch/test_races.py::test_a_scrape_from_another_thread_sees_all_of_an_event_or_none"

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
    Guard("slot-reference-low", "ops/reference.py", "slots == slot,", "slots.clamp(min=0) == slot,", REFERENCE_SLOTS),
    Guard("slot-reference-high", "ops/reference.py", "slots == slot,", "slots.clamp(max=stack.slots - 1) == slot,",
          REFERENCE_SLOTS),

    Guard("int8-weight-length", "ops/cpu/src/int8_format.h", "length / kWeightLength, ", "", OVERFLOW),
    Guard("int8-input-length", "ops/cpu/src/int8_format.h", "(1.0f / kInputLength)", "0", OVERFLOW),

    Guard("mock-handoff", "mocks/listener.py", "with self._handoff:", "if True:",
          "tests/connectors/test_mock.py::test_two_stoppers_held_inside_the_handoff_have_one_owner"),
    Guard("pool-lock", "ops/pool.py", "threading.Lock()", "threading.Semaphore(1000)",
          "tests/ops/test_pool.py::test_a_second_thread_cannot_enter_while_one_reclaims"),
    Guard("pool-pre-grow", "ops/cuda/graphs.py", "pool.pre_grow(pool.step_demand())", "pass",
          "tests/cuda/test_backend.py::test_a_capture_makes_no_driver_call_thanks_to_pre_growing"),
    Guard("metrics-lock", "asyncllm/engine/metrics.py", "with self._lock:\n            self._generated_tokens",
          "if True:\n            self._generated_tokens", SCRAPE),

    Guard("key-tokens", "kvcache/identity.py", "*self._tokens[end - self._span : end]", "*[0] * self._span", KEY),
    Guard("key-chain", "kvcache/identity.py", "digests[-1]", "digests[0]", KEY),
    Guard("key-salt", "kvcache/identity.py", " + cache_salt.encode()", "",
          "tests/engine/test_blocks.py::test_no_salt_can_pass_for_another_or_for_none"),
    Guard("key-salt-stored", "connectors/sealed_format.py", "root_digest(cache_salt)", "root_digest(None)", KEY),
    Guard("key-weights", "asyncllm/models/loader.py", "if self._digest:", "if False:", KEY),
    Guard("key-config", "asyncllm/engine/startup.py", "config.describe_kv(limits.context)", 'b""', KEY),
    Guard("key-dtype", "connectors/chunk.py", "{spec.dtype} ", "",
          CHUNK + "test_a_chunk_of_another_spec_with_the_same_size_fails"),
    Guard("key-quantization", "asyncllm/engine/startup.py", "{ops.quantization}", "",
          "tests/models/test_int8.py::test_its_stored_chunks_are_its_own"),
    Guard("key-adapter", "asyncllm/lora/peft.py", "digest.update(half.view(torch.uint8).numpy().data)", "pass",
          ADAPTER_KEY),

    Guard("checksum-payload", "connectors/chunk.py", "checksum.update(payload)", "pass",
          OFFLOAD + "test_a_chunk_that_was_stored_corrupt_is_repaired"),
    Guard("checksum-key", "connectors/chunk.py", "len(key)) + key", "len(key))",
          CHUNK + "test_a_chunk_under_another_key_fails"),

    Guard("shutdown-streams-first", "asyncllm/api/life_cycle.py",
          'self._core.stop(EngineDeadError("the engine was shut down"))\n            self._closing', "self._closing",
          SHUTDOWN),
    Guard("shutdown-flush", "asyncllm/api/life_cycle.py", "await self._remote.aclose(timeout)", "pass", SHUTDOWN),
    Guard("shutdown-memory-last", "asyncllm/engine/runner.py", "self.stop()\n        self.ops.close()",
          "self.ops.close()\n        self.stop()", SHUTDOWN),

    Guard("abort-holds-blocks", "asyncllm/engine/load.py", "[block for block in blocks if block >= 0]", "[]",
          OFFLOAD + "test_an_aborted_load_keeps_its_blocks_until_its_scatter_is_over"),
    Guard("abort-ends-load", "asyncllm/engine/remote.py", "load.race.is_over = True", "pass",
          "tests/mutate/test_endings.py::test_chunks_that_arrive_after_an_abort_are_written_nowhere"),

    Guard("draft-acceptance", "asyncllm/engine/sampler.py", "tokens[row] != guess", "guess is None",
          "tests/engine/test_speculation.py::test_the_same_bits_whatever_is_guessed[{}-greedy]"),
]
# fmt: on
