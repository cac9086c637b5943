from tests.mutate.guard import Guard

ENGINE, TIERS = "asyncllm/engine/offload/", "connectors/tiers/"
TAILS = "tests/engine/offload/test_tails.py::"
KEPT = "tests/engine/offload/test_retention.py::"
ERASE = "tests/engine/offload/test_erase.py::"
SECRET = "tests/engine/offload/test_secret.py::"
STORM = "tests/engine/scheduling/test_scheduler.py::test_every_request_ends_right_and_no_block_leaks_or_has_two_writers"
FORGED = SECRET + "test_a_forged_object_is_a_miss_and_is_replaced"
EARLIER = ERASE + "test_work_that_the_scheduler_has_not_seen_yet_leaves_nothing"
TIERS_TEST = "tests/engine/offload/test_tiers.py::"
REUSED = KEPT + "test_blocks_that_were_reused_meanwhile_are_not_written"

# fmt: off
GUARDS = [
    Guard("refresh-while-down", TIERS + "refresh_queue.py", "if self._stats.writes.is_tripped", "if False",
          "tests/connectors/tiers/test_refresh_queue.py::test_refreshes_do_not_pile_up_for_a_store_that_is_down"),
    Guard("tail-claims-apart", ENGINE + "race.py", "untouched, *claimed)", "untouched)", STORM),
    Guard("tail-key-place", "kvcache/identity.py", "before, offset, *tokens", "before, 0, *tokens",
          "tests/kvcache/test_spans.py::test_a_tails_digest_covers_its_place_and_every_token_up_to_its_end"),
    Guard("tail-written-once", ENGINE + "cached_span.py", "to_rewrite + held)", "to_rewrite)",
          TAILS + "test_a_chat_with_a_restart_before_each_turn_computes_and_writes_little"),
    Guard("tail-damaged-again", ENGINE + "cached_span.py", " or tier.distrusts(key)", "",
          TAILS + "test_a_bad_tail_is_replaced_though_a_local_hit_ends_inside_it"),
    Guard("tail-not-to-plug-ins", ENGINE + "cached_span.py", "if not (self._is_chunk or tier.keeps_tails):",
          "if False:",
          TAILS + "test_a_store_of_the_public_protocol_sees_only_plain_keys_and_whole_chunks"),
    Guard("backlog-lease-ends", ENGINE + "save.py", "self._lease.tables = None", "pass", REUSED),
    Guard("backlog-all-blocks", ENGINE + "block_copier.py", " if len(blocks) == len(digests) else None", "",
          KEPT + "test_an_object_that_has_lost_only_its_last_block_is_not_written"),
    Guard("backlog-holds-blocks", ENGINE + "block_copier.py", "self._loop.error is not None", "True",
          "tests/engine/offload/test_offload.py::test_blocks_are_not_reused_before_their_copy_is_made"),
    Guard("backlog-swept", TIERS + "write_queue.py", "len(self._backlog) >= self._sweep_at", "False",
          "tests/connectors/tiers/test_write_queue.py::test_lost_objects_do_not_pile_up_behind_a_stalled_store"),
    Guard("refresh-repeats", TIERS + "refresh_queue.py", "finished < touched.earlier_writes", "False",
          KEPT + "test_a_hit_counts_as_newer_than_the_writes_that_were_queued_before_it"),
    Guard("refresh-touches", TIERS + "refresh_queue.py", "store.touch(keys)", "store.contains(keys)",
          KEPT + "test_a_hot_prompt_outlasts_one_offs_in_a_store_with_room_for_two"),
    Guard("erase-waits-for-write", TIERS + "tier.py", "await self.until_written(being_written)", "pass",
          ERASE + "test_a_write_that_is_under_way_is_erased_too"),
    Guard("erase-queue", TIERS + "write_queue.py", "if key not in self._writing:", "if False:",
          ERASE + "test_a_store_that_can_t_delete_or_fails_to_is_named_and_gets_no_more"),
    Guard("erase-running", "asyncllm/engine/scheduling/scheduler.py", "chain(unfinished, ", "chain(",
          ERASE + "test_its_running_and_waiting_requests_end_as_usual_and_leave_nothing"),
    Guard("erase-in-flight", "asyncllm/engine/scheduling/scheduler.py",
          ", *(step.sequences for step in self._in_flight)", "",
          ERASE + "test_a_request_that_was_aborted_under_a_step_leaves_nothing"),
    Guard("erase-presence", TIERS + "tier.py", "finally:\n            self._presence.present.clear()",
          "finally:\n            pass", ERASE + "test_an_erased_prompt_that_comes_again_is_stored_again"),
    Guard("erase-while-tokenizing", "asyncllm/llm.py", "if prompt.cache_salt in erased:", "if False:", EARLIER),
    Guard("erase-while-prefetching", "asyncllm/llm.py", "if checked.cache_salt not in erased:", "if True:", EARLIER),
    Guard("erase-unlabelled", TIERS + "tier.py", "return not unlabelled", "return True",
          ERASE + "test_a_store_with_unlabelled_chunks_is_not_reported_as_cleared"),
    Guard("refresh-stale-tails", ENGINE + "cached_span.py", "self.refresh(tier, restore=True)", "pass",
          KEPT + "test_a_prompt_that_is_computed_again_is_stored_whole_though_it_was_there_a_moment_ago"),
    Guard("refresh-no-endless-wait", TIERS + "tier.py", "self._refreshes.rounds < refreshed_by and ", "",
          KEPT + "test_a_prefetch_ends_though_its_prefix_is_hit_again_during_every_refresh"),
    Guard("lookups-together", TIERS + "lookup_batcher.py", "if self._open is None or", "if True or",
          TIERS_TEST + "test_requests_that_arrive_together_share_lookups_of_a_bounded_size"),
    Guard("secret-tag", "connectors/formats/encrypted.py", "InvalidTag:\n            return False",
          "InvalidTag:\n            return True", FORGED),
    Guard("secret-cipher-per-name", "connectors/formats/encrypted.py", "identity + key", "identity", FORGED),
    Guard("secret-keyed-names", "connectors/formats/encrypted.py", 'self._secret.derive("name", digest)', "digest",
          SECRET + "test_only_the_same_secret_hits_and_the_store_shares_no_name_or_bytes_with_a_plain_one"),
]
# fmt: on
