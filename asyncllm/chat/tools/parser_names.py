"""Checks the names of the parsers. It imports no torch, so that `serve` can refuse a bad name before a model loads."""

from asyncllm.chat.tools.formats import CALL_FORMATS, THOUGHT_FORMATS
from asyncllm.config.setting import bad_setting


def check_parsers(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    if tool_call_parser not in (None, *CALL_FORMATS):
        raise bad_setting("--tool-call-parser", f"one of {', '.join(CALL_FORMATS)}", tool_call_parser)
    if reasoning_parser not in (None, *THOUGHT_FORMATS):
        raise bad_setting("--reasoning-parser", f"one of {', '.join(THOUGHT_FORMATS)}", reasoning_parser)
