from tests.mutate.guard import Guard

RUNNER, PROPOSER = "asyncllm/worker/draft_runner.py", "asyncllm/engine/scheduling/draft_model_proposer.py"
OWN, POLICY = (f"tests/engine/scheduling/test_draft_model{name}.py::" for name in ("", "_policy"))
NEVER_WRONG = OWN + "test_a_model_that_drafts_for_itself_is_never_wrong"
PADDED = OWN + "test_vocabularies_may_be_padded_to_different_sizes"

# fmt: off
GUARDS = [
    Guard("draft-model-fills-blocks", PROPOSER, " or backlog + len(planned.tokens) >= size", "",
          NEVER_WRONG + "[plain-greedy]"),
    Guard("draft-model-backlog", PROPOSER, "sequence.tokens[planned.start - backlog : planned.start]", "()",
          NEVER_WRONG + "[plain-greedy]"),
    Guard("draft-model-pending-token", RUNNER, "if any(span.tokens[0] < 0 for span, _ in wanted):", "if False:",
          NEVER_WRONG + "[plain-seeded]"),
    Guard("draft-model-blocks-ahead", PROPOSER, "sequence.tables.fit_draft(sequence.planned, wanted)", "wanted",
          NEVER_WRONG + "[plain-greedy]"),
    Guard("draft-model-wider-window", "asyncllm/models/spec.py", "cache.window + block_size", "cache.window",
          OWN + "test_a_draft_model_that_is_behind_still_has_its_whole_window"),
    Guard("draft-model-long-backlogs", RUNNER, "for span in spans) > self._limits.rows:", "for span in spans) < 0:",
          NEVER_WRONG + "[chunked-seeded]"),
    Guard("draft-model-quote-fills-block", RUNNER, "+ len(tokens) < self._limits.block_size:", "+ len(tokens):",
          OWN + "test_a_draft_model_that_rests_during_a_quote_still_fills_its_blocks"),
    Guard("draft-model-padding-in", RUNNER, "min(token, self._vocab_size - 1)", "token", PADDED + "[320-259]"),
    Guard("draft-model-padding-out", RUNNER, " and result.token < self._target_vocab_size", "", PADDED + "[259-320]"),
    Guard("draft-model-failure", RUNNER, "except Exception:", "except KeyError:",
          OWN + "test_a_draft_model_that_fails_is_turned_off_and_fails_no_request"),
    Guard("draft-model-too-slow", PROPOSER, " or self._is_too_slow()", "",
          POLICY + "test_a_slow_draft_model_is_dropped_once"),
    Guard("draft-model-no-masks", PROPOSER, "not sequence.guide.room_for_drafts(1)", "False",
          "tests/structured/test_drafts.py::test_a_draft_model_does_not_guess_for_a_grammar_that_takes_no_drafts"),
    Guard("draft-model-blocks-back", "asyncllm/engine/scheduling/scheduler.py",
          " or (planned.for_draft_model and planned.for_draft_model.guessing)", "",
          POLICY + "test_blocks_that_were_taken_for_guessing_are_given_back"),
    Guard("draft-model-tokenizer", "asyncllm/engine/build.py",
          "check_tokenizers(stored.load_tokenizer(), tokenizer)", "",
          OWN + "test_another_tokenizer_is_refused_before_any_weights_are_read"),
]
# fmt: on
