"""Applies the table to the flags and variables that were given."""

import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from asyncllm.cli.json_keys import read_json
from asyncllm.cli.spelling import Arity, Flags, Meaning, Vocabulary, is_off, meanings_of
from asyncllm.cli.vllm.rows import Entry, Verdict
from asyncllm.cli.vllm.table import SHORT_FLAGS, TABLE

_UNSET = ("", "None")  # vLLM reads these as no value, and charts write them for a setting that is left empty
_EMPTY_JSON = ("null", "{}", "[]")
# Kubernetes gives each pod such variables for every Service, and so for any that is named vllm or vllm-something.
_SERVICE_LINK = re.compile(
    r"VLLM(_\w+)?_((SERVICE_HOST|SERVICE_PORT\w*|PORT_\d+_(TCP|UDP|SCTP)\w*)=|PORT=(tcp|udp|sctp)://)"
)


def vocabulary_of(options: Mapping[str, Any]) -> Vocabulary:
    """vLLM's flags, and the `options` of `asyncllm serve`."""
    meanings = {name: Meaning(name, arity) for name, arity in TABLE.flags().items()} | meanings_of(options)
    return Vocabulary(meanings | {short: meanings[name] for short, name in SHORT_FLAGS.items()}, abbreviates=True)


@dataclass
class Review:
    """Collects what is ignored and what is refused. Neither list has a value in it, since any might be a secret."""

    options: Mapping[str, Any]  # those of `asyncllm serve`
    ignored: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)

    def flags(self, given: Flags) -> Flags:
        """The flags of ours that do what `given` asks for."""
        kept: Flags = {}
        renamed: Flags = {}
        for name, values in given.items():
            if not TABLE.named(name):
                kept[name] = values
            elif len(values) > 1 or not self._is_unset(name, values[0]):
                if isinstance(keys := read_json(values[0]), dict) and TABLE.has_keys(name):
                    values = [json.dumps(keys)]
                    parts = [(f"{name}.{key}", _text(value)) for key, value in keys.items()]
                    parts = [(part, value) for part, value in parts if value not in (*_UNSET, *_EMPTY_JSON)]
                else:
                    parts = [(name, " ".join(values))]
                verdicts = [self._judge(part, value, renamed) for part, value in parts]
                if set(verdicts) == {Verdict.HONOURED}:
                    kept[name] = values
        return self._join_keys(renamed | kept)

    def variables(self, environment: Mapping[str, str], *, refuses_unknown: bool) -> Flags:
        """The flags of ours that stand for variables. An honoured variable is read by the setting that it names."""
        renamed: Flags = {}
        for name, value in sorted(environment.items()):
            if not name.startswith("VLLM_") or not value.strip() or _SERVICE_LINK.match(f"{name}={value}"):
                continue
            if TABLE.named(name):
                self._judge(name, value.strip(), renamed)
            else:  # it may well be the deployment's own, such as VLLM_MODEL
                known = [entry.name for entry in TABLE.entries if entry.row.verdict is Verdict.HONOURED]
                near = "".join(f"; did you mean {one}?" for one in difflib.get_close_matches(name, known, 1, 0.85))
                (self.refusals if refuses_unknown else self.ignored).append(f"{name} (not one of vLLM's{near})")
        return renamed

    @staticmethod
    def _join_keys(flags: Flags) -> Flags:
        """Some flags stand for one key of another flag's JSON. If that JSON has the key too, it wins."""
        joined = {name: values for name, values in flags.items() if "." not in name}
        for name, (value, *_) in flags.items():
            flag, _, key = name.partition(".")
            # Anything but an object is refused later, by the flag's own check.
            if key and isinstance(keys := read_json(joined.get(flag, ["{}"])[0]), dict):
                joined[flag] = [json.dumps({key: read_json(value)} | keys)]
        return joined

    def _is_unset(self, name: str, value: str) -> bool:
        if (option := self.options.get(name)) is None:
            return name != "--model" and value in (*_UNSET, *_EMPTY_JSON)
        # An empty key or certificate must not come to mean an open server. An empty host is refused where it is bound.
        return value in _UNSET and name != "--host" and option.rich_help_panel != "Access"

    def _judge(self, name: str, value: str, renamed: Flags) -> Verdict:
        entry = TABLE.find(name, value) or TABLE.find(name.partition(".")[0], "")
        assert entry, f"the table has no row for any value of {name}"
        verdict, note = entry.row.verdict, entry.row.note
        is_switched_off = entry.arity is Arity.SWITCH and is_off(value)
        if verdict is Verdict.RENAMED and not is_switched_off:
            flag, _, fixed = note.partition("=")
            renamed[flag] = [fixed or value]
        elif verdict is Verdict.REFUSED and not is_switched_off:
            self.refusals.append(f"{name}{_other_than(entry, name)} is refused: {note}")
        elif verdict is Verdict.NO_EFFECT or (verdict is Verdict.ALREADY_SO and is_switched_off and name[0] == "-"):
            self.ignored.append(name)
        return verdict


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _other_than(refused: Entry, name: str) -> str:
    """Says which values are meant, without quoting the one that was given."""
    if refused.values:
        return f" {' or '.join(refused.values)}"
    accepted = [value for entry in TABLE.named(name) for value in entry.values]
    return f", other than {' or '.join(accepted)}," if accepted else ""
