from tests.mutate.guard import Guard

OFFLOAD = "tests/engine/offload/test_offload.py::"
KEY = OFFLOAD + "test_a_key_covers_all_that_shapes_the_kv_and_nothing_else"
ADAPTER_KEY = "tests/lora/test_serving.py::test_stored_kv_is_keyed_by_contents"

# fmt: off
GUARDS = [
    Guard("key-weights", "asyncllm/models/loader.py", "self._digest.update(slab.cpu().view(torch.uint8).numpy().data)",
          "pass", KEY),
    Guard("key-adapter", "asyncllm/lora/peft.py", "digest.update(matrix.view(torch.uint8).numpy().data)", "pass",
          ADAPTER_KEY),
    Guard("key-fields", "asyncllm/models/config.py", '"attention_cap", "windows"', '"windows"',
          "tests/models/test_kv_key.py::test_every_field_is_either_in_the_key_or_known_not_to_shape_the_kv"),
    Guard("config-is-causal", "asyncllm/models/config.py", 'not config.get("is_causal", True)', "False",
          "tests/library/test_encoders.py::test_each_pooling_agrees_with_transformers[llama]"),
    Guard("adapter-leak", "asyncllm/lora/peft.py", ', backend="pread"', "",
          "tests/lora/test_reading.py::test_reading_an_adapter_again_and_again_leaks_nothing"),
]
# fmt: on
