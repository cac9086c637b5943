"""Turns the fields of a dataclass of settings into flags, and the parsed flags back into that dataclass."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, TypeVar

import typer

from asyncllm.cli.sizes import read_size
from asyncllm.config.setting import SettingField, setting_fields

Command = Callable[..., None]
T = TypeVar("T")

JSON = "<json>"  # how `--help` shows the value of a flag that takes JSON


def flag(panel: str, text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **options)


def with_flags(*classes: type, except_panels: Collection[str] = ()) -> Callable[[Command], Command]:
    """Gives a command a flag for each setting of `classes`.

    Typer reads a command's flags from its signature, so they take the place of the command's last, `**` parameter.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        declared = [field for cls in classes for field in setting_fields(cls)]
        added = [_parameter(field) for field in declared if field.setting.panel not in except_panels]
        vars(command)["__signature__"] = signature.replace(parameters=[*own, *added])
        return command

    return decorate


def from_flags(cls: Callable[..., T], flags: Mapping[str, Any]) -> T:
    """Makes a dataclass from the flags that are named as its fields. A field with no flag keeps its default."""
    values = {name: flags[name] for name in inspect.signature(cls).parameters if name in flags}
    # The parser gives a repeatable flag as a tuple, which is empty if the flag was left out.
    lists = {name: list(value) or None for name, value in values.items() if isinstance(value, tuple | list)}
    return cls(**values | lists)


def _integer(text: str | int) -> int:
    try:
        return read_size(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not an integer, such as 4096, 4K or 1G") from None


def _parameter(field: SettingField) -> inspect.Parameter:
    value: dict[str, Any] = {"metavar": JSON} if field.is_json else {}
    if field.flag_type is int:
        value = {"metavar": "<int>", "parser": _integer}
    option = flag(
        field.setting.panel,
        field.setting.help,
        envvar=field.setting.envvar,
        show_default=field.default is not False,
        **value,
    )
    annotation: Any = Annotated[field.flag_type | None if field.is_optional else field.flag_type, option]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
