"""Drafts under grammars, bad words and penalties."""

from tests.mutate.guard import Guard

SCOUT, GUIDES = "asyncllm/structured/scout.py", "asyncllm/structured/guides.py"
PROCESSORS, SCHEDULER = "asyncllm/worker/logits_processors.py", "asyncllm/engine/scheduling/scheduler.py"
PROPOSER = "asyncllm/engine/scheduling/grammar_proposer.py"
DRAFTS, SPECULATION = "tests/structured/test_drafts.py::", "tests/engine/scheduling/test_speculation.py::"
SAME_BITS = DRAFTS + "test_the_same_bits_whatever_is_guessed"
FROZEN = DRAFTS + "test_a_scout_that_is_frozen_or_killed_costs_only_guesses"
ONE_STEP = DRAFTS + "test_each_forced_run_takes_one_step"
LATE = SPECULATION + "test_a_late_mask_costs_a_draft_but_not_the_later_ones"

# fmt: off
GUARDS = [
    Guard("guided-draft-counts", PROCESSORS, "counts += tokens == guess", "pass", SAME_BITS),
    Guard("guided-draft-needs-masks", PROCESSORS, "if len(own_masks) < len(rows):", "if not own_masks:",
          DRAFTS + "test_no_token_is_taken_from_a_guessed_row_whose_mask_is_late"),
    Guard("guided-draft-bad-words", "asyncllm/structured/bad_words.py", "draft[:end]", "()", SAME_BITS),
    Guard("guided-draft-late-mask", SCHEDULER, " and not result.mask_was_late:", ":", LATE),
    Guard("guided-draft-own-worker", GUIDES, "ScoutedGrammar(grammar.spec, self._scout)",
          "ScoutedGrammar(grammar.spec, grammar.queue)",
          DRAFTS + "test_an_expensive_guess_kills_only_the_scouts_worker"),
    Guard("guided-draft-not-expensive", GUIDES, " or self._grammar.queue.fallback is None:", ":",
          DRAFTS + "test_an_expensive_grammar_makes_no_work_for_the_scout"),
    Guard("guided-forecast-wait", SCOUT, "return self._wait is not None", "return False", ONE_STEP),
    Guard("guided-forecast-wake", SCOUT, "lambda _: self._wake()", "lambda _: None", ONE_STEP),
    Guard("guided-forecast-deadline", SCOUT, "call_later(FORECAST_WAIT_SECONDS", "call_later(1000", FROZEN),
    Guard("guided-forecast-prose", SCOUT, " and self._poor_forecasts < MAX_POOR_FORECASTS", "",
          DRAFTS + "test_in_prose_an_answer_soon_stops_waiting_for_forecasts"),
    Guard("guided-forecast-late", SCOUT, "is_good and not self._is_late", "is_good",
          DRAFTS + "test_an_answer_soon_stops_waiting_for_forecasts_that_are_good_but_late"),
    Guard("guided-forecast-vocabulary", SCOUT, "token >= self._vocab_size", "False",
          DRAFTS + "test_a_forecast_has_no_token_that_the_model_lacks"),
    Guard("guided-forecast-own-wait", PROPOSER, "waiting == len(running) > 0", "waiting > 0",
          DRAFTS + "test_nobody_waits_for_anothers_forecast"),
]
# fmt: on
