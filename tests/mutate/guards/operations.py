from tests.mutate.guard import Guard

HTTP = "asyncllm/server/http"
CONNECTION, REDACTION = f"{HTTP}/connection.py", f"{HTTP}/redaction.py"
PROXIES, LOG = (f"tests/server/http/test_{name}.py::test_" for name in ("proxies", "refusal_log"))
TRACES = "tests/server/test_traces.py::test_"
ENDINGS = f"{TRACES}every_ending_and_route_has_the_spans_that_it_earned"

# fmt: off
GUARDS = [
    Guard("serving-upgrade-body", CONNECTION, " + data[offer.args[0] :]", "",
          f"{PROXIES}an_offer_to_upgrade_is_declined_and_the_connection_goes_on"),
    Guard("serving-websocket", CONNECTION, "if self._wants_websocket:", "if False:",
          f"{PROXIES}a_websocket_gets_the_status_that_sends_codex_to_http"),
    Guard("serving-keep-alive", CONNECTION, "timeout_keep_alive if self._is_between_requests",
          "timeout_keep_alive if False", f"{PROXIES}an_idle_connection_outlasts_the_deadline_for_a_head"),
    Guard("serving-root-boundary", CONNECTION, 'startswith(root + b"/")', "startswith(root)",
          f"{PROXIES}a_root_path_works_whether_or_not_the_proxy_strips_it[kept]"),
    Guard("serving-log-quotes", REDACTION, "message[: found.end()] + BLANK", "message",
          f"{LOG}no_part_of_a_refused_request_is_logged"),
    Guard("serving-log-path", REDACTION, "_RANDOM_NAME.sub(BLANK, path)", "path",
          f"{LOG}each_kind_of_refusal_is_logged_with_its_reason"),
    Guard("serving-log-rate", f"{HTTP}/refusals.py", "self._in_window <= LINES_A_WINDOW and ", "",
          f"{LOG}a_flood_of_refusals_is_counted_and_not_logged"),
    Guard("serving-span-count", "asyncllm/server/otel/spans.py", "enumerate(answers[:MAX_DETAILED_ANSWERS])",
          "enumerate(answers)", ENDINGS),
    Guard("serving-span-key", "asyncllm/server/otel/export.py", "user_middleware.append(", "user_middleware.insert(1, ",
          ENDINGS),
]
# fmt: on
