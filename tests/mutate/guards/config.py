from tests.mutate.guard import Guard

BAD_FILE = "tests/cli/test_serve.py::test_a_bad_file_or_flag_is_named_before_the_model_loads"

# fmt: off
GUARDS = [
    Guard("door-variable", "asyncllm/cli/serve.py", '"VLLM_API_KEY" in os.environ', "False",
          "tests/cli/test_serve.py::test_the_variable_holds_one_key_and_never_none"),
    Guard("door-null-key", "asyncllm/cli/config_file.py", '== "Access"', '== ""', BAD_FILE),
    Guard("config-twice", "asyncllm/cli/config_file.py", "if key.value in names[:index]:", "if False:", BAD_FILE),
]
# fmt: on
