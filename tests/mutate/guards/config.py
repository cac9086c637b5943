from tests.mutate.guard import Guard

BAD_FILE = "tests/cli/test_serve.py::test_a_bad_file_or_flag_is_named_before_the_model_loads"
TRANSFER = "tests/config/test_kv_transfer.py::"

# fmt: off
GUARDS = [
    Guard("door-variable", "asyncllm/cli/serve.py", '"VLLM_API_KEY" in os.environ', "False",
          "tests/cli/test_serve.py::test_the_variable_holds_one_key_and_never_none"),
    Guard("door-null-key", "asyncllm/cli/config_file.py", '== "Access"', '== ""', BAD_FILE),
    Guard("config-twice", "asyncllm/cli/config_file.py", "if key.value in names[:index]:", "if False:", BAD_FILE),
    Guard("config-secret-shared", "asyncllm/config/engine_args.py", "if has_secret and", "if False and",
          TRANSFER + "test_a_secret_that_cannot_work_is_refused_before_the_model_is_read"),
    Guard("config-plugin-password", "asyncllm/config/kv_transfer.py", "plugin) for plugin in plugins)",
          "plugin) for plugin in ())", TRANSFER + "test_a_bad_setting_is_named_in_one_line"),
]
# fmt: on
