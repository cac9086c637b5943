from tests.mutate.guard import Guard

SANDBOX = "tests/structured/test_sandbox.py::"
EACH_LIMIT = SANDBOX + "test_each_limit_holds_at_the_first_mask_and_at_a_later_one"
TURNS = SANDBOX + "test_a_cheap_mask_does_not_queue_behind_every_expensive_or_new_one"
LATE_MASK = SANDBOX + "test_a_late_mask_holds_up_nobody_and_changes_no_bit[None]"
CONSTRAINTS = "tests/structured/test_constraints.py::"
DATES = CONSTRAINTS + "test_a_date_exists_beside_a_pattern_and_wherever_a_ref_finds_it"
TEMPLATES = "tests/text/test_template_sandbox.py::"
PIECES = "tests/text/test_pieces.py::"

# fmt: off
GUARDS = [
    Guard("grammar-time", "asyncllm/structured/sandbox_main.py", "limit + REPLAY_SECONDS * len(request.tokens)", "0",
          EACH_LIMIT + "[time]"),
    Guard("grammar-memory", "asyncllm/structured/sandbox_main.py", "_data_bytes() + limits.memory_bytes", "2**32",
          EACH_LIMIT + "[memory]"),
    Guard("grammar-blame", "asyncllm/structured/mask_queue.py", "if should_retry:", "if False:",
          SANDBOX + "test_a_worker_that_fills_up_is_replaced_and_nobody_is_blamed"),
    Guard("grammar-fair-turns", "asyncllm/structured/mask_queue.py", "(tag, matcher.last_mask_seconds, ",
          "(0, 0, ", TURNS),
    Guard("grammar-first-turns", "asyncllm/structured/mask_queue.py", "self._first_tag(matcher) if",
          "self._virtual_time if", TURNS),
    Guard("grammar-lone-answer", "asyncllm/structured/matcher.py", "_compile.cache_clear()", "raise",
          SANDBOX + "test_a_long_answer_is_rebuilt_though_llguidance_has_no_budget_for_it_in_one_go"),
    Guard("grammar-no-wait", "asyncllm/structured/guides.py", "deadline - time.monotonic()", "30", LATE_MASK),
    Guard("grammar-wake", "asyncllm/structured/guides.py", "lambda _: wake()", "lambda _: None",
          SANDBOX + "test_a_late_mask_wakes_the_engine"),
    Guard("grammar-ctrl-c", "asyncllm/structured/sandbox.py", "start_new_session=True", "start_new_session=False",
          SANDBOX + "test_the_processes_are_light_outlive_ctrl_c_and_end_with_a_killed_engine"),
    Guard("grammar-date-pattern", "asyncllm/structured/json_schema.py", '[*others, {"pattern": DATE_PATTERNS[name]}]',
          '[*others, {"format": name}]', DATES + "[pattern]"),
    Guard("grammar-ref-anywhere", "asyncllm/structured/json_schema.py", "found += new", "pass", DATES + "[components]"),
    Guard("bad-words-unspaced", "asyncllm/structured/bad_words.py", "yield tokenizer.encode_unspaced(word)", "pass",
          CONSTRAINTS + "test_a_bad_word_is_banned_without_the_space_that_its_tokenizer_adds"),
    Guard("bad-words-padding", "asyncllm/structured/bad_words.py", ", *padding]", "]",
          CONSTRAINTS + "test_the_bits_past_the_vocabulary_are_not_taken_for_tokens"),
    Guard("sandbox-dict", "asyncllm/text/template_sandbox.py", "dict=_Dict(), ", "",
          TEMPLATES + "test_what_transformers_forbids_is_forbidden"),
    Guard("sandbox-plain-data", "asyncllm/text/chat_template.py", "plain_data(variables)", "variables",
          TEMPLATES + "test_no_method_of_a_callers_object_can_be_reached"),
    Guard("added-tokens", "asyncllm/text/tokenizer_config.py", 'config["added_tokens_decoder"] or {}', "{}",
          "tests/text/test_tokenizer_config.py::test_settings"),
    Guard("pieces-agree", "asyncllm/text/pieces.py", "places != [place for place in following.head if place in middle]",
          "False", PIECES + "test_long_runs_across_the_cuts_have_the_ids_of_the_whole"),
    Guard("tokenizer-cache", "asyncllm/text/tokenizer.py", "backend.model._resize_cache(CACHED_WORDS)", "pass",
          "tests/text/test_tokenizer.py::test_new_words_do_not_pile_up_in_the_librarys_cache"),
    Guard("pieces-white-space", "asyncllm/text/pieces.py", "one.isspace() or ", "",
          PIECES + "test_white_space_that_a_later_line_break_regroups_is_not_cut"),
    Guard("pieces-accents", "asyncllm/text/pieces.py", " or unicodedata.combining(one)", "",
          PIECES + "test_accents_that_a_later_one_reorders_are_not_cut"),
]
# fmt: on
