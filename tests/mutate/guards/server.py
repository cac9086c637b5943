from tests.mutate.guard import Guard

PROMPT = "tests/chat/test_prompt.py::"
BUDGET = "tests/server/http/test_budget.py::"
CONNECTION = "tests/server/http/test_connection.py::"
HELD = CONNECTION + "test_what_a_connection_can_make_the_server_hold_is_bounded"

# fmt: off
GUARDS = [
    Guard("chat-missing-part", "asyncllm/chat/skeleton.py", "if number not in found", "if False",
          PROMPT + "test_what_cannot_reach_the_prompt_is_refused_by_name"),
    Guard("chat-developer", "asyncllm/chat/prompt.py", "chat = developer_as_system(chat)", "pass",
          PROMPT + "test_a_chat_is_reworded_only_as_far_as_its_template_needs"),
    Guard("chat-thought-ban", "asyncllm/chat/thinking.py",
          "if chat_format.thoughts and not chat_format.thoughts.channels:", "if False:",
          "tests/chat/test_entry_points.py::test_with_no_effort_a_model_that_wants_to_think_cannot"),
    Guard("chat-result-order", "asyncllm/chat/conversation.py", "places.get(result.call_id, len(places))", "0",
          PROMPT + "test_results_are_shown_in_the_order_of_their_calls"),
    Guard("chat-greeting", "asyncllm/chat/prompt.py", "chat = user_speaks_first(chat)", "pass",
          PROMPT + "test_a_greeting_is_not_taken_for_the_users"),
    Guard("chat-json-limit", "asyncllm/chat/json_limit.py", "if self._values_left < 0:", "if False:",
          "tests/chat/test_json_limit.py::test_json_that_would_be_far_larger_when_parsed_or_indented_is_refused"),
    Guard("door-host", "asyncllm/server/app.py", "allowed_hosts is not None or not api_keys", "allowed_hosts",
          "tests/server/http/test_hosts.py::test_only_local_names_are_answered_by_default"),
    Guard("budget-upload", "asyncllm/server/http/budget.py", "budget.in_bodies + self._received + 2 * size > most",
          "False", BUDGET + "test_stalled_uploads_get_a_part_of_the_budget_and_others_go_on"),
    Guard("budget-deadline", "asyncllm/server/http/body.py", "min(earned, anyio.current_time() + patience_seconds)",
          "earned", BUDGET + "test_a_body_has_a_deadline[False]"),
    Guard("budget-trickle", "asyncllm/server/http/body.py", "min(earned, anyio.current_time() + patience_seconds)",
          "anyio.current_time() + patience_seconds", BUDGET + "test_a_body_has_a_deadline[True]"),
    Guard("budget-wait", "asyncllm/server/http/budget.py", "if not granted.is_set():", "if False:",
          BUDGET + "test_a_long_text_waits_for_the_memory_to_be_tokenized[False]"),
    Guard("budget-queue", "asyncllm/server/http/generation.py", "size += held_bytes(stream)", "pass",
          BUDGET + "test_queued_requests_fill_the_budget_and_one_that_never_fits_is_told_so"),
    Guard("budget-growth", "asyncllm/server/http/budget.py", "key=lambda one: -one.size", "key=lambda one: one.size",
          BUDGET + "test_the_largest_request_ends_when_answers_outgrow_the_budget[False]"),
    Guard("budget-deadlock", "asyncllm/server/http/budget.py", "total * RESERVATION_SHARE", "total * 0.7",
          BUDGET + "test_bodies_that_fill_their_share_together_are_all_served"),
    Guard("budget-garbage", "asyncllm/server/http/budget.py", "call_soon(gc.collect)", "call_soon(int)",
          BUDGET + "test_what_cancelled_requests_leave_in_cycles_is_collected"),
    Guard("connection-head-deadline", "asyncllm/server/http/connection.py", "self._limits.head_seconds", "60",
          CONNECTION + "test_a_head_has_a_deadline[first]"),
    Guard("connection-head-size", "asyncllm/server/http/connection.py", "self._unparsed_bytes > MAX_HEAD_BYTES",
          "False", HELD + "[one endless header]"),
    Guard("connection-pipeline", "asyncllm/server/http/connection.py", "len(self.pipeline) >= MAX_PIPELINED", "False",
          HELD + "[many pipelined]"),
    Guard("connection-room", "asyncllm/server/http/connection.py", "len(self.open) > self.most or ", "",
          CONNECTION + "test_stalled_clients_make_room_for_others[silent]"),
]
# fmt: on
