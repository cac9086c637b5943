from tests.mutate.guard import Guard

REWRITES, TOOLS = "asyncllm/structured/rewrites.py", "asyncllm/chat/tools/config.py"
EQUAL = "tests/structured/test_rewrites.py::test_the_rewritten_schema_is_equal"
NO_EQUAL = "tests/structured/test_rewrites.py::test_what_has_no_equal_is_refused_by_keyword_and_property"
ENFORCED = "tests/chat/tools/test_config.py::test_a_schema_is_refused_only_if_it_is_enforced_and_then_by_its_tools_name"
WHOLE = "tests/lora/test_whole_modules.py::"
TABLES = WHOLE + "test_an_embedding_and_a_head_that_were_trained_whole"
EMBEDDING = "tests/engine/test_embedding_models.py::"

# fmt: off
GUARDS = [
    Guard("inputs-names", REWRITES, 'schema["additionalProperties"] = False', "pass", EQUAL),
    Guard("inputs-sets", REWRITES, '_require(schema, "enum", arrays)', "pass", EQUAL),
    Guard("inputs-inner-id", REWRITES, "self._follows_refs and isinstance", "isinstance", NO_EQUAL),
    Guard("inputs-unenforced", TOOLS, "if strict or forced:", "if True:", ENFORCED),
    Guard("inputs-table-key", "asyncllm/lora/peft.py", "digest.update(table.view(torch.uint8).numpy().data)", "pass",
          WHOLE + "test_the_key_covers_each_table"),
    Guard("inputs-table-memory", "asyncllm/lora/peft.py", "needed > (available", "0 > (available",
          WHOLE + "test_tables_that_do_not_fit_are_refused"),
    Guard("inputs-table-leaves-slot", "asyncllm/lora/tables.py", "held.pop(slot, None)", "pass", TABLES),
    Guard("inputs-no-head", "asyncllm/engine/requests/tasks.py", "elif not has_head:", "elif False:",
          EMBEDDING + "test_an_untied_checkpoint_without_a_head_embeds_and_refuses_to_generate"),
    Guard("inputs-lost-head", "asyncllm/models/decoder.py", "return for_embeddings and", "return",
          EMBEDDING + "test_a_language_model_that_has_lost_its_head_is_refused"),
    Guard("inputs-before-download", "asyncllm/checkpoints/hub.py", "check(folder)", "pass",
          "tests/checkpoints/test_hub.py::test_a_model_that_cannot_run_is_refused_before_its_weights_download"),
]
# fmt: on
