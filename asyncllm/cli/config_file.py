"""`--config`: flags from a YAML file. They become the command's defaults, so the command line wins."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from asyncllm.cli.report import exit_with_errors, one_line_errors
from asyncllm.cli.setting_flags import JSON
from asyncllm.cli.spelling import Arity, Flags, Given, options_of
from asyncllm.cli.vllm.review import Review, vocabulary_of
from asyncllm.config.yaml_errors import yaml_errors
from asyncllm.types.errors import StartupError


def apply_config(context: typer.Context, path: str | None) -> str | None:
    """For a command other than `serve`. It takes the flags that it shares with `serve`, so one file can serve both."""
    if path is not None:
        review = Review(options_of(vars(context.find_root().command)["commands"]["serve"].params))
        with one_line_errors():
            file = read_config(path, review.options)
        context.default_map = as_defaults(review.flags(file.flags), review.options)
        if problems := [*file.problems, *review.refusals]:
            exit_with_errors(problems)
    return path


def as_defaults(flags: Flags, options: Mapping[str, Any]) -> dict[str, Any]:
    """The flags as a typer context's `default_map`."""
    defaults: dict[str, Any] = {"model": flags["--model"][0]} if "--model" in flags else {}
    given = ((options[name], values) for name, values in flags.items() if name != "--model")
    return defaults | {option.name: values if option.multiple else values[0] for option, values in given}


def read_config(path: str, options: Mapping[str, Any]) -> Given:
    """`options` are those of `serve`. A key may be spelled in any way that its flag may."""
    vocabulary, given, seen, problems = vocabulary_of(options), Given(), set(), []
    for written, (value, raw) in _read(path).items():
        name, _, key = written.partition(".")
        flag = vocabulary.find(f"-{name}") or vocabulary.find(f"--{name}")
        if flag is None or flag.name == "--config":
            near = None if flag else vocabulary.nearest(name)
            problems.append(f"{written!r} is not a flag" + (f". Did you mean {near.lstrip('-')}?" if near else ""))
            continue
        option = options.get(flag.name)
        if (flag.name, key) in seen:
            problems.append(f"{written} is set twice, in two spellings")
        elif value is None:
            # An empty value normally means the default. For a key or a certificate, that would leave the server open.
            if option and option.rich_help_panel == "Access":
                problems.append(f"{written} has no value. Quote one that starts with #, or remove the line")
        elif texts := _as_json(value, flag.arity) if _takes_json(flag.name, option) else _as_text(raw, flag.arity):
            given.add(flag, texts, key)
        elif option or flag.name == "--model":
            problems.append(f"{written} must be one value{', or a list of some' * (flag.arity is Arity.MANY)}")
        seen.add((flag.name, key))
    given.problems = [f"{path}: {problem}" for problem in (*problems, *given.problems)]
    return given


def _takes_json(name: str, option: Any) -> bool:
    """Such a value may be written as YAML. Of vLLM's flags that we lack, any might take JSON."""
    return name == "--lora-modules" or (option.metavar == JSON if option else name != "--model")


def _as_json(value: Any, arity: Arity) -> list[str]:
    return [item if isinstance(item, str) else json.dumps(item, default=str) for item in _items(value, arity)]


def _as_text(raw: Any, arity: Arity) -> list[str]:
    """Empty if the value has the wrong shape."""
    items = _items(raw, arity)
    return items if all(isinstance(item, str) for item in items) else []


def _items(value: Any, arity: Arity) -> list[Any]:
    return value if arity is Arity.MANY and isinstance(value, list) else [value]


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
