"""A setting's one declaration, and the check and the flag that follow from it."""

import inspect
from dataclasses import dataclass, fields
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from asyncllm import AsyncEngineArgs, StartupError
from asyncllm.cli.setting_flags import from_flags, with_flags
from asyncllm.config.server_settings import ServerSettings
from asyncllm.config.setting import Setting, positive, setting_fields
from asyncllm.server import create_app


@dataclass(kw_only=True)
class ExtendedArgs(AsyncEngineArgs):
    swap_space: Annotated[int, Setting("Swapping", "Room to swap.", positive(up_to=64))] = 4
    swap_dirs: Annotated[str | list[str] | None, Setting("Swapping", "Where to swap.")] = None


def invoke(line):
    app, made = typer.Typer(), []

    @app.command()
    @with_flags(ExtendedArgs)
    def command(context: typer.Context, model: str, **_):
        made.append(from_flags(ExtendedArgs, context.params))

    return CliRunner().invoke(app, line.split(), catch_exceptions=False).output, *made


def test_a_new_field_gets_its_flag():
    assert invoke("mine")[1] == ExtendedArgs("mine")
    given = invoke("mine --swap-space 8 --swap-dirs a --swap-dirs b")[1]
    assert given == ExtendedArgs("mine", swap_space=8, swap_dirs=["a", "b"])
    panel = invoke("--help")[0].partition("Swapping")[2]
    assert all(word in panel for word in ("Room", "Where", "default: 4"))


@pytest.mark.parametrize(
    ("name", "value", "wording"),
    [
        *[("swap_space", value, "an integer from 1 to 64") for value in (0, 65, 8.0, "8", True, None)],
        ("swap_dirs", 1, "a string or a list of strings"),
    ],
)
def test_a_new_field_gets_its_check(name, value, wording):
    ExtendedArgs("mine", swap_space=64).check()
    with pytest.raises(StartupError) as raised:
        ExtendedArgs("mine", **{name: value}).check()
    assert str(raised.value) == f"{name} must be {wording}, got {value!r}"


@pytest.mark.parametrize("cls", [AsyncEngineArgs, ServerSettings])
def test_no_field_but_the_model_is_left_undeclared(cls):
    assert {field.name for field in fields(cls)} - {field.name for field in setting_fields(cls)} <= {"model"}


def test_the_servers_settings_are_options_of_its_app_with_the_same_defaults():
    defaults = {name: option.default for name, option in inspect.signature(create_app).parameters.items()}
    assert vars(ServerSettings()).items() <= defaults.items()


def test_a_store_of_the_wrong_type_is_not_quoted():
    with pytest.raises(StartupError) as raised:
        AsyncEngineArgs("mine", kv_store={"redis://:hunter2@127.0.0.1:1"}).check()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, 10**12) for name in ("max_num_batched_tokens", "max_num_seqs", "block_size", "max_loras")],
        *[(name, {"a": "{{ b }}"}) for name in ("chat_template", "tokenizer", "revision", "served_model_name")],
    ],
)
def test_a_setting_of_the_wrong_size_or_type_is_named(name, value):
    with pytest.raises(StartupError, match=f"^{name} must be"):
        AsyncEngineArgs("mine", **{name: value}).check()
