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
OFFLOAD = "tests/engine/offload/test_offload.py::"
KEY = OFFLOAD + "test_a_key_covers_all_that_shapes_the_kv_and_nothing_else"
ADAPTER_KEY = "tests/lora/test_serving.py::test_stored_kv_is_keyed_by_contents"
CHUNK = "tests/connectors/test_chunk.py::"
SHUTDOWN = "tests/engine/test_endings.py::test_streams_end_then_stores_flush_then_steps_end_then_memory_goes"
SCHEDULER = "tests/engine/scheduling/test_scheduler.py::"
STORM = SCHEDULER + "test_every_request_ends_right_and_no_block_leaks_or_has_two_writers"
BLOCKS = "tests/kvcache/test_blocks.py::"
RACE = "tests/engine/offload/test_race.py::"
INTERRUPTS = "tests/engine/test_interrupts.py::"
SANDBOX = "tests/structured/test_sandbox.py::"
EACH_LIMIT = SANDBOX + "test_each_limit_holds_at_the_first_mask_and_at_a_later_one"
TURNS = SANDBOX + "test_a_cheap_mask_does_not_queue_behind_every_costly_or_new_one"
LATE_MASK = SANDBOX + "test_a_late_mask_holds_up_nobody_and_changes_no_bit[None]"
CONSTRAINTS = "tests/structured/test_constraints.py::"
DATES = CONSTRAINTS + "test_a_date_exists_beside_a_pattern_and_wherever_a_ref_finds_it"
SCRAPE = "tests/engine/metrics/test_races.py::test_a_scrape_from_another_thread_sees_all_of_an_event_or_none"
PROMPT = "tests/chat/test_prompt.py::"
TEMPLATES = "tests/text/test_template_sandbox.py::"
BUDGET = "tests/server/http/test_budget.py::"
CONNECTION = "tests/server/http/test_connection.py::"
HELD = CONNECTION + "test_what_a_connection_can_make_the_server_hold_is_bounded"
BAD_FILE = "tests/cli/test_serve.py::test_a_bad_file_or_flag_is_named_before_the_model_loads"
PIECES = "tests/text/test_pieces.py::"
BOUNDS = "tests/engine/offload/test_store_bounds.py::"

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
    Guard("slot-reference-low", "ops/reference/backend.py", "slots == slot,", "slots.clamp(min=0) == slot,", REFERENCE_SLOTS),
    Guard("slot-reference-high", "ops/reference/backend.py", "slots == slot,", "slots.clamp(max=stack.slots - 1) == slot,",
          REFERENCE_SLOTS),

    Guard("int8-weight-length", "ops/cpu/src/int8_format.h", "length / kWeightLength, ", "", OVERFLOW),
    Guard("int8-input-length", "ops/cpu/src/int8_format.h", "(1.0f / kInputLength)", "0", OVERFLOW),

    Guard("mock-handoff", "mocks/listener.py", "with self._handoff:", "if True:",
          "tests/mocks/test_mock.py::test_two_stoppers_held_inside_the_handoff_have_one_owner"),
    Guard("pool-lock", "ops/pool.py", "threading.Lock()", "threading.Semaphore(1000)",
          "tests/ops/test_pool.py::test_a_second_thread_cannot_enter_while_one_reclaims"),
    Guard("pool-pre-grow", "ops/cuda/graphs.py", "pool.pre_grow(pool.step_demand())", "pass",
          "tests/cuda/test_backend.py::test_a_capture_makes_no_driver_call_thanks_to_pre_growing"),
    Guard("metrics-lock", "asyncllm/engine/metrics/collector.py", "with self._lock:\n            self._generated_tokens",
          "if True:\n            self._generated_tokens", SCRAPE),

    Guard("key-tokens", "kvcache/identity.py", "*self._tokens[end - self._span : end]", "*[0] * self._span", KEY),
    Guard("key-chain", "kvcache/identity.py", "digests[-1]", "digests[0]", KEY),
    Guard("key-salt", "kvcache/identity.py", " + cache_salt.encode()", "",
          "tests/kvcache/test_blocks.py::test_no_salt_can_pass_for_another_or_for_none"),
    Guard("key-salt-stored", "connectors/formats/sealed.py", "root_digest(cache_salt)", "root_digest(None)", KEY),
    Guard("key-weights", "asyncllm/models/loader.py", "if self._digest:", "if False:", KEY),
    Guard("key-config", "asyncllm/worker/startup.py", "config.describe_kv(limits.context)", 'b""', KEY),
    Guard("key-dtype", "connectors/chunk.py", "{spec.dtype} ", "",
          CHUNK + "test_a_chunk_of_another_spec_with_the_same_size_fails"),
    Guard("key-quantization", "asyncllm/worker/startup.py", "{ops.quantization}", "",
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
    Guard("shutdown-memory-last", "asyncllm/worker/runner.py", "self.stop()\n        self.ops.close()",
          "self.ops.close()\n        self.stop()", SHUTDOWN),

    Guard("abort-holds-blocks", "asyncllm/engine/offload/load.py", "[block for block in blocks if block >= 0]", "[]",
          OFFLOAD + "test_an_aborted_load_keeps_its_blocks_until_its_scatter_is_over"),
    Guard("abort-ends-load", "asyncllm/engine/offload/kv_offload.py", "load.race.is_over = True", "pass",
          "tests/engine/test_endings.py::test_chunks_that_arrive_after_an_abort_are_written_nowhere"),

    Guard("draft-acceptance", "asyncllm/worker/sampler.py", "tokens[row] != guess", "guess is None",
          "tests/engine/scheduling/test_speculation.py::test_the_same_bits_whatever_is_guessed[{}-greedy]"),
    Guard("draft-index-cap", "asyncllm/engine/scheduling/speculation.py", "self._keep_to_the_cap()", "pass",
          "tests/engine/scheduling/test_speculation.py::test_all_indexes_together_keep_to_a_cap_and_to_the_latest_tokens"),

    Guard("scheduler-writer-keeps", "asyncllm/engine/scheduling/scheduler.py",
          "remove(sequence)\n            if not sequence.writers:", "remove(sequence)\n            if True:", STORM),
    Guard("scheduler-drain-first", "asyncllm/engine/scheduling/scheduler.py", "if self._in_flight:\n                return False",
          "if False:\n                return False", STORM),
    Guard("scheduler-last-token", "asyncllm/engine/scheduling/scheduler.py", "(length - 1) // size", "length // size",
          SCHEDULER + "test_what_a_second_request_finds_in_the_cache"),
    Guard("scheduler-needs-result", "asyncllm/engine/scheduling/scheduler.py", " or step.needs_result", "", STORM),
    Guard("scheduler-wrong-drafts", "asyncllm/engine/scheduling/scheduler.py", "self._drop_drafts(sequence)", "pass", STORM),
    Guard("scheduler-reset", "asyncllm/engine/scheduling/scheduler.py",
          "step.sequences:\n                sequence.cacheable = False", "step.sequences:\n                pass",
          SCHEDULER + "test_a_step_that_lands_after_a_reset_does_not_refill_the_cache"),
    Guard("scheduler-redo-row", "asyncllm/engine/scheduling/scheduler.py", "sequence.redo_last_row()", "pass", STORM),
    Guard("scheduler-late-promise", "asyncllm/engine/scheduling/scheduler.py", "self._promises.withdraw(sequence)  #", "pass  #",
          LATE_MASK),
    Guard("scheduler-park", "asyncllm/engine/scheduling/scheduler.py", "self._park_stalled():", "False:",
          SANDBOX + "test_a_stalled_answer_gives_its_seat_to_one_that_waits"),

    Guard("blocks-shared-room", "kvcache/blocks.py", " + sum(block in self._cached for block in shared)", "",
          BLOCKS + "test_cached_blocks_that_are_to_be_shared_do_not_count_as_room"),
    Guard("blocks-readers", "kvcache/blocks.py", "self._holders[block] += 1", "pass", STORM),
    Guard("blocks-held-not-cached", "kvcache/blocks.py", "del self._cached[block]", "pass", STORM),
    Guard("blocks-evicted-unfound", "kvcache/blocks.py", "del self._index[self._digests.pop(block)]",
          "self._digests.pop(block)", STORM),
    Guard("blocks-tail-first", "kvcache/blocks.py", "reversed(blocks)", "blocks",
          BLOCKS + "test_the_least_recently_used_goes_first_and_a_tail_before_its_head"),
    Guard("blocks-reset", "kvcache/blocks.py", "self._index.clear()", "pass", STORM),

    Guard("race-stop-at-claim", "asyncllm/engine/offload/race.py", "stops.append(self._claims[index].start)", "pass", STORM),
    Guard("race-untouched-block", "asyncllm/engine/offload/race.py", "-(-self.sequence.planned // self._block_size)",
          "(self.sequence.planned // self._block_size)", STORM),
    Guard("race-failed-chunk", "asyncllm/engine/offload/race.py", "if landed and not", "if not", STORM),
    Guard("race-skip-after-steps", "asyncllm/engine/offload/race.py", "sequence.computed != span.start", "False", STORM),
    Guard("race-last-token", "asyncllm/engine/offload/race.py", "len(sequence.tokens) - 1)", "len(sequence.tokens))",
          SCHEDULER + "test_a_sequence_that_is_loading_holds_nobody_up"),
    Guard("race-deadline", "asyncllm/engine/offload/race.py", "now < self.deadline and ", "",
          RACE + "test_a_silent_store_costs_the_grace_and_seven_percent_and_the_steps_then_grow"),

    Guard("interrupt-deferred", "asyncllm/engine/interrupts.py", "self._deferring(handler))", "handler)",
          "tests/engine/test_torn_changes.py::test_ctrl_c_waits_for_the_end_of_a_change"),
    Guard("interrupt-torn", "asyncllm/engine/interrupts.py", "self._on_torn(error)", "pass",
          "tests/engine/test_torn_changes.py::test_a_change_that_is_cut_short_stops_the_engine"),
    Guard("interrupt-last-turn", "asyncllm/engine/core.py", "self._guard.deliver()", "pass",
          INTERRUPTS + "test_ctrl_c_in_the_loops_last_turn_is_not_kept_for_its_next_run"),
    Guard("interrupt-fork", "asyncllm/engine/core.py", "os.register_at_fork(after_in_child=_disown_all)", "",
          INTERRUPTS + "test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on[generate-used]"),

    Guard("grammar-time", "asyncllm/structured/worker.py", "limit + REPLAY_SECONDS * len(call.tokens)", "0",
          EACH_LIMIT + "[time]"),
    Guard("grammar-memory", "asyncllm/structured/worker.py", "_data_bytes() + limits.memory_bytes", "2**32",
          EACH_LIMIT + "[memory]"),
    Guard("grammar-blame", "asyncllm/structured/lanes.py", "if may_be_innocent:", "if False:",
          SANDBOX + "test_a_worker_that_fills_up_is_replaced_and_nobody_is_blamed"),
    Guard("grammar-fair-turns", "asyncllm/structured/lanes.py", "(turn, walk.seconds, ", "(0, 0, ", TURNS),
    Guard("grammar-first-turns", "asyncllm/structured/lanes.py", "self._first_turn(walk) if", "self._clock if", TURNS),
    Guard("grammar-forget", "asyncllm/engine/scheduling/scheduler.py", "sequence.guide.close()", "pass",
          SANDBOX + "test_only_running_answers_have_matchers"),
    Guard("grammar-lone-answer", "asyncllm/structured/grammar.py", "_compiled.cache_clear()", "raise",
          SANDBOX + "test_a_long_answer_is_rebuilt_though_llguidance_has_no_budget_for_it_in_one_go"),
    Guard("grammar-no-wait", "asyncllm/structured/guides.py", "deadline - time.monotonic()", "30", LATE_MASK),
    Guard("grammar-wake", "asyncllm/structured/guides.py", "lambda _: wake()", "lambda _: None",
          SANDBOX + "test_a_late_mask_wakes_the_engine"),
    Guard("grammar-ctrl-c", "asyncllm/structured/sandbox.py", "start_new_session=True", "start_new_session=False",
          SANDBOX + "test_the_processes_are_light_outlive_ctrl_c_and_end_with_a_killed_engine"),
    Guard("grammar-date-pattern", "asyncllm/structured/narrow.py", '[*others, {"pattern": _FORMATS[name]}]',
          '[*others, {"format": name}]', DATES + "[pattern]"),
    Guard("grammar-ref-anywhere", "asyncllm/structured/lark.py", "found += new", "pass", DATES + "[components]"),
    Guard("bad-words-unspaced", "asyncllm/structured/masks.py", "yield tokens[len(line_break) :]", "pass",
          CONSTRAINTS + "test_a_bad_word_is_banned_without_the_space_that_its_tokenizer_adds"),
    Guard("bad-words-padding", "asyncllm/structured/masks.py", ", *padding]", "]",
          CONSTRAINTS + "test_the_bits_past_the_vocabulary_are_not_taken_for_tokens"),

    Guard("chat-missing-part", "asyncllm/chat/skeleton.py", "if number not in found", "if False",
          PROMPT + "test_what_cannot_reach_the_prompt_is_refused_by_name"),
    Guard("chat-developer", "asyncllm/chat/prompt.py", "chat = developer_as_system(chat)", "pass",
          PROMPT + "test_a_chat_is_reworded_only_as_far_as_its_template_needs"),
    Guard("chat-thought-ban", "asyncllm/chat/thinking.py", "if dialect.thoughts:", "if False:",
          "tests/chat/test_entry_points.py::test_with_no_effort_a_model_that_wants_to_think_cannot"),
    Guard("sandbox-dict", "asyncllm/text/template_sandbox.py", "dict=_Dict(), ", "",
          TEMPLATES + "test_what_transformers_forbids_is_forbidden"),
    Guard("sandbox-plain-data", "asyncllm/text/chat_template.py", "plain_data(variables)", "variables",
          TEMPLATES + "test_no_method_of_a_callers_object_can_be_reached"),
    Guard("embedding-skip-writing", "asyncllm/llm.py", "=params.skip_writing_prefix_cache", "=None",
          "tests/server/openai/test_embeddings.py::test_an_input_can_be_kept_out_of_every_cache_and_from_reading_them"),
    Guard("chat-result-order", "asyncllm/chat/conversation.py", "places.get(result.call_id, len(places))", "0",
          PROMPT + "test_results_are_shown_in_the_order_of_their_calls"),
    Guard("chat-greeting", "asyncllm/chat/prompt.py", "chat = user_speaks_first(chat)", "pass",
          PROMPT + "test_a_greeting_is_not_taken_for_the_users"),
    Guard("chat-json-limit", "asyncllm/chat/json_limit.py", "if self._values_left < 0:", "if False:",
          "tests/chat/test_json_limit.py::test_json_that_would_be_far_larger_when_parsed_or_indented_is_refused"),

    Guard("config-is-causal", "asyncllm/models/fields.py", '"is_causal": (True,),', "",
          "tests/models/test_fields.py::test_what_would_compute_something_else_is_refused"),
    Guard("longrope-default", "asyncllm/worker/startup.py", "or config.default_context", "or config.max_positions",
          "tests/models/test_families.py::test_longrope_takes_its_long_factors_only_when_asked_for_a_long_context"),
    Guard("pool-after-weights", "asyncllm/worker/memory.py", "left = memory.available", "left = memory.total",
          "tests/worker/test_memory.py::test_the_pool_is_sized_from_what_the_weights_leave"),
    Guard("adapter-leak", "asyncllm/lora/peft.py", ', backend="pread"', "",
          "tests/lora/test_reading.py::test_reading_an_adapter_again_and_again_leaks_nothing"),
    Guard("added-tokens", "asyncllm/text/tokenizer_config.py", 'config["added_tokens_decoder"] or {}', "{}",
          "tests/text/test_tokenizer_config.py::test_settings"),

    Guard("door-host", "asyncllm/server/app.py", "allowed_hosts is not None or not api_keys", "allowed_hosts",
          "tests/server/http/test_hosts.py::test_only_local_names_are_answered_by_default"),
    Guard("door-variable", "asyncllm/cli/serve.py", '"VLLM_API_KEY" in os.environ', "False",
          "tests/cli/test_serve.py::test_the_variable_holds_one_key_and_never_none"),
    Guard("door-null-key", "asyncllm/cli/config_file.py", '== "Access"', '== ""', BAD_FILE),
    Guard("config-twice", "asyncllm/cli/config_file.py", "if key.value in names[:index]:", "if False:", BAD_FILE),

    Guard("budget-upload", "asyncllm/server/http/budget.py", "budget.in_bodies + self._received + 2 * size > most", "False",
          BUDGET + "test_stalled_uploads_get_a_part_of_the_budget_and_others_go_on"),
    Guard("budget-deadline", "asyncllm/server/http/body.py", "min(earned, anyio.current_time() + PATIENCE_SECONDS)",
          "earned", BUDGET + "test_a_body_has_a_deadline[False]"),
    Guard("budget-trickle", "asyncllm/server/http/body.py", "min(earned, anyio.current_time() + PATIENCE_SECONDS)",
          "anyio.current_time() + PATIENCE_SECONDS", BUDGET + "test_a_body_has_a_deadline[True]"),
    Guard("budget-wait", "asyncllm/server/http/budget.py", "if not granted.is_set():", "if False:",
          BUDGET + "test_a_long_text_waits_for_the_memory_to_be_tokenized[False]"),
    Guard("budget-queue", "asyncllm/server/openai/generation.py", "size += held_bytes(stream)", "pass",
          BUDGET + "test_queued_requests_fill_the_budget_and_one_that_never_fits_is_told_so"),
    Guard("budget-growth", "asyncllm/server/http/budget.py", "key=lambda one: -one.size", "key=lambda one: one.size",
          BUDGET + "test_the_largest_request_ends_when_answers_outgrow_the_budget[False]"),
    Guard("budget-no-cycle", "asyncllm/engine/requests/request.py", "weakref.ref(request)", "lambda: request",
          BUDGET + "test_a_waiting_request_holds_no_more_than_its_charge_and_frees_it_at_once[long prompt]"),
    Guard("budget-deadlock", "asyncllm/server/http/budget.py", "total * RESERVATION_SHARE", "total * 0.7",
          BUDGET + "test_bodies_that_fill_their_share_together_are_all_served"),
    Guard("budget-garbage", "asyncllm/server/http/budget.py", "call_soon(gc.collect)", "call_soon(int)",
          BUDGET + "test_what_cancelled_requests_leave_in_cycles_is_collected"),
    Guard("connection-head-deadline", "asyncllm/server/http/connection.py", "(HEAD_SECONDS, self", "(60, self",
          CONNECTION + "test_a_head_has_a_deadline[first]"),
    Guard("connection-head-size", "asyncllm/server/http/connection.py", "self._unparsed_bytes > MAX_HEAD_BYTES", "False",
          HELD + "[one endless header]"),
    Guard("connection-pipeline", "asyncllm/server/http/connection.py", "len(self.pipeline) >= MAX_PIPELINED", "False",
          HELD + "[many pipelined]"),
    Guard("connection-room", "asyncllm/server/http/connection.py", "len(self.open) > self.most or ", "",
          CONNECTION + "test_stalled_clients_make_room_for_others[silent]"),
    Guard("pieces-agree", "asyncllm/text/pieces.py", "places != [place for place in following.head if place in middle]",
          "False", PIECES + "test_long_runs_across_the_cuts_have_the_ids_of_the_whole"),
    Guard("tokenizer-cache", "asyncllm/text/tokenizer.py", "backend.model._resize_cache(CACHED_WORDS)", "pass",
          "tests/text/test_tokenizer.py::test_new_words_do_not_pile_up_in_the_librarys_cache"),
    Guard("pieces-white-space", "asyncllm/text/pieces.py", "one.isspace() or ", "",
          PIECES + "test_white_space_that_a_later_line_break_regroups_is_not_cut"),
    Guard("pieces-accents", "asyncllm/text/pieces.py", " or unicodedata.combining(one)", "",
          PIECES + "test_accents_that_a_later_one_reorders_are_not_cut"),

    Guard("store-hung-exit", "connectors/daemon_pool.py", "daemon=True", "daemon=False",
          BOUNDS + "test_sigterm_ends_a_server_whose_folder_hangs"),
    Guard("store-lm-budget", "asyncllm/engine/offload/kv_offload.py", " or LM_WRITE_BUDGET_BYTES", "",
          BOUNDS + "test_lm_has_a_write_budget_by_default"),
    Guard("store-loop-ends", "connectors/tiers/tier.py", "await self._write_all(store, FLUSH_SECONDS)", "pass",
          BOUNDS + "test_queued_chunks_are_written_when_the_loop_ends"),
    Guard("store-stuck", "connectors/tiers/tier.py", " and self._is_stuck(self._session)", " and False",
          BOUNDS + "test_a_tier_recovers_from_what_an_interrupt_can_lose"),
    Guard("store-evicts-in-vain", "connectors/stores/chunk_folder.py", " and time.monotonic() >= self._evicts_again_at", "",
          "tests/connectors/stores/test_disk.py::test_a_disk_that_stays_full_does_not_empty_the_folder"),
    Guard("store-late-read", "connectors/stores/disk.py", "0 if self.abandoned.is_set() else write()", "write()",
          "tests/connectors/stores/test_disk.py::"
          "test_a_cancelled_get_does_not_wait_for_a_hung_read_which_then_leaves_the_buffer_alone"),
    Guard("store-full-disk", "connectors/stores/chunk_folder.py", "error.errno in _DISK_FULL and", "False and",
          "tests/connectors/stores/test_disk.py::test_a_full_disk_evicts"),
    Guard("store-folder-cap", "connectors/stores/chunk_folder.py", "cap = _recorded(file)", "cap = None",
          "tests/connectors/stores/test_disk.py::test_a_writer_that_is_told_no_cap_keeps_the_folders"),
]
# fmt: on
