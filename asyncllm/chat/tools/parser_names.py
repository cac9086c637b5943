"""Checks the names of the parsers. It imports no torch, so that `serve` can refuse a bad name before a model loads."""

from asyncllm.chat.tools.formats import CALL_FORMATS, HARMONY, HARMONY_THINK, THOUGHT_FORMATS
from asyncllm.config.setting import bad_setting


def check_parsers(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    if tool_call_parser not in (None, *CALL_FORMATS):
        raise bad_setting("--tool-call-parser", f"one of {', '.join(sorted(CALL_FORMATS))}", tool_call_parser)
    if reasoning_parser not in (None, *THOUGHT_FORMATS):
        raise bad_setting("--reasoning-parser", f"one of {', '.join(sorted(THOUGHT_FORMATS))}", reasoning_parser)
    only_one_is_harmony = (tool_call_parser == HARMONY.name) != (reasoning_parser == HARMONY_THINK.name)
    if tool_call_parser and reasoning_parser and only_one_is_harmony:
        rule = f"{HARMONY_THINK.name} when --tool-call-parser is {HARMONY.name}, and only then"
        raise bad_setting("--reasoning-parser", rule, reasoning_parser)
