from tests.mutate.guard import Guard

RECURRENT, SCHEDULING = "kvcache/groups/recurrent/", "asyncllm/engine/scheduling/"
STATES, TABLES, POLICY, MANAGER = (f"{RECURRENT}{name}.py" for name in ("states", "tables", "policy", "manager"))
RACE, TESTS = "asyncllm/engine/offload/snapshot_race.py", "tests/engine/scheduling/"
SIMULATED, PROMISED = TESTS + "test_states.py::", TESTS + "test_snapshot_policy.py::"
STORM = SIMULATED + "test_every_request_ends_right_and_no_state_leaks_has_two_writers_or_is_read_at_another_position"
LATE_MASK = SIMULATED + "test_a_row_whose_mask_was_late_goes_back_one_state_or_else_starts_again"
SMALL_POOL = PROMISED + "test_in_a_small_pool_the_answers_snapshot_does_not_evict_the_prompts"

# fmt: off
GUARDS = [
    Guard("states-way-back", STATES, "self._sources[planned] = self._copies.pop(planned)",
          "self._sources[planned] = self._copies.pop(max(self._copies))", STORM),
    Guard("states-no-way-back", SCHEDULING + "scheduler.py", "that far\n                self._preempt(sequence)",
          "that far\n                pass", LATE_MASK),
    Guard("states-undo-whole-step", STATES, "if stop - undoable == start > 0 and", "if False and", LATE_MASK),
    Guard("states-copy-in-flight", STATES, "keep=range(computed + 1, planned + 1)", "keep=range(0)", STORM),
    Guard("states-source-in-flight", STATES, "keep=range(computed, planned + 1)", "keep=range(0)", STORM),
    Guard("states-second-source", STATES, "self._release(self._sources, keep=range(0))", "pass",
          SIMULATED + "test_a_load_goes_on_from_a_local_hit_and_lets_go_of_that_snapshot"),
    Guard("states-publish-computed", TABLES, " if position <= computed)", ")", STORM),
    Guard("states-rejected-snapshot", TABLES, "if computed < at <= planned}", "if computed < at}", STORM),
    Guard("states-whole-snapshot", RECURRENT + "snapshots.py", "len(blocks) == len(self.pages)", "blocks", STORM),
    Guard("states-room-for-hit", MANAGER, "most + 1 + 2 * self._state_blocks <= self.pool.num_blocks", "True",
          SIMULATED + "test_a_prompt_that_leaves_no_room_for_a_snapshot_does_without_its_hit"),
    Guard("states-promised", MANAGER, "spare + promised", "spare",
          SIMULATED + "test_loads_that_start_together_all_have_room_for_their_snapshots"),
    Guard("states-draft-room", TABLES, "// (2 * self._states.size)", "// self._states.size",
          SIMULATED + "test_drafts_leave_the_prefix_cache_half_of_the_room"),
    Guard("states-no-cache", SCHEDULING + "scheduler.py", "if not (self._prefix_caching or self._offload):",
          "if False:", SIMULATED + "test_without_any_cache_no_step_writes_a_snapshot"),
    Guard("states-race-last-token", RACE, "(len(sequence.tokens) - 1) //", "len(sequence.tokens) //",
          SIMULATED + "test_a_snapshot_at_the_prompts_very_end_is_of_no_use"),
    Guard("states-race-fork", RACE, "if found := runs(", "if found := [] and runs(",
          SIMULATED + "test_kv_without_a_snapshot_is_not_fetched_but_gets_one_for_the_next_time"),
    Guard("states-answer-piles-up", TABLES, "self._cache.drop(self._replaceable)", "pass",
          PROMISED + "test_a_long_answer_leaves_a_snapshot_at_each_interval_and_one_at_its_end"),
    Guard("states-answer-ended", TABLES, "elif has_ended:", "elif False:",
          PROMISED + "test_the_answers_snapshot_stays_where_it_was_when_the_answer_ended"),
    Guard("states-answer-of-another", TABLES, "None if self._cache.find(digest) else digest", "digest",
          PROMISED + "test_an_answer_does_not_drop_the_snapshot_of_an_earlier_one_that_it_passes"),
    Guard("states-answer-drafts", TABLES, "max((stop - undoable) // size,", "max(stop // size,",
          PROMISED + "test_the_answers_snapshot_keeps_up_with_drafts_that_pass_several_blocks"),
    Guard("states-prompt-fresh", TABLES, "if any(wanted.values()) and", "if False and", SMALL_POOL),
    Guard("states-prompt-room", TABLES, " and self._has_room_to_follow()", "", SMALL_POOL),
    Guard("states-eviction-order", TABLES, "self._cache.touch(self._digest(position))", "pass",
          PROMISED + "test_a_prompt_is_evicted_from_its_end_so_that_each_snapshot_stays_with_its_kv"),
    Guard("states-fork-earlier", POLICY, "consider(matched - self._grid.block_size,", "consider(matched,",
          PROMISED + "test_the_third_question_is_a_hit_even_if_only_the_first_two_begin_alike"),
    Guard("states-fork-for-waiting", SCHEDULING + "pending_prefixes.py",
          "self._producers[last].tables.expect_fork(shared * self._block_size)", "pass",
          PROMISED + "test_prompts_that_arrive_together_compute_their_prefix_once_and_then_run_side_by_side"),
    Guard("states-wait-behind-cached", SCHEDULING + "pending_prefixes.py", "elif index >= hit.matched:", "else:",
          PROMISED + "test_prompts_that_arrive_while_the_first_is_in_their_prefix_wait_for_it"),
    Guard("states-fork-in-full-step", SCHEDULING + "scheduler.py", "self._defer_waiting()", "pass",
          PROMISED + "test_prompts_that_arrive_while_the_first_is_in_their_prefix_wait_for_it"),
    Guard("states-not-one-by-one", MANAGER, "least_gain = LEAST_GAIN", "least_gain = 1",
          PROMISED + "test_sixteen_answers_compute_their_prompt_once_and_start_together"),
    Guard("states-cost-of-copies", SCHEDULING + "cost_model.py", "(2 * sequences + drafted)", "2 * sequences",
          TESTS + "test_cost_of_states.py::test_each_draft_row_is_known_to_write_a_copy_of_the_state"),
]
# fmt: on
