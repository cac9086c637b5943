from tests.mutate.guard import Guard

OFFLOAD = "asyncllm/engine/offload/"
LOAD, SAVE, PREFETCH = OFFLOAD + "snapshot_load.py", OFFLOAD + "snapshot_save.py", OFFLOAD + "prefetch.py"
STORES = "tests/engine/offload/test_snapshots.py::"
FALLS_BACK = STORES + "test_a_hit_falls_back_to_the_latest_whole_point_and_heals_the_store"

# fmt: off
GUARDS = [
    Guard("piece-key-index", "connectors/formats/sealed.py", "part.index, tokens)", "0, tokens)",
          STORES + "test_the_same_bits_from_each_store[lm-qwen3_5]"),
    Guard("piece-zeros", "kvcache/paged.py", "[used : piece.tokens * layout.token_bytes] = 0", "[:0] = 0",
          STORES + "test_a_stored_piece_has_nothing_but_the_state"),
    Guard("piece-search-stops", LOAD, " and not self.found", "",
          STORES + "test_a_hit_asks_for_few_snapshots_fetches_one_and_writes_nothing"),
    Guard("piece-search-goes-on", LOAD, "if any(offer.source == source for offer in self._failed):", "if False:",
          FALLS_BACK + "[a missing first piece]"),
    Guard("piece-search-interrupted-once", OFFLOAD + "load.py", ", return_exceptions=True", "",
          "tests/engine/test_interrupts.py::test_ctrl_c_in_the_search_for_a_snapshot_is_raised_only_once"),
    Guard("piece-race-waits", LOAD, "self.race.expect_answer(source)", "pass", FALLS_BACK + "[a damaged piece]"),
    Guard("piece-all-rewritten", LOAD, "if has_failed and isinstance(offer.part, Piece):", "if False:",
          FALLS_BACK + "[more damaged pieces than are fetched at once]"),
    Guard("piece-made-again", OFFLOAD + "snapshot_race.py", "if isinstance(offer.part, Piece):", "if False:",
          STORES + "test_a_damaged_snapshot_is_made_again_by_a_prompt_that_only_passes_it"),
    Guard("piece-erased-answer", SAVE, "if self._sequence.cacheable and position", "if position",
          STORES + "test_an_answer_whose_salt_is_erased_leaves_no_snapshot_behind"),
    Guard("piece-question-tails", SAVE, ", *self._question_blocks()}", "}",
          "tests/engine/offload/test_snapshot_targets.py::test_questions_about_one_document[4300-True]"),
    Guard("piece-like-questions", OFFLOAD + "snapshot_race.py", "if is_exact else", "if False else",
          "tests/engine/offload/test_snapshot_targets.py::test_questions_about_one_document[4300-True]"),
    Guard("piece-prefetch", PREFETCH, "if offload.layout.state_blocks:", "if False:",
          STORES + "test_prefetch_mends_a_snapshot[a damaged piece]"),
    Guard("piece-prefetch-counts", PREFETCH, " or any(share.is_for_snapshot for share in lacking)", "",
          STORES + "test_prefetch_counts_nothing_if_the_pool_has_no_room_for_a_snapshot"),
    Guard("piece-warm-one-step", "asyncllm/cli/warm.py", "len(tokens) if is_hybrid else ", "",
          "tests/cli/test_cache.py::test_warm_stores_no_snapshot_for_its_own_steps"),
]
