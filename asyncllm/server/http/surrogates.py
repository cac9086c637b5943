"""Mends JSON that has half of a surrogate pair, which JavaScript leaves when it cuts a string inside an emoji."""

import re

from asyncllm.server.http.time_slices import in_turns

_HALF = rb"\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
_PAIR = rb"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
# The next piece of the text: a lone half, or a short run of anything else that splits no escape and no pair.
_PIECE = re.compile(rb"(?:[^\\]{1,256}|%b|(?!%b)\\.?){1,256}|(%b)" % (_PAIR, _HALF, _HALF), re.DOTALL)


async def without_lone_surrogates(text: bytes) -> bytes:
    """Each lone half becomes U+FFFD, as it would if JavaScript encoded the string as UTF-8."""
    mended = bytearray(text)
    async for piece in in_turns(_PIECE.finditer(text)):
        if piece[1]:
            mended[piece.start() : piece.end()] = rb"\ufffd"
    return bytes(mended)
