"""Chat messages to prompt text, by the model's Jinja template, in a sandbox and as `transformers` renders it."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from asyncllm.errors import StartupError, VLLMValidationError
from asyncllm.sampling_params import invalid

# Put after the final message's text, to find where that ends once rendered. Templates that trim remove its space.
_END_MARK = "ASYNCLLM_FINAL_MESSAGE_ENDS "


class ChatTemplate:
    """Compiled on first use, so a model with a broken template still completes plain prompts."""

    def __init__(self, source: str) -> None:
        self._source = source

    def render(
        self,
        conversation: Sequence[Mapping[str, Any]],
        /,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        if add_generation_prompt and continue_final_message:
            raise invalid("add_generation_prompt", "false when continue_final_message is true", True)
        if not isinstance(conversation, list | tuple) or not conversation:
            raise invalid("messages", "a list of at least one message", conversation)
        messages = [_read_message(message) for message in conversation]
        if continue_final_message:
            messages[-1]["content"] = [*messages[-1]["content"][:-1], "".join(messages[-1]["content"][-1:]) + _END_MARK]
        try:
            for message in messages:
                message["content"] = self._shape(message["content"])
            text = self._compiled.render(
                {"tools": None, "documents": None}
                | variables
                | {"messages": messages, "add_generation_prompt": add_generation_prompt}
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise VLLMValidationError(f"The chat template failed: {error}", parameter="messages") from error
        return _cut_at_mark(text) if continue_final_message else text

    def _shape(self, texts: list[str]) -> str | list[dict[str, str]]:
        return [{"type": "text", "text": text} for text in texts] if self._needs_parts else "\n".join(texts)

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return _environment().from_string(self._source)

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template loops over a message's content and never asks if that is a string."""
        tree = _environment().parse(self._source)
        loops = any(_is_content(loop.iter) for loop in tree.find_all(nodes.For))
        return loops and not any(test.name == "string" for test in tree.find_all(nodes.Test))


def find_templates(folder: Path, config: Mapping[str, Any], override: str | None) -> dict[str, str]:
    """The model's templates by name. Files win over tokenizer_config.json, and `override` over both."""
    if override is not None:
        return {"default": _read_override(override)}
    files = {path.stem: path for path in (folder / "additional_chat_templates").glob("*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: path.read_text(encoding="utf-8") for name, path in files.items()}
    listed = config.get("chat_template") or []
    return {"default": listed} if isinstance(listed, str) else {entry["name"]: entry["template"] for entry in listed}


def _read_override(override: str) -> str:
    if os.path.isfile(override):  # unlike Path.is_file, it takes a name of any length
        source = Path(override).read_text(encoding="utf-8")
    elif "{" in override:
        source = override
    else:
        raise StartupError(f"--chat-template {override!r} is neither a file nor a Jinja template")
    try:
        _environment().from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"--chat-template has an error on line {error.lineno}: {error.message}") from error
    return source


def _read_message(message: object) -> dict[str, Any]:
    """A copy of the message whose content is a list of its texts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise invalid("messages", "dicts that each have a role", message)
    return {**message, "content": read_texts(message.get("content"))}


def read_texts(content: object) -> list[str]:
    """A message's content, which may be null, a string or a list of parts."""
    parts = [] if content is None else content if isinstance(content, list) else [content]
    return [_read_part(part) for part in parts]


def _read_part(part: object) -> str:
    if isinstance(part, Mapping):
        if part.get("type") != "text":
            raise invalid("messages", "text only: every content part needs the type 'text'", part.get("type"))
        part = part.get("text")
    if not isinstance(part, str):
        raise invalid("messages", "text, as a string or as text parts", part)
    return part


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.rstrip())
    if not mark:
        message = "continue_final_message is set, but the chat template leaves the final message out"
        raise VLLMValidationError(message, parameter="continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


def _is_content(node: nodes.Node | None) -> bool:
    match node:
        case nodes.Getattr(attr="content") | nodes.Getitem(arg=nodes.Const(value="content")):
            return True
        case nodes.Filter():
            return _is_content(node.node)
    return False


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it renders its body and no more."""

    def __init__(self, environment: jinja2.Environment) -> None:
        super().__init__(environment)
        self.tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
