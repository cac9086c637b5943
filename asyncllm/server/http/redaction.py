"""Takes what a client sent out of an error's message or a path, so that the log can have the rest.

A message may hold the value that it refuses, such as a prompt, a key, a salt or a stored response's id. It must put
such a value in quotes, after a colon or after "got", since the log keeps all that comes before the first of those.
"""

import re
import string
from urllib.parse import quote

MAX_REASON_LENGTH = 300
MAX_PATH_LENGTH = 128
BLANK = "..."

# An apostrophe is not a quote. msgspec's "got `str`" names only a type.
_BEFORE_VALUE = re.compile(r"""(?<!\w)(?=b?['"])|: |\n|\bgot (?!`[a-z]+`( - at |$))""")
_RANDOM_NAME = re.compile(r"[\w-]{24,}")  # longer than any part of a route, and shorter than a response's id


def redact_message(message: str) -> str:
    """Nothing after a quote is kept, since a shortened value may lack its closing quote, or have others inside it."""
    message = message[:MAX_REASON_LENGTH]
    if found := _BEFORE_VALUE.search(message):
        message = message[: found.end()] + BLANK
    return re.sub(r"[^ -~]+", " ", message)[:MAX_REASON_LENGTH]


def redact_path(path: str) -> str:
    return printable(_RANDOM_NAME.sub(BLANK, path))[:MAX_PATH_LENGTH]


def printable(text: str) -> str:
    """Escapes `text` to one word of ASCII, which can neither break a header nor pose as a line of the log."""
    return quote(text, safe=string.punctuation)
