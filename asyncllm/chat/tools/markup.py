"""The terms in which `formats.py` describes how a model writes calls and thoughts.

A layout is the text as the model writes it, with capitals for the parts that vary. It is written and enforced to the
letter. The parser is more lenient: it takes any white space, or none, for a line break.
"""

import hashlib
import re
import secrets
from dataclasses import dataclass
from functools import cached_property

# Matches the parts of a layout that a vocabulary may have as one token.
MARKER = re.compile(r"(｜DSML｜|<｜[^｜]+｜>|<[^<>｜]+>|\[/?[A-Z_]+\])")
_BLANKS = re.compile("CALLS|NAME|ARGUMENTS|KEY|IS_STRING|VALUE")


@dataclass(frozen=True)
class Tags:
    """Each argument is in tags. A string has no quotes or escapes, and any other value is JSON.

    So only the tool's schema tells "1" from 1, unless the layout has IS_STRING, which stands for true or false.
    """

    layout: str  # of one argument: KEY, perhaps IS_STRING, and VALUE
    python_words: bool = False  # the model may write True, False and None

    @cached_property
    def parts(self) -> list[str]:
        """The text around the layout's blanks."""
        return _BLANKS.split(self.layout)

    @property
    def states_type(self) -> bool:
        return "IS_STRING" in self.layout

    @property
    def value_end(self) -> str:
        return self.parts[-1].strip()


@dataclass(frozen=True)
class Literals:
    """The arguments are a list of keys and values, as in a programming language."""

    opener: str
    assign: str
    separator: str
    closer: str
    # If given, this goes around strings, which then have no escapes; and inner objects are written as the arguments
    # are, with sorted keys. Otherwise the values are JSON.
    quote: str = ""
    python_words: bool = False


@dataclass(frozen=True)
class CallFormat:
    name: str  # for --tool-call-parser. Variants that one parser reads share a name
    opener: str
    layout: str  # of one call: NAME and ARGUMENTS
    closer: str = ""
    separator: str = ""  # between calls
    group: str = ""  # if given, one opener and closer go around all calls, with this layout of the CALLS in them
    arguments: Tags | Literals | None = None  # None is a JSON object
    bare: bool = False  # calls that start the answer need no opener or closer
    usually_bare: bool = False
    id_marker: str = ""  # the model may put this and an id of its own after the name
    short_ids: bool = False  # the template refuses any id but one of nine letters and digits
    stop: str = ""  # the token with which the model hands over to the tools, if it is not that of any other answer

    @cached_property
    def parts(self) -> list[str]:
        """The text before a call's name, between that and its arguments, and after those."""
        return _BLANKS.split(self.layout)

    @cached_property
    def group_parts(self) -> list[str]:
        return _BLANKS.split(self.group or "CALLS")

    @property
    def is_object(self) -> bool:
        """Whether a call is a JSON object that has its name in it."""
        return self.layout.lstrip().startswith("{")

    @cached_property
    def markers(self) -> list[str]:
        texts = [self.opener, self.layout, self.closer, self.id_marker]
        if self.arguments:
            texts.append(self.arguments.layout if isinstance(self.arguments, Tags) else self.arguments.quote)
        return markers_in(*texts)

    def new_id(self) -> str:
        return self.accepted_id(f"call_{secrets.token_hex(12)}")

    def accepted_id(self, given: str) -> str:
        """An id that the template accepts. It is deterministic, so results match their calls and prompts cache."""
        if not self.short_ids or re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


@dataclass(frozen=True)
class Channels:
    """An answer is a series of messages. Each has a header, which says if it is a thought, a reply or a call."""

    start: str  # of a header. The prompt ends with the first
    channel: str  # in a header, before the channel's name
    recipient: str  # in a header, before a tool's name
    body: str
    end: str
    stops: tuple[str, ...]  # these end a message, and with it the answer
    thought: str  # the names of the channels
    preamble: str
    reply: str

    def header(self, channel: str) -> str:
        return self.channel + channel + self.body


@dataclass(frozen=True)
class ThoughtFormat:
    name: str  # for --reasoning-parser
    opener: str
    closer: str
    padding: str = ""  # after the opener, and no part of the thought
    channels: Channels | None = None
    efforts: tuple[str, ...] = ()  # the only ones that the model knows, if its template would pass on any other

    @cached_property
    def markers(self) -> list[str]:
        return markers_in(self.opener, self.closer)


def markers_in(*texts: str) -> list[str]:
    return list(dict.fromkeys(marker for text in texts for marker in MARKER.findall(text)))
