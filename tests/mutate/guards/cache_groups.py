from tests.mutate.guard import Guard

GROUPS, OFFLOAD = "kvcache/groups/", "asyncllm/engine/offload/"
SCHEDULER, RACE = "asyncllm/engine/scheduling/scheduler.py", OFFLOAD + "window_race.py"
SIMULATED = "tests/engine/scheduling/test_groups.py::"
STORM = SIMULATED + "test_every_request_ends_right_and_no_block_leaks_has_two_writers_or_is_read_once_freed[(0, 5, 5)]"
ENGINE = "tests/engine/offload/test_windows.py::"

# fmt: off
GUARDS = [
    Guard("groups-window-edge", GROUPS + "retention.py", "position + 1 - self.window", "position + 2 - self.window",
          STORM),
    Guard("groups-slide-by-computed", SCHEDULER, "slide(sequence.computed)", "slide(sequence.planned)", STORM),
    Guard("groups-slide", SCHEDULER, "sequence.tables.slide(sequence.computed)", "pass",
          SIMULATED + "test_a_long_prompt_holds_a_window_and_a_step_and_no_more"),
    Guard("groups-own-digest", GROUPS + "tables.py", "digest + group.to_bytes(2) if group else digest", "digest",
          STORM),
    Guard("groups-whole-window", GROUPS + "manager.py", "blocks = index", "pass",
          SIMULATED + "test_a_hit_ends_at_the_latest_point_whose_windows_are_all_there"),
    Guard("groups-promised", GROUPS + "manager.py", " + promised", "",
          SIMULATED + "test_a_prompt_waits_while_an_earlier_one_still_needs_the_room_for_its_windows"),
    Guard("groups-wait-for-copy", SCHEDULER, "len(self.running) == 1", "False",
          SIMULATED + "test_a_sequence_that_runs_alone_waits_for_the_blocks_that_a_copy_holds"),
    Guard("groups-evict-first", GROUPS + "tables.py", "cache_salt, is_expendable)", "cache_salt)",
          SIMULATED + "test_in_a_full_pool_a_long_prompt_evicts_its_own_old_windows_and_not_other_prompts"),
    Guard("groups-keep-last-window", "kvcache/blocks.py", "self._expendable.difference_update(blocks)", "pass",
          SIMULATED + "test_the_end_of_a_long_answer_is_kept_for_the_next_turn"),
    Guard("groups-keep-held-copy", "kvcache/blocks.py", "and copy in self._cached:", "and False:",
          SIMULATED + "test_answers_share_a_prompt_that_was_computed_again_for_lack_of_its_window"),
    Guard("groups-keep-no-old-copy", "kvcache/blocks.py", "if block not in self._expendable:", "if True:",
          "tests/kvcache/test_blocks.py::test_a_block_that_is_computed_twice_is_expendable_only_if_both_copies_are"),
    Guard("groups-keep-loaded", GROUPS + "retention.py", "position - position % self.block_size", "position",
          SIMULATED + "test_a_loaded_prompt_hits_locally_from_then_on"),
    Guard("groups-parting-point", GROUPS + "manager.py", "(hit.blocks, hit.matched)", "(hit.blocks,)",
          SIMULATED + "test_in_a_full_pool_the_window_where_two_prompts_have_parted_is_kept_for_the_third"),
    Guard("groups-evict-side-by-side", GROUPS + "tables.py", "self.other_blocks and not any(self.firsts)", "False",
          SIMULATED + "test_a_sequence_preempted_within_its_window_loses_only_the_blocks_that_others_need"),
    Guard("groups-race-claims", RACE, " for group in read if self._claimed[group])", " for group in ())", STORM),
    Guard("groups-race-hop-after-steps", RACE, "sequence.computed == sequence.planned ==", "sequence.planned ==",
          STORM),
    Guard("groups-race-corrupt", RACE, "store is not None and not", "not", STORM),
    Guard("groups-race-leak", RACE, "super().cancel()\n        self._give_up()", "super().cancel()", STORM),
    Guard("groups-race-give-up", RACE, "if is_out_of_blocks and", "if False and",
          SIMULATED + "test_a_window_that_leaves_the_steps_no_room_is_given_up"),
    Guard("groups-race-own-plan", RACE, "if self._is_late or not", "if not",
          SIMULATED + "test_a_stalled_tier_that_offers_more_does_not_keep_a_sound_ones_window_away"),
    Guard("groups-whole-chunk-kept", GROUPS + "retention.py", " - oldest % self.run_blocks", "",
          ENGINE + "test_a_window_that_is_shorter_than_a_chunk_is_kept_until_an_answer_fills_that"),
    Guard("groups-freed-not-saved", GROUPS + "tables.py", "indexes.start < self.firsts[group]", "False",
          ENGINE + "test_a_slow_store_gets_no_block_that_was_reused_after_it_left_the_window"),
    Guard("groups-part-key", "connectors/formats/sealed.py", "part_digest(digest, part.layers)", "digest",
          "tests/kvcache/test_layout.py::test_the_keys_of_parts_stay_what_they_are"),
    Guard("groups-release-chunks", OFFLOAD + "window_load.py", "return earlier | ", "return ",
          "tests/promises/test_stored.py::test_a_folder_is_hit_whole[gemma3]"),
    Guard("groups-vllm", "asyncllm/engine/build_worker.py", "    _check_sharing(args, whole)\n", "",
          ENGINE + "test_layers_of_different_shapes_go_to_a_store_of_whole_chunks_but_not_to_vllm[gemma4]"),
]
# fmt: on
