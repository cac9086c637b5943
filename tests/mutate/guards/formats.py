from tests.mutate.guard import Guard

CHAT, TOOLS = "asyncllm/chat", "asyncllm/chat/tools"
FORMATS, GRAMMARS, SERVER = (
    f"tests/chat/tools/test_{name}.py::test_" for name in ("formats", "format_grammars", "server")
)

# fmt: off
GUARDS = [
    Guard("formats-prompt-extends", f"{CHAT}/fallbacks.py", "old.issuperset(map(id, run))", "False",
          "tests/chat/test_prompt.py::test_a_chat_is_reworded_only_as_far_as_its_template_needs"),
    Guard("formats-none", f"{CHAT}/planner.py", "if (openers and not calls.bare) or", "if True or",
          f"{SERVER}auto_works_on_a_template_that_ignores_tools"),
    Guard("formats-stops", f"{CHAT}/planner.py", "*sorted(stops)", "",
          f"{SERVER}a_formats_own_stop_token_ends_the_answer"),
    Guard("formats-depth", f"{TOOLS}/reading/literals.py", "if depth > MAX_DEPTH:", "if False:",
          f"{FORMATS}python_that_is_no_literal_makes_a_broken_call"),
    Guard("formats-enforced-types", f"{TOOLS}/reading/tags.py", "if not self._is_enforced:", "if True:",
          f"{GRAMMARS}whatever_a_grammar_allows_is_read_as_arguments_that_fit"),
    Guard("formats-top-keywords", f"{TOOLS}/rules/arguments.py",
          "if words := parameters.beyond_members(parameters.root):", "if words := set():",
          f"{GRAMMARS}what_cannot_be_enforced_is_refused_with_the_tools_name"),
    Guard("formats-grammar-size", f"{TOOLS}/rules/builder.py", "if self._size > MAX_CHARACTERS:", "if False:",
          f"{GRAMMARS}a_large_schema_that_every_argument_refers_to_is_refused_early"),
    Guard("formats-repeated-rules", f"{TOOLS}/rules/builder.py", "if self._size_with_repeats > _MAX_WITH_REPEATS:",
          "if False:", f"{GRAMMARS}so_is_one_that_gives_every_argument_the_same_rule"),
    Guard("formats-inner-id", f"{TOOLS}/rules/arguments.py", "if parameters.has_unclear_references():", "if False:",
          f"{GRAMMARS}what_cannot_be_enforced_is_refused_with_the_tools_name"),
]
# fmt: on
