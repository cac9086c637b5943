from tests.mutate.guard import Guard

OFFLOAD, SEALED = "asyncllm/engine/offload/", "connectors/formats/sealed.py"
RACE, ENGINE = OFFLOAD + "window_race.py", "tests/engine/offload/test_draft.py::test_"
SIMULATED = "tests/engine/scheduling/test_groups.py::test_"
GOES_ON = SIMULATED + "a_load_goes_on_without_a_dropped_draft_model_even_while_its_object_is_being_copied"
FAILED = ENGINE + "after_the_draft_has_failed_none_of_its_blocks_is_written_and_no_hit_needs_them[small]"
QUEUED = ENGINE + "what_waits_in_a_queue_is_not_copied_once_the_draft_has_failed"

# fmt: off
GUARDS = [
    Guard("stored-draft-key", SEALED, "draft_digest(digest, self._draft_model)", "digest",
          ENGINE + "an_engine_with_no_draft_hits_but_one_with_another_draft_does_not"),
    Guard("stored-draft-not-saved", OFFLOAD + "kv_offload.py", "self.parts.has_draft = False", "pass", FAILED),
    Guard("stored-draft-not-needed", OFFLOAD + "kv_offload.py", "if not self.parts.has_draft:", "if False:", FAILED),
    Guard("stored-draft-backlog", OFFLOAD + "kv_offload.py", "key.kind is Kind.DRAFT", "False", QUEUED + "[put]"),
    Guard("stored-draft-refresh", "connectors/tiers/tier.py", "self._refreshes.discard(is_unwanted)", "pass",
          QUEUED + "[touch]"),
    Guard("stored-draft-running-load", OFFLOAD + "kv_offload.py", "isinstance(load.race, WindowRace)", "False",
          ENGINE + "a_load_that_waits_for_the_drafts_kv_goes_on_when_the_draft_fails"),
    Guard("stored-draft-claim", RACE, "in self._full if group not in self._abandoned", "in self._full",
          GOES_ON + "[0]"),
    Guard("stored-draft-window", RACE, " and self._fill_abandoned(ready)", "", GOES_ON + "[16]"),
    Guard("stored-draft-no-room", RACE, "if not self._has_given_up:\n            have", "if True:\n            have",
          SIMULATED + "a_hop_that_has_no_room_for_a_dropped_draft_models_window_is_given_up"),
    Guard("stored-draft-tails", OFFLOAD + "lookup.py", "in found if part.is_draft == is_draft", "in found",
          ENGINE + "a_hit_ends_where_the_drafts_kv_does_though_the_targets_goes_further"),
    Guard("stored-draft-staging", "connectors/stores/lmcache_zmq/registration.py", "self._largest_size > staged_size",
          "False", ENGINE + "each_store_takes_a_draft_whose_chunks_are_larger_than_its_targets[lmcache_driven]"),
    Guard("stored-draft-own-spec", "connectors/objects.py", "if self.draft_spec:", "if False:",
          ENGINE + "each_store_takes_a_draft_whose_chunks_are_larger_than_its_targets[plain]"),
]
# fmt: on
