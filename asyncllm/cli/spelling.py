"""Reads the words of a command line the way `vllm serve` does."""

import difflib
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from asyncllm.cli.json_keys import with_key

Flags = dict[str, list[str]]  # each flag's values, under its full name. A switch has "true" or "false"

_TRUE, _FALSE = ("true", "1", "yes", "on", "t", "y"), ("false", "0", "no", "off", "f", "n")
_STARTS_FLAG = re.compile(r"--?[A-Za-z]|--$")
_IS_FLAG = re.compile(r"(--|--[a-z][\w-]*|-[a-z]{1,3}|-O\d?)($|[=.])")  # narrower, as a key may start with a dash
_BARE_VALUES = {"--hf-token": "true"}  # what a flag means when its value is left out


class Arity(Enum):
    SWITCH = auto()
    ONE = auto()
    MANY = auto()


class Meaning(NamedTuple):
    name: str
    arity: Arity
    is_negated: bool = False


class Vocabulary:
    """The flags that a command knows, under all of their spellings."""

    def __init__(self, meanings: Mapping[str, Meaning], *, abbreviates: bool = False) -> None:
        """Each switch also gets vLLM's opposites: `--no-enable-x` and `--disable-x` for `--enable-x`."""
        self._abbreviates = abbreviates
        self._meanings = dict(meanings)
        for name in {one.name for one in meanings.values() if one.arity is Arity.SWITCH}:
            opposite = re.sub(r"^--(en|dis)able-", lambda verb: "--disable-" if verb[1] == "en" else "--enable-", name)
            for spelling, is_negated in ((name, False), (opposite, True)):
                self._meanings.setdefault(spelling, Meaning(name, Arity.SWITCH, is_negated))
                self._meanings.setdefault(f"--no-{spelling[2:]}", Meaning(name, Arity.SWITCH, not is_negated))

    def find(self, written: str) -> Meaning | None:
        """`written` may have underscores, and if the vocabulary abbreviates, may be the start of just one flag."""
        name = written.replace("_", "-")
        if name in self._meanings or not (self._abbreviates and name.startswith("--")):
            return self._meanings.get(name)
        longer = {meaning for spelling, meaning in self._meanings.items() if spelling.startswith(name)}
        return longer.pop() if len(longer) == 1 else None

    def nearest(self, written: str) -> str | None:
        name, known = written.replace("_", "-").lstrip("-"), {one.lstrip("-"): one for one in self._meanings}
        return next((known[near] for near in difflib.get_close_matches(name, known, n=1)), None)


@dataclass
class Given:
    """What a command line or a file says. No problem quotes a value, since any might be a secret."""

    flags: Flags = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def add(self, flag: Meaning, values: list[str], key: str = "") -> None:
        """`key` is the dotted path of a key in the flag's JSON. A flag with one value keeps the last that it gets."""
        if key and flag.arity is not Arity.ONE:
            self.problems.append(f"{flag.name} takes no JSON, so no dot can follow its name")
        elif key:
            try:
                self.flags[flag.name] = [with_key(self.flags.get(flag.name, ["{}"])[-1], key, values[0])]
            except ValueError:
                self.problems.append(f"{flag.name}.{key} does not fit the rest of {flag.name}")
        elif flag.arity is Arity.MANY:
            self.flags.setdefault(flag.name, []).extend(values)
        elif flag.name == "--config" and flag.name in self.flags:
            self.problems.append("--config is given twice, and only one file can be read")
        elif flag.arity is Arity.ONE:
            self.flags[flag.name] = values
        elif values[0].lower() in _TRUE + _FALSE:
            self.flags[flag.name] = ["false" if is_off(values[0]) != flag.is_negated else "true"]
        else:
            self.problems.append(f"{flag.name} must be true or false")


def is_off(value: str) -> bool:
    return value.lower() in _FALSE


def read_words(words: Sequence[str], vocabulary: Vocabulary, *, takes_lists: bool) -> Given:
    """With `takes_lists`, `--api-key A B` is two keys. Without, B is an argument."""
    given, rest = Given(), deque(words)
    while rest:
        word = rest.popleft()
        if word == "--":
            given.arguments += rest
            break
        if not _STARTS_FLAG.match(word):
            given.arguments.append(word)
            continue
        head, equals, value = re.sub(r"^-O(?=\w)", "-O=", word).partition("=")
        written, _, key = head.partition(".")
        if (flag := vocabulary.find(written)) is None:
            given.problems.append(_unknown(written, vocabulary))
            _take_values(rest)
            continue
        values = [value] if equals else _take_first_value(rest, flag)
        if flag.arity is Arity.MANY and takes_lists:
            values += _take_values(rest)
        if values:
            given.add(flag, values, key)
        else:
            given.problems.append(f"{flag.name} needs a value")
    return given


def _take_first_value(rest: deque[str], flag: Meaning) -> list[str]:
    """A flag is never taken for a value: in `--api-key $UNSET --enable-lora`, it would become the key."""
    if flag.arity is Arity.SWITCH:  # older releases of vLLM take `--enable-chunked-prefill False`
        return [rest.popleft() if rest and rest[0].lower() in ("true", "false") else "true"]
    if rest and not _IS_FLAG.match(rest[0]):
        return [rest.popleft()]
    return [_BARE_VALUES[flag.name]] if flag.name in _BARE_VALUES else []


def _take_values(rest: deque[str]) -> list[str]:
    values = []
    while rest and not _STARTS_FLAG.match(rest[0]):
        values.append(rest.popleft())
    return values


def _unknown(written: str, vocabulary: Vocabulary) -> str:
    """Shows only what looks like a flag's name. The rest may be a key that starts with a dash, or is joined to it."""
    name = re.findall(r"--[\w-]*|-\w{0,3}", written)[0]
    if vocabulary.find(name) and written.startswith(f"{name} "):
        return f"{name} and its value are one argument: give them as two, or join them with ="
    near = vocabulary.nearest(written)
    return f"{name}{'...' * (name != written)} is not a flag" + (f". Did you mean {near}?" if near else "")


def options_of(params: Iterable[Any]) -> dict[str, Any]:
    """A typer command's flags, by their first names."""
    return {param.opts[0]: param for param in params if param.param_type_name == "option"}


def meanings_of(options: Mapping[str, Any]) -> dict[str, Meaning]:
    meanings: dict[str, Meaning] = {}
    for name, option in options.items():
        arity = Arity.SWITCH if option.is_flag else Arity.MANY if option.multiple else Arity.ONE
        meanings |= {one: Meaning(name, arity, one not in option.opts) for one in option.opts + option.secondary_opts}
    return meanings


def plain_words(flags: Flags, arguments: Sequence[str], options: Mapping[str, Any]) -> list[str]:
    """The same command line, in the one spelling that typer reads."""
    words: list[str] = []
    for name, values in flags.items():
        if options[name].is_flag:
            words += options[name].secondary_opts[:1] if is_off(values[0]) else [name]
        else:
            words += [word for value in values for word in (name, value)]
    return [*words, "--", *arguments]
