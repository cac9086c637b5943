from tests.mutate.guard import Guard

SERVER, HISTORY = "asyncllm/server", "asyncllm/server/responses/history.py"
MESSAGES, RESPONSES, ALL = (
    f"tests/server/api/test_{name}.py::test_" for name in ("messages", "responses", "three_apis")
)

# fmt: off
GUARDS = [
    Guard("api-previous-salt", HISTORY, " or turns[-1].tenant != self._tenant", "",
          f"{RESPONSES}a_response_is_continued_only_under_its_own_salt"),
    Guard("api-reference-salt", HISTORY, " and turn.tenant == self._tenant", "",
          f"{RESPONSES}a_response_is_continued_only_under_its_own_salt"),
    Guard("api-reference-size", HISTORY, "if self._bytes_left < 0:", "if False:",
          f"{RESPONSES}references_cannot_grow_past_the_size_of_a_body"),
    Guard("api-store-bound", "asyncllm/chat/turn_store.py", "while self._size > self._capacity:", "while False:",
          f"{RESPONSES}the_store_is_bounded"),
    Guard("api-abort", f"{SERVER}/api/block_writer.py", 'if self._ending.reason == "abort":', "if False:",
          f"{ALL}a_stream_that_is_cut_short_ends_in_its_apis_error"),
    Guard("api-billing-line", f"{SERVER}/api/chats.py", "without_billing_line(chat.messages)", "chat.messages",
          f"{ALL}a_billing_line_does_not_reach_the_prompt"),
    Guard("api-mended-salt", f"{SERVER}/http/body.py", 'in str(given.get("cache_salt"))', 'in ""',
          f"{ALL}half_a_surrogate_pair_is_replaced"),
    Guard("api-invalid-arguments", f"{SERVER}/anthropic/writer.py", '{"INVALID_JSON": call.text}', "{}",
          f"{MESSAGES}arguments_that_are_not_json_cannot_pass_for_a_call_with_none"),
    Guard("api-namespace-length", f"{SERVER}/responses/tools.py", "if len(name) > MAX_NAMESPACE_LENGTH:", "if False:",
          f"{RESPONSES}what_would_change_the_answer_is_refused_by_name_before_the_stream_opens"),
    Guard("api-result-count", f"{SERVER}/anthropic/chat_input.py", ") > MAX_MESSAGES:", ") < 0:",
          f"{MESSAGES}what_would_change_the_answer_is_refused_by_name_before_the_stream_opens"),
]
# fmt: on
