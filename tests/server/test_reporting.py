"""The summary that a server logs at its start."""

import logging
from unittest.mock import Mock

import pytest

from asyncllm.chat.tools.chat_format import ToolSupport
from asyncllm.config.trace_settings import TraceSettings
from asyncllm.server.reporting import reporting


@pytest.mark.parametrize(("is_native", "said"), [(False, "a plain one is used"), (True, "name a --tool-call-parser")])
def test_a_model_with_no_known_call_format_is_told_whether_it_needs_a_flag(caplog, is_native, said):
    caplog.set_level(logging.INFO, "asyncllm")
    app = Mock(**{"state.chat_format.tools": ToolSupport(None, is_native)})
    with reporting(app, Mock(max_model_len=8), TraceSettings(), with_stats=False):
        assert said in caplog.text
