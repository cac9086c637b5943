from tests.mutate.guard import Guard

PAGE = "asyncllm/server/page/"
CHAT = "tests/server/page/test_chat.py::"
KEEPING = "tests/server/page/test_keeping.py::"
CHARTS = "tests/server/page/test_charts.py::"
NO_ROOM = KEEPING + "test_a_document_that_the_browser_has_no_room_for_is_not_lost_in_silence"
CRASH = CHARTS + "test_a_crash_leaves_the_minute_before_it_on_the_charts"

# fmt: off
GUARDS = [
    Guard("page-double-click", PAGE + "dom.js", "event.detail > 1 || act()", "act()",
          CHAT + "test_a_double_click_on_send_does_not_stop_the_answer"),
    Guard("page-unanswered", PAGE + "conversation.js", "messages.at(-1).content +=", "messages.at(-1).content =",
          CHAT + "test_a_question_that_was_stopped_before_its_answer_stays_in_the_conversation"),
    Guard("page-no-room", PAGE + "chat.js", "if (!keep()) event.preventDefault();", "keep();", NO_ROOM),
    Guard("page-outage", PAGE + "charts.js", "timeline.interrupt();", "", CRASH),
    Guard("page-restart", PAGE + "timeline.js", "this.#isBroken || hasRestarted", "this.#isBroken", CRASH),
    Guard("page-docs-prefix", "asyncllm/server/openapi/docs.js", "{ url: server }", '{ url: "/" }',
          "tests/server/page/test_docs.py::test_the_examples_run_behind_a_prefix_that_the_server_is_not_told_of"),
    Guard("page-docs-length", "asyncllm/server/openapi/examples.py", ', "max_output_tokens": _LENGTH', "",
          "tests/server/test_openapi.py::test_every_example_is_valid_gets_a_200_and_has_a_length_limit"),
]
