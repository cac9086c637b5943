"""Reads LMCache's settings from its YAML file, from `LMCACHE_*` variables, and from vLLM's extra config."""

import json
import logging
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from asyncllm.config.yaml_errors import yaml_errors
from asyncllm.types.errors import StartupError

logger = logging.getLogger(__name__)

_BOOLEANS = dict.fromkeys(["true", "1", "yes", "on"], "true") | dict.fromkeys(["false", "0", "no", "off"], "false")
_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_MAX_NUMBER = 1e8
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"


class _Entry(NamedTuple):
    value: object
    label: str  # its name and source as the user wrote them, for messages
    was_read: bool = False


class LmcacheSettings:
    """The three sources merged as in LMCache: variables override the file, and the extra config overrides both.

    A setting that is read is marked, so that `unused` can list the ones that had no effect.
    """

    def __init__(self, extra_config: Mapping[Any, Any]) -> None:
        self._entries: dict[str, _Entry] = {}
        variables = {name: value for name, value in os.environ.items() if name.startswith("LMCACHE_")}
        if path := _clean(variables.pop("LMCACHE_CONFIG_FILE", None)):
            self.add(_read_file(path), "{} (in LMCACHE_CONFIG_FILE)")
        for name, value in variables.items():
            self._entries[name.removeprefix("LMCACHE_").lower()] = _Entry(value, name)
        for name, value in extra_config.items():
            key = name.removeprefix("lmcache.") if str(name).startswith("lmcache.") else f"extra {name}"
            self._entries[key] = _Entry(value, f"{_shown(name)} (in kv_connector_extra_config)")

    def add(self, values: Mapping[Any, Any], label: str) -> None:
        """`label` is a template for messages, with `{}` in the place of a setting's name."""
        self._entries |= {str(name): _Entry(value, label.format(_shown(name))) for name, value in values.items()}

    def unpack(self, name: str) -> None:
        """Replaces a mapping, which a variable gives as JSON, by a setting `name.KEY` for each of its keys."""
        if name not in self._entries or (text := _clean(values := self._entries[name].value)) is None:
            return
        if isinstance(values, str):
            with suppress(ValueError, RecursionError):
                values = json.loads(text)
        if not isinstance(values, Mapping):
            raise self.error(name, "must be a mapping, or a JSON object")
        del self._entries[name]
        self._entries |= {f"{name}.{key}": _Entry(value, f"{_shown(key)} (in {name})") for key, value in values.items()}

    def text(self, name: str) -> str | None:
        """A setting as text, or None if it is unset. A list's items are joined by commas."""
        if (entry := self._entries.get(name)) is None:
            return None
        self._entries[name] = entry._replace(was_read=True)
        values = entry.value if isinstance(entry.value, list | tuple) else [entry.value]
        if any(isinstance(value, Mapping | list) for value in values):
            raise self.error(name, "must be a plain value")
        text = ",".join(filter(None, map(_clean, values)))
        if not text.isprintable():
            raise self.error(name, "holds a character that can't be printed")
        return text or None

    def boolean(self, name: str) -> bool | None:
        if (text := self.text(name)) is None:
            return None
        if text.lower() not in _BOOLEANS:
            raise self.error(name, "must be true or false")
        return _BOOLEANS[text.lower()] == "true"

    def number(self, name: str) -> float | None:
        if (text := self.text(name)) is None:
            return None
        if not _NUMBER.fullmatch(text) or float(text) > _MAX_NUMBER:
            raise self.error(name, f"must be a number from 0 to {_MAX_NUMBER:.0f}, with no unit or comma")
        return float(text)

    def agrees(self, name: str, wanted: Collection[str]) -> bool:
        """Whether a setting is unset, was already read, or has one of the values in `wanted`."""
        entry = self._entries.get(name)
        text = _clean(entry.value) if entry and not entry.was_read else None
        return text is None or text.lower() in wanted or _BOOLEANS.get(text.lower(), text) in wanted

    def unused(self, harmless: Mapping[str, Collection[str]]) -> list[str]:
        """The labels of the settings that were never read, except those that have their value in `harmless`."""
        return [entry.label for name, entry in self._entries.items() if not self.agrees(name, harmless.get(name, ()))]

    def error(self, name: str, fault: str) -> StartupError:
        return StartupError(f"{self._entries[name].label if name in self._entries else name} {fault}")


def _clean(value: object) -> str | None:
    """A value as text, or None if it means unset. Drops the quotes and line ends that env files often leave in."""
    if isinstance(value, Mapping | list):
        return "(nested)" if value else None
    text = str(value).strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1].strip()
    return None if text.lower() in ("", "none", "null") else text


def _shown(name: object) -> str:
    """Cuts a name at its first odd character: after a typo like `url=...`, the name would show a secret value."""
    return re.split(r"[^\w.-]", str(name))[0] or "(an odd name)"


def _read_file(path: str) -> dict[Any, Any]:
    import yaml

    where = f"LMCACHE_CONFIG_FILE ({path})"
    with yaml_errors(where):
        # Text that was pasted from a web page has no-break spaces, which YAML would take as a part of a name.
        content = Path(os.path.expanduser(path)).read_bytes().replace(_NO_BREAK_SPACE.encode(), b" ")
        documents = [document for document in yaml.safe_load_all(content) if document is not None]
    if len(documents) > 1 or not all(isinstance(document, dict) for document in documents):
        raise StartupError(f"{where} must hold one YAML mapping, in lines such as `chunk_size: 256`")
    if any(_NO_BREAK_SPACE in str(name) for document in documents for name in document):  # in a UTF-16 file
        raise StartupError(f"{where} has a no-break space in a setting's name: use plain spaces")
    if not documents:
        logger.warning("%s is empty, so LMCache's defaults apply", where)
    return documents[0] if documents else {}
