from tests.mutate.guard import Guard

OFFLOAD = "tests/engine/offload/test_offload.py::"
KEY = OFFLOAD + "test_a_key_covers_all_that_shapes_the_kv_and_nothing_else"
SHUTDOWN = "tests/engine/test_endings.py::test_streams_end_then_stores_flush_then_steps_end_then_memory_goes"
SCHEDULER = "tests/engine/scheduling/test_scheduler.py::"
STORM = SCHEDULER + "test_every_request_ends_right_and_no_block_leaks_or_has_two_writers"
BLOCKS = "tests/kvcache/test_blocks.py::"
RACE = "tests/engine/offload/test_race.py::"
INTERRUPTS = "tests/engine/test_interrupts.py::"
SANDBOX = "tests/structured/test_sandbox.py::"
LATE_MASK = SANDBOX + "test_a_late_mask_holds_up_nobody_and_changes_no_bit[None]"
SCRAPE = "tests/engine/metrics/test_races.py::test_a_scrape_from_another_thread_sees_all_of_an_event_or_none"
BUDGET = "tests/server/http/test_budget.py::"
BOUNDS = "tests/engine/offload/test_store_bounds.py::"

# fmt: off
GUARDS = [
    Guard("metrics-lock", "asyncllm/engine/metrics/recorder.py", "with self.lock:\n            self.generated_tokens",
          "if True:\n            self.generated_tokens", SCRAPE),
    Guard("key-tokens", "kvcache/identity.py", "*self._tokens[end - self._span : end]", "*[0] * self._span", KEY),
    Guard("key-chain", "kvcache/identity.py", "digests[-1]", "digests[0]", KEY),
    Guard("key-salt", "kvcache/identity.py", " + cache_salt.encode()", "",
          "tests/kvcache/test_blocks.py::test_no_salt_can_pass_for_another_or_for_none"),
    Guard("key-config", "asyncllm/engine/build.py", "config.describe_kv(limits.context)", 'b""', KEY),
    Guard("key-quantization", "asyncllm/engine/build.py", "{weight_format.kv_identity}", "",
          "tests/models/test_int8.py::test_its_stored_chunks_are_its_own"),
    Guard("shutdown-streams-first", "asyncllm/engine/shutdown.py",
          'self._loop.stop(EngineDeadError("the engine was shut down"))\n            self._closing', "self._closing",
          SHUTDOWN),
    Guard("shutdown-flush", "asyncllm/engine/shutdown.py", "await self._offload.aclose(timeout)", "pass", SHUTDOWN),
    Guard("shutdown-memory-last", "asyncllm/worker/executor.py", "self.stop()\n        self._ops.close()",
          "self._ops.close()\n        self.stop()", SHUTDOWN),
    Guard("abort-holds-blocks", "asyncllm/engine/offload/load.py", "[block for block in blocks if block >= 0]", "[]",
          OFFLOAD + "test_an_aborted_load_keeps_its_blocks_until_its_scatter_is_over"),
    Guard("abort-ends-load", "asyncllm/engine/offload/kv_offload.py", "load.race.cancel()", "pass",
          "tests/engine/test_endings.py::test_chunks_that_arrive_after_an_abort_are_written_nowhere"),
    Guard("draft-acceptance", "asyncllm/worker/sampler.py", "tokens[row] != guess", "guess is None",
          "tests/engine/scheduling/test_speculation.py::test_the_same_bits_whatever_is_guessed[{}-greedy]"),
    Guard("draft-index-cap", "asyncllm/engine/scheduling/speculation.py", "self._keep_to_the_cap()", "pass",
          "tests/engine/scheduling/test_speculation.py::test_all_indexes_together_keep_to_a_cap_and_to_the_latest_tokens"),
    Guard("scheduler-writer-keeps", "asyncllm/engine/scheduling/scheduler.py",
          "remove(sequence)\n            if not sequence.steps_in_flight:", "remove(sequence)\n            if True:",
          STORM),
    Guard("scheduler-drain-first", "asyncllm/engine/scheduling/scheduler.py",
          "if self._in_flight:\n                return False", "if False:\n                return False", STORM),
    Guard("scheduler-last-token", "asyncllm/engine/scheduling/scheduler.py", "(length - 1) // size", "length // size",
          SCHEDULER + "test_what_a_second_request_finds_in_the_cache"),
    Guard("scheduler-needs-result", "asyncllm/engine/scheduling/scheduler.py", " or step.needs_result", "", STORM),
    Guard("scheduler-wrong-drafts", "asyncllm/engine/scheduling/scheduler.py", "self._drop_drafts(sequence)", "pass",
          STORM),
    Guard("scheduler-reset", "asyncllm/engine/scheduling/scheduler.py",
          "step.sequences:\n                sequence.cacheable = False", "step.sequences:\n                pass",
          SCHEDULER + "test_a_step_that_lands_after_a_reset_does_not_refill_the_cache"),
    Guard("scheduler-redo-row", "asyncllm/engine/scheduling/scheduler.py", "sequence.rewind_to(sequence.planned - 1)",
          "pass", STORM),
    Guard("scheduler-late-promise", "asyncllm/engine/scheduling/scheduler.py",
          "self._pending_prefixes.withdraw(sequence)  #", "pass  #", LATE_MASK),
    Guard("scheduler-park", "asyncllm/engine/scheduling/scheduler.py", "self._park_stalled(step):", "False:",
          SANDBOX + "test_a_stalled_answer_gives_its_seat_to_one_that_waits"),
    Guard("blocks-shared-room", "kvcache/blocks.py", " + sum(block in self._cached for block in shared)", "",
          BLOCKS + "test_cached_blocks_that_are_to_be_shared_do_not_count_as_room"),
    Guard("blocks-readers", "kvcache/blocks.py", "self._holders[block] += 1", "pass", STORM),
    Guard("blocks-held-not-cached", "kvcache/blocks.py", "else:\n                del self._cached[block]", "else:", STORM),
    Guard("blocks-evicted-unfound", "kvcache/blocks.py", "del self._index[self._digests.pop(block)]",
          "self._digests.pop(block)", STORM),
    Guard("blocks-tail-first", "kvcache/blocks.py", "reversed(blocks)", "blocks",
          BLOCKS + "test_the_least_recently_used_goes_first_and_a_tail_before_its_head"),
    Guard("blocks-reset", "kvcache/blocks.py", "self._index.clear()", "pass", STORM),
    Guard("race-stop-at-claim", "asyncllm/engine/offload/race.py", "for claim in self._claims[index].values()",
          "for claim in ()", STORM),
    Guard("race-untouched-block", "asyncllm/engine/offload/race.py", "-(-self.sequence.planned // self._block_size)",
          "(self.sequence.planned // self._block_size)", STORM),
    Guard("race-failed-chunk", "asyncllm/engine/offload/race.py", "if store is not None and not", "if not", STORM),
    Guard("race-skip-after-steps", "asyncllm/engine/offload/race.py", "sequence.computed == sequence.planned and ", "",
          STORM),
    Guard("race-last-token", "asyncllm/engine/offload/race.py", "len(sequence.tokens) - 1)", "len(sequence.tokens))",
          SCHEDULER + "test_a_sequence_that_is_loading_holds_nobody_up"),
    Guard("race-deadline", "asyncllm/engine/offload/race.py", "now < self.deadline and ", "",
          RACE + "test_a_silent_store_costs_the_grace_and_seven_percent_and_the_steps_then_grow"),
    Guard("interrupt-deferred", "asyncllm/engine/interrupts.py", "self._deferring(handler))", "handler)",
          "tests/engine/test_torn_changes.py::test_ctrl_c_waits_for_the_end_of_a_change"),
    Guard("interrupt-torn", "asyncllm/engine/interrupts.py", "self._on_torn(error)", "pass",
          "tests/engine/test_torn_changes.py::test_a_change_that_is_cut_short_stops_the_engine"),
    Guard("interrupt-last-turn", "asyncllm/engine/loop.py", "self._guard.deliver()", "pass",
          INTERRUPTS + "test_ctrl_c_in_the_loops_last_turn_is_not_kept_for_its_next_run"),
    Guard("interrupt-fork", "asyncllm/engine/core.py", "os.register_at_fork(after_in_child=_disown_all)", "",
          INTERRUPTS + "test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on[generate-used]"),
    Guard("grammar-forget", "asyncllm/engine/scheduling/scheduler.py", "sequence.guide.close()", "pass",
          SANDBOX + "test_only_running_answers_have_matchers"),
    Guard("embedding-skip-writing", "asyncllm/llm.py", "=params.skip_writing_prefix_cache", "=None",
          "tests/server/openai/test_embeddings.py::test_an_input_can_be_kept_out_of_every_cache_and_from_reading_them"),
    Guard("longrope-default", "asyncllm/worker/startup.py", "or config.default_context", "or config.max_positions",
          "tests/models/test_families.py::test_longrope_takes_its_long_factors_only_when_asked_for_a_long_context"),
    Guard("pool-after-weights", "asyncllm/worker/memory.py", "left = memory.available", "left = memory.total",
          "tests/worker/test_memory.py::test_the_pool_is_sized_from_what_the_weights_leave"),
    Guard("budget-no-cycle", "asyncllm/engine/requests/request.py", "weakref.ref(request)", "lambda: request",
          BUDGET + "test_a_waiting_request_holds_no_more_than_its_charge_and_frees_it_at_once[long prompt]"),
    Guard("store-lm-budget", "asyncllm/engine/build.py", " or tuning.lm_write_budget_bytes", "",
          BOUNDS + "test_lm_has_a_write_budget_by_default"),
    Guard("shutdown-frees-memory-store", "asyncllm/engine/offload/kv_offload.py", "self.clear_own_tiers()", "pass",
          BOUNDS + "test_a_closed_engine_frees_its_memory_store"),
]
# fmt: on
