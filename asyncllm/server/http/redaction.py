"""Takes what a client sent out of an error's message or a path, so that the log can have the rest.

Messages quote the value that they refuse, which may be a prompt, a key, a salt or a stored response's id. Two filters
run, so that no message has to remember this. The first drops the places where messages quote. The second drops each
word that is nowhere in this package's source, and so catches a value that a message has put anywhere else.
"""

import re
import string
from functools import cache
from pathlib import Path
from urllib.parse import quote

MAX_REASON_LENGTH = 300
MAX_PATH_LENGTH = 128
BLANK = "..."

# From the first quote to the last, since a shortened value may have quotes inside it. An apostrophe is not a quote.
_QUOTED = re.compile(r"""(?<!\w)b?['"](.*['"](?!\w)|.*)""", re.DOTALL)
# What follows "got" is the value, and what follows a colon may be another library's words about it. msgspec's
# "got `str`" names only a type.
_TAIL = re.compile(r"(: |\bgot (?!`[a-z]+`( - at |$))|\n).*", re.DOTALL)
_WORD = re.compile(r"\w+(?:-\w+)*")
_SMALL_NUMBER = re.compile(r"[0-9]{1,9}")
_RANDOM_NAME = re.compile(r"[\w-]{24,}")  # longer than any part of a route, and shorter than a response's id


def redact_message(message: str) -> str:
    unquoted = _TAIL.sub(lambda tail: tail[1] + BLANK, _QUOTED.sub(BLANK, message[: 4 * MAX_REASON_LENGTH]))
    ours = _WORD.sub(lambda word: word[0] if _is_ours(word[0]) else BLANK, unquoted)
    return re.sub(r"[^ -~]+", " ", ours)[:MAX_REASON_LENGTH]


def redact_path(path: str) -> str:
    return printable(_RANDOM_NAME.sub(BLANK, path))[:MAX_PATH_LENGTH]


def printable(text: str) -> str:
    """Escapes `text` to one word of ASCII, which can neither break a header nor pose as a line of the log."""
    return quote(text, safe=string.punctuation)


@cache
def own_words() -> frozenset[str]:
    source = " ".join(file.read_text("utf-8") for file in Path(__file__).parents[2].rglob("*.py"))
    return frozenset(_WORD.findall(" ".join(set(source.lower().split()))))


def _is_ours(word: str) -> bool:
    return word.lower() in own_words() or _SMALL_NUMBER.fullmatch(word) is not None
