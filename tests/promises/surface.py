"""The public surface, as one promise a line. `python -m tests.promises.surface` records additions in surface.txt.

A compatible change only adds lines. An incompatible one, such as a new required argument, a moved one or another
default, takes a line away.
"""

import dataclasses
import enum
import importlib
import inspect
import re
import sys
import tempfile
import typing
from pathlib import Path

import typer

import asyncllm
from asyncllm.cli.main import app
from asyncllm.server import create_app
from tests.isolation import ROOT
from tests.tiny_models import write_tiny_llama

RECORD = Path(__file__).with_name("surface.txt")
HEADER = "# What asyncllm promises to keep. `python -m tests.promises.surface` adds to it; no line may go.\n"

MODULES = ["asyncllm", "asyncllm.server", "asyncllm.mocks", "asyncllm.connectors.contract"]
STORE_PROTOCOL = ["ChunkSpec", "Store", "StoreError"]
# Settings are promised by keyword, but for this many at the start, so that new ones can go where they belong.
BY_KEYWORD = {"AsyncEngineArgs": 1, "SamplingParams": 0, "KVTransferConfig": 0, "StructuredOutputsParams": 0}
# Other parts of the package use these, so they have no underscore. They are not for users.
INTERNAL = re.compile(
    r"AsyncEngineArgs\.(check|kv_stores|lora_requests|served_model_names)|AsyncLLM\.generation_defaults"
    r"|AsyncLLM\.(tasks|default_sampling_params)"
    r"|RequestStream\.__init__|StoreContract\..*"
)
VARIABLE = re.compile(r'"((?:ASYNCLLM|LMCACHE|VLLM)_[A-Z_]*[A-Z])"')


def python_names():
    for name in MODULES:
        module = importlib.import_module(name)
        for member in module.__all__:
            yield from _describe(f"{name}.{member}", getattr(module, member))
    for member in STORE_PROTOCOL:
        yield from _describe(f"asyncllm.connectors.store.{member}", getattr(asyncllm.connectors.store, member))


def _describe(path, value):
    if not inspect.isclass(value):
        yield from _signature(path, value)
    elif value.__name__ != path.rpartition(".")[2]:
        yield f"{path} is {value.__name__}"
    else:
        yield f"{path} class"
        yield from _class(path, value)


def _class(path, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value!r}" for member in cls)
        return
    if typing.is_typeddict(cls):
        yield from (f"{path}[{key!r}]{' required' * (key in cls.__required_keys__)}" for key in cls.__annotations__)
        return
    if issubclass(cls, Exception):
        yield from (f"{path} is a {base.__name__}" for base in cls.__mro__[1:] if base not in Exception.__mro__)
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    fields |= set(getattr(cls, "_fields", ()))
    if fields:
        yield from _signature(path, cls, BY_KEYWORD.get(cls.__name__))
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("asyncllm")]
    for name, member in {name: member for base in ours for name, member in vars(base).items()}.items():
        is_protocol = name in ("__aenter__", "__enter__", "__anext__", "__bool__")
        is_constructor = name == "__init__" and not fields and member.__module__.startswith("asyncllm")
        is_public = not name.startswith("_") or is_protocol or is_constructor
        if is_public and name not in fields and not INTERNAL.fullmatch(f"{cls.__name__}.{name}"):
            function = getattr(member, "__func__", member)
            yield from _signature(f"{path}.{name}", function) if inspect.isfunction(function) else [f"{path}.{name}"]


def _signature(path, function, most_positions=None):
    """The first line has what a call must give. Each optional parameter has its own, with its position if any."""
    everything = inspect.signature(function).parameters.values()
    parameters = [one for one in everything if not re.fullmatch(r"self|cls|_.*", one.name)]
    required = [one for one in parameters if one.default is one.empty and one.kind.name[:3] != "VAR"]
    kind = " async for" if inspect.isasyncgenfunction(function) else " await" * inspect.iscoroutinefunction(function)
    yield f"{path}({', '.join(one.name + '=' * (one.kind is one.KEYWORD_ONLY) for one in required)}){kind}"
    for position, one in enumerate(parameters, 1):
        if one.default is not one.empty:
            is_placed = one.kind is not one.KEYWORD_ONLY and (most_positions is None or position <= most_positions)
            yield f"{path}: {f'{position}. ' * is_placed}{one.name}={one.default!r}"
        elif one not in required:
            yield f"{path}: {'**' if one.kind is one.VAR_KEYWORD else '*'}"


def commands(command=None, path="asyncllm"):
    """Each command that does something, by its words."""
    command = command or typer.main.get_command(app)
    if not hasattr(command, "commands"):
        yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def command_line():
    for path, command in commands():
        yield f"command {path}"
        for one in command.params:
            if one.param_type_name == "argument":
                yield f"command {path} {one.name.upper()}{' required' * one.required}"
                continue
            form = (" VALUE" + "..." * one.multiple) * (not one.is_flag) + " required" * one.required
            yield from (f"command {path} {flag}{form}" for flag in (*one.opts, *one.secondary_opts))
            if one.envvar:
                yield f"variable {one.envvar}"


def variables():
    for folder in ("asyncllm", "connectors", "kvcache", "mocks", "ops"):
        for file in (ROOT / folder).rglob("*.py"):
            yield from (f"variable {name}" for name in VARIABLE.findall(file.read_text()))


def served():
    """What shows only on a running engine."""
    with tempfile.TemporaryDirectory() as folder:
        llm = asyncllm.AsyncLLM(str(write_tiny_llama(folder)), kv_store="mem://", enable_lora=True)
        try:
            for name in vars(llm):
                if not name.startswith("_") and not INTERNAL.fullmatch(f"AsyncLLM.{name}"):
                    yield f"asyncllm.AsyncLLM.{name}"
            for route in create_app(llm, allow_lora_updates=True).routes:
                if not route.path.startswith("/page/"):  # the page's own files
                    yield from (f"route {route.path} {method}" for method in getattr(route, "methods", None) or ())
            for family in llm.registry.collect():
                yield f"metric {family.name} {family.type}"
                labels = {label for sample in family.samples for label in sample.labels}
                yield from (f"metric {family.name} label {label}" for label in labels - {"le", "engine", "model_name"})
        finally:
            llm.shutdown()


def current():
    return {*python_names(), *command_line(), *variables(), *served()}


def recorded():
    return set(RECORD.read_text().removeprefix(HEADER).splitlines())


if __name__ == "__main__":
    lines = current()
    if broken := recorded() - lines:
        sys.exit("These promises would be broken:\n" + "\n".join(sorted(broken)))
    RECORD.write_text(HEADER + "".join(f"{line}\n" for line in sorted(lines)))
