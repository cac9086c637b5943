"""vLLM's ways to write a flag's JSON: key by key, as in `--flag.a.b 1`, and with sizes such as 4k for numbers."""

import json
import re
from typing import Any

from asyncllm.cli.sizes import SIZE, read_size

_STRING_OR_SIZE = re.compile(rf'"(?:[^"\\]|\\.)*"|\b{SIZE.pattern}\b')


def read_json(text: str) -> Any:
    """Text that is not JSON is taken as a string."""
    try:
        return json.loads(_STRING_OR_SIZE.sub(lambda found: str(read_size(found[0])) if found[1] else found[0], text))
    except (ValueError, RecursionError):
        return text


def with_key(whole: str, path: str, text: str) -> str:
    """Sets the key at a dotted `path`. A path that ends in + adds to a list, from values with commas between them.

    Raises ValueError if something other than an object, or a list for +, is already in the way.
    """
    *parents, key = path.removesuffix("+").split(".")
    root = node = read_json(whole)
    for parent in parents:
        node = node.setdefault(parent, {}) if isinstance(node, dict) else None
    if not isinstance(node, dict) or (path.endswith("+") and not isinstance(node.get(key, []), list)):
        raise ValueError(path)
    node[key] = [*node.get(key, []), *text.split(",")] if path.endswith("+") else read_json(text)
    return json.dumps(root)
