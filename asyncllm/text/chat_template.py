"""Finds a model's Jinja chat templates, and renders messages with them to the same text as `transformers` does."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes

from asyncllm.text.template_sandbox import SANDBOX, plain_data
from asyncllm.types.errors import StartupError, VLLMValidationError
from asyncllm.types.sampling_params import invalid

# Clients and templates disagree on which key holds an earlier message's reasoning, so it is copied to all of these.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

# For continue_final_message, this is appended to the final message, and the rendered prompt is cut where it appears.
# If its trailing space is gone, the template trims messages, and so the text before the mark is trimmed too.
_END_MARK = "ASYNCLLM_FINAL_MESSAGE_ENDS "


class ChatTemplate:
    """It is compiled on first use, so that a model with a broken template can still serve plain prompts."""

    def __init__(self, source: str) -> None:
        self._source = source

    def render(
        self,
        conversation: Sequence[Any],
        /,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        if add_generation_prompt and continue_final_message:
            raise invalid("add_generation_prompt", "false when continue_final_message is true", True)
        messages = read_messages(conversation)
        if continue_final_message:
            messages[-1]["content"] = [*messages[-1]["content"][:-1], "".join(messages[-1]["content"][-1:]) + _END_MARK]
        try:
            template, needs_parts = _compile(self._source)
            for message in messages:
                texts = message["content"]
                message["content"] = [{"type": "text", "text": t} for t in texts] if needs_parts else "\n".join(texts)
            text = template.render(
                {"tools": None, "documents": None}
                | plain_data(variables)
                | {"messages": messages, "add_generation_prompt": bool(add_generation_prompt)}
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise VLLMValidationError(f"The chat template failed: {error}", parameter="messages") from error
        return _cut_at_mark(text) if continue_final_message else text


class _Compiled(NamedTuple):
    template: jinja2.Template
    needs_parts: bool  # content must be a list of parts: the template loops over it, and never tests for a string


@lru_cache(maxsize=16)
def _compile(source: str) -> _Compiled:
    tree = SANDBOX.parse(source)
    loops = any(_is_content(loop.iter) for loop in tree.find_all(nodes.For))
    needs_parts = loops and not any(test.name == "string" for test in tree.find_all(nodes.Test))
    return _Compiled(SANDBOX.from_string(tree), needs_parts)


def find_templates(folder: Path, config: Mapping[str, Any], override: str | None) -> dict[str, str]:
    """The model's templates, by name. `override` is preferred to .jinja files, and those to tokenizer_config.json."""
    if override is not None:
        return {"default": read_override(override)}
    files = {path.stem: path for path in (folder / "additional_chat_templates").glob("*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: path.read_text(encoding="utf-8-sig") for name, path in files.items()}
    listed = config.get("chat_template") or _template_for_images(folder) or []
    return {"default": listed} if isinstance(listed, str) else {entry["name"]: entry["template"] for entry in listed}


def _template_for_images(folder: Path) -> str | None:
    """Some multimodal models, such as Mistral Small 3.1, have a template only in their image processor's file."""
    if not (file := folder / "chat_template.json").is_file():
        return None
    try:
        template = json.loads(file.read_bytes())["chat_template"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StartupError(f"{file} must hold a JSON object with a chat_template: {error!r}") from error
    if not isinstance(template, str):
        raise StartupError(f"{file}: chat_template must be a string")
    return template


def read_override(override: str) -> str:
    if os.path.isfile(override):  # Path.is_file would raise on a template that is too long to be a file's name
        source = Path(override).read_text(encoding="utf-8-sig")
    elif "{" in override:
        source = override
    else:
        raise StartupError(f"--chat-template {override!r} is neither a file nor a Jinja template")
    try:
        _compile(source)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"--chat-template has an error on line {error.lineno}: {error.message}") from error
    return source


def read_messages(conversation: object) -> list[dict[str, Any]]:
    """Check the messages, and return copies of them in plain data, in which `content` is always a list of strings."""
    if not isinstance(conversation, list | tuple) or not conversation:
        raise invalid("messages", "a list of at least one message", conversation)
    return [_read_message(message) for message in conversation]


def _read_message(given: object) -> dict[str, Any]:
    message = plain_data(given)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise invalid("messages", "dicts that each have a role", given)
    # Null fields are dropped. Clients send back every field of an answer, and templates only test that a key exists.
    message = {key: value for key, value in message.items() if value is not None}
    thoughts = [message[key] for key in REASONING_KEYS if key in message]
    if message["role"] == "assistant" and isinstance(parts := message.get("content"), list):
        message["content"] = [part for part in parts if not _is_thought(part)]
        if in_parts := read_texts([part for part in parts if _is_thought(part)]):
            thoughts.append("\n".join(in_parts))
    if not all(isinstance(thought, str) for thought in thoughts):
        raise invalid("messages", "given reasoning as a string", thoughts)
    if thoughts:
        message |= dict.fromkeys(REASONING_KEYS, next(filter(None, thoughts), ""))
    return message | {"content": read_texts(message.get("content"))}


def read_texts(content: object) -> list[str]:
    """The texts in a message's content, which may be null, a string or a list of parts."""
    parts = [] if content is None else content if isinstance(content, list) else [content]
    return [_read_part(part) for part in parts]


def _is_thought(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "thinking"


def _read_part(part: object) -> str:
    if isinstance(part, Mapping):
        if (kind := part.get("type")) not in ("text", "refusal", "thinking"):
            raise invalid("messages", "text only: every content part needs the type 'text'", kind)
        part = part.get(kind)
        if kind == "thinking" and isinstance(part, list):  # Mistral's clients put text parts in it
            part = "".join(read_texts(part))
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
    """Whether a template's expression is `x.content` or `x["content"]`, with or without filters."""
    match node:
        case nodes.Getattr(attr="content") | nodes.Getitem(arg=nodes.Const(value="content")):
            return True
        case nodes.Filter():
            return _is_content(node.node)
    return False
