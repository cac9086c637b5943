"""Removes the line that Claude Code puts before its system prompt.

It holds a hash that changes with each request. It tells a model nothing, and no prefix after it would ever be cached.
Gateways pass it on when they translate to OpenAI's APIs, so it is removed from those too.
"""

import re
from collections.abc import Sequence
from typing import Any

# Only the `key=value;` pairs are matched, since a gateway may join the system prompt to them with no line break.
_PAIRS = r'x-anthropic-billing-header:(?: ?[\w.-]{1,64}=[^;\n"\\]{0,256};?){1,32}'
_LINE = re.compile(rf"{_PAIRS} *\n*")
_LINE_IN_JSON = re.compile(_PAIRS.encode())


def without_billing_line(messages: Sequence[Any]) -> Sequence[Any]:
    """Looks only at the start of the first message, and only if that is a system message."""
    match messages:
        case [{"role": "system" | "developer", "content": content} as first, *others]:
            part, *rest = content if isinstance(content, list) and content else [content]
            text = part.get("text") if isinstance(part, dict) else part
            if isinstance(text, str) and (line := _LINE.match(text)):
                kept = [*filter(None, [text[line.end() :]]), *rest]
                return [first | {"content": kept}, *others] if kept else others
    return messages


def json_without_billing_line(text: bytes) -> bytes:
    """For the replicas' router, which compares requests without parsing them."""
    return _LINE_IN_JSON.sub(b"", text, count=1)
