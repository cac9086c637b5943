"""`--config`: flags from a YAML file. They become the command's defaults, so the command line wins."""

import difflib
import json
from pathlib import Path
from typing import Any

import typer

from asyncllm.cli.report import one_line_errors
from asyncllm.config.yaml_errors import yaml_errors
from asyncllm.types.errors import StartupError

# These flags take JSON. In the file, their values may be written as YAML instead.
_JSON_FLAGS = {"kv_transfer_config", "lora_modules", "allowed_origins", "allowed_methods", "allowed_headers"}


def apply_config(context: typer.Context, path: str | None) -> str | None:
    """The file holds flags of `serve`. Another command takes those that it shares, so one file can serve both."""
    if path is not None:
        commands = vars(context.find_root().command)["commands"]
        with one_line_errors():
            context.default_map = _defaults(path, commands["serve"].params)
    return path


def _defaults(path: str, params: list[Any]) -> dict[str, Any]:
    params = [param for param in params if param.name != "config"]
    by_key = {param.name.replace("_", "-"): param for param in params}
    opposites = {name.lstrip("-"): param for param in params for name in param.secondary_opts}
    defaults, seen = {}, set()
    for written, (value, raw) in _read(path).items():
        key = written.replace("_", "-")
        if (param := by_key.get(key) or opposites.get(key)) is None:
            hint = "".join(f". Did you mean {near}?" for near in difflib.get_close_matches(key, by_key, n=1))
            raise StartupError(f"{path}: {written!r} is not a flag{hint}")
        if param.name in seen:
            raise StartupError(f"{path}: {written} is set twice, in two spellings")
        seen.add(param.name)
        # An empty value normally means the default. For a key or a certificate, that would leave the server open.
        if value is None and param.rich_help_panel == "Access":
            raise StartupError(f"{path}: {written} has no value. Quote one that starts with #, or remove the line")
        if value is None:
            continue
        if key in opposites:
            if not isinstance(value, bool):
                raise StartupError(f"{path}: {written} must be true or false")
            raw = str(not value)
        given = value if param.name in _JSON_FLAGS else raw
        items = given if param.multiple and isinstance(given, list) else [given]
        if param.name in _JSON_FLAGS:
            items = [item if isinstance(item, str) else json.dumps(item, default=str) for item in items]
        if not items or not all(isinstance(item, str) for item in items):
            raise StartupError(f"{path}: {written} must be one value{', or a list of some' * param.multiple}")
        defaults[param.name] = items if param.multiple else items[0]
    return defaults


def _read(path: str) -> dict[str, tuple[Any, Any]]:
    """Each key's value twice: as YAML understands it, and as the text that was written.

    Most flags need the text, since YAML would read the API key 0123 as the octal number 83.
    """
    import yaml

    class RawTextLoader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            """Refuses a repeated key. PyYAML would silently keep the last of the two."""
            names = [key.value for key, _ in node.value]
            for index, (key, _) in enumerate(node.value):
                if key.value in names[:index]:
                    place = f"{path}, line {key.start_mark.line + 1}"
                    raise StartupError(f"{place}: {key.value} is set twice. Write several values as [a, b]")
            return super().construct_mapping(node, deep)

    with yaml_errors(f"--config {path}"):
        content = Path(path).read_bytes()
        values, raw = yaml.safe_load(content) or {}, yaml.load(content, RawTextLoader) or {}
    if not isinstance(values, dict) or not isinstance(raw, dict):
        raise StartupError(f"{path} must map flags to values, as in 'port: 8000'")
    return {key: (values.get(key), raw[key]) for key in raw}
