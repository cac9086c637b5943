from tests.mutate.guard import Guard

ENCODERS, LLM, BATCH = (f"tests/library/test_{name}.py::" for name in ("encoders", "llm", "batch"))
POOLING = ENCODERS + "test_each_pooling_agrees_with_transformers"
NOT_OURS = BATCH + "test_an_output_that_is_not_this_jobs_is_left_as_it_is"
SCRIPT = LLM + "test_a_script_that_just_ends_has_flushed_its_store_and_a_fork_is_refused"
RUNNER, THREAD = "asyncllm/worker/encoder_runner.py", "asyncllm/blocking/engine_thread.py"
OUTPUT = "asyncllm/batch/output.py"

# fmt: off
GUARDS = [
    Guard("library-both-ways", RUNNER, "batch = batch._replace(lengths=lengths)", "pass", POOLING + "[bert]"),
    Guard("library-window-both-ways", "asyncllm/models/config.py", " + bidirectional if has", " if has",
          POOLING + "[mistral]"),
    Guard("library-padding-position", "asyncllm/models/encoder_config.py", "np.where(counts, np.cumsum(counts), 0)",
          "np.arange(1, len(counts) + 1)", POOLING + "[roberta]"),
    Guard("library-stale-types", RUNNER, "token_types[:] = 0", "pass",
          "tests/library/test_real_encoders.py::test_scores_are_those_of_sentence_transformers_in_any_batch"),
    Guard("library-not-finite", "asyncllm/worker/pooled_states.py", "(own := states[first:end]).all()",
          "(own := states[first:end]).size", ENCODERS + "test_a_text_whose_states_are_not_finite_fails_alone"),
    Guard("library-aborted-in-step", "asyncllm/engine/scheduling/encoder_scheduler.py",
          "if sequence.state is State.RUNNING:", "if True:",
          ENCODERS + "test_an_aborted_text_yields_nothing_and_the_others_go_on"),
    Guard("library-no-head", "asyncllm/models/layers/forward_pass.py", "self.ops.over_head_rows()", "self.ops",
          "tests/engine/test_encode.py::test_an_embedding_runs_no_head_and_generates_nothing_even_beside_a_stream"),
    Guard("library-interrupt", "asyncllm/blocking/llm.py", "if self._thread.cancel(job):", "if False:",
          LLM + "test_ctrl_c_aborts_the_call_and_leaves_the_engine_usable"),
    Guard("library-seeds", "asyncllm/blocking/llm.py", "replace(params, seed=seed, ", "replace(params, ",
          LLM + "test_the_engines_seed_repeats_samples_though_long_prompts_are_tokenized_on_threads"),
    Guard("library-exit", THREAD, 'vars(threading)["_register_atexit"](_close_all)', "", SCRIPT),
    Guard("library-order", "asyncllm/batch/backlog.py", "ORDER BY prefix_key", "ORDER BY number",
          BATCH + "test_shared_prefixes_are_computed_once_though_the_pool_holds_few_of_them"),
    Guard("library-torn-record", OUTPUT, "self._file.truncate(whole)", "pass",
          BATCH + "test_a_record_that_was_cut_short_is_written_again"),
    Guard("library-foreign-tail", OUTPUT, " and _RECORD_START.startswith(start)", "", NOT_OURS),
    Guard("library-changed-line", "asyncllm/batch/backlog.py", "AND digest = ?", "AND ? NOT NULL", NOT_OURS),
    Guard("library-lock", OUTPUT, "fcntl.LOCK_EX | fcntl.LOCK_NB", "fcntl.LOCK_UN", NOT_OURS),
    Guard("library-dead-engine", "asyncllm/batch/runner.py", "await llm.check_health()", "pass",
          BATCH + "test_lines_that_a_dead_engine_did_not_answer_are_left_for_the_next_run"),
    Guard("library-signal-mask", "asyncllm/capi/bridge.py", "signal.valid_signals() - _FAULTS", "()",
          "tests/capi/test_program.py::test_a_process_that_has_its_own_python_keeps_it"),
]
# fmt: on
