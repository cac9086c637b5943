"""The scan that bounds a request's shape before it is parsed, with small limits and slices.

It raises only its two refusals. It refuses a text just when a plain count of the whole is over a limit.
"""

import asyncio
import json
import re
from functools import cache
from itertools import accumulate
from unittest.mock import patch

from starlette.exceptions import HTTPException

from asyncllm.server.http import body
from asyncllm.types.errors import VLLMValidationError
from tests.fuzz.target import Target

BOUNDS = body.JsonBounds(depth=4, values=8, containers_and_keys=10)
STRING = re.compile(rb'"(?:[^"\\]|\\.?)*"?', re.DOTALL)
_loop = cache(asyncio.new_event_loop)


def check(data):
    """The first byte sets the size of a slice."""
    text = data[1:]
    bounds = BOUNDS._replace(slice_bytes=int.from_bytes(data[:1]) % 16 + 2)
    try:
        _loop().run_until_complete(body.check_json_bounds(text, bounds))
        refused = False
    except (VLLMValidationError, HTTPException):
        refused = True
    marks, stray_backslash, _ = STRING.sub(b"", text).partition(b"\\")  # no parser reads past one
    assert refused == _is_over(marks) or (stray_backslash and refused)


def _is_over(marks):
    depth = max(accumulate(((byte in b"[{") - (byte in b"]}") for byte in marks), initial=0))
    counts = [depth, marks.count(b",") + 1, sum(map(marks.count, b"[{:"))]
    return any(count > limit for count, limit in zip(counts, BOUNDS[:3], strict=True))


def seeds():
    for value in (
        {"a": [[["x"]]]},
        [{}, {}, {}],
        {"prompt": list(range(8))},
        {"a": 'b\\\\"[[[[[,,,,,,,,\\', "c": {"é": None}},
    ):
        for size in (0, 1, 15):
            yield bytes([size]) + json.dumps(value).encode()


def miss_closing_braces():
    return patch.object(body, "_NOT_MARKS", body._NOT_MARKS + b"}")


BODIES = Target(check, seeds, miss_closing_braces, [b'\\"', b"\\\\", b'{"":0}', b'"":{},', b"[]", b",0"])
