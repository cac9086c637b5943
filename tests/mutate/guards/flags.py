from tests.mutate.guard import Guard

REVIEW, SPELLING = "asyncllm/cli/vllm/review.py", "asyncllm/cli/spelling.py"
TABLE = "tests/cli/test_vllm_table.py::"
REFUSED = TABLE + "test_what_would_change_answers_or_safety_is_refused"
MISTAKE = "tests/cli/test_spelling.py::test_a_mistake_is_named_without_its_value"
TOKEN = "tests/checkpoints/test_hub_access.py::test_a_token_is_never_quoted"

# fmt: off
GUARDS = [
    Guard("flags-refusals-stop", "asyncllm/cli/serve.py", "if review.refusals:", "if False:", REFUSED),
    Guard("flags-zero-is-a-value", REVIEW, "entry.arity is Arity.SWITCH and is_off", "is_off", REFUSED),
    Guard("flags-empty-certificate", REVIEW, ' and option.rich_help_panel != "Access"', "",
          TABLE + "test_an_empty_key_or_certificate_does_not_open_the_server"),
    Guard("flags-service-links", REVIEW, ' or _SERVICE_LINK.match(f"{name}={value}")', "",
          TABLE + "test_a_value_that_asks_for_nothing_new_starts"),
    Guard("flags-file-for-warm", "asyncllm/cli/config_file.py", "[*file.problems, *review.refusals]", "file.problems",
          TABLE + "test_warm_refuses_what_serve_refuses_in_their_file"),
    Guard("flags-flag-as-key", SPELLING, " and not _IS_FLAG.match(rest[0])", "", MISTAKE),
    Guard("flags-key-in-error", SPELLING, r"-\w{0,3}", r"-\w*", MISTAKE),
    Guard("flags-model-as-key", "asyncllm/cli/serve_command.py", '"--model" not in line.flags:',
          '"--config" not in line.flags:',
          "tests/cli/test_spelling.py::test_the_model_after_a_list_flag_wins_over_the_files_and_is_no_key"),
    Guard("flags-ciphers", "asyncllm/cli/serve_plan.py", "tls.set_ciphers(ciphers)", "pass",
          "tests/cli/test_serve.py::test_tls_with_client_certificates_and_cors"),
    Guard("flags-token-in-repr", "asyncllm/config/engine_args.py", '"kv_transfer_config", "hf_token")',
          '"kv_transfer_config",)', TOKEN),
    Guard("flags-length-limit", "asyncllm/engine/requests/input_checker.py", "min(room, self.max_new_tokens)", "room",
          "tests/engine/test_generation_defaults.py::test_a_length_that_the_operator_sets_is_a_limit"),
    Guard("flags-effort-wins", "asyncllm/chat/template_defaults.py", " if own.get(name) is None", "",
          "tests/server/test_app_options.py::test_every_api_gets_the_templates_defaults_and_a_request_wins"),
]
# fmt: on
