"""Chats with a marker in each part, and the real templates that the `trl` package ships."""

import json
import re
from pathlib import Path

import tokenizers

from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.text.tokenizer import Tokenizer
from tests.servers import not_installed

FOLDER = Path(__file__).parents[2] / ".venv-trl" / "trl" / "chat_templates"
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}


def real_templates():
    if not (paths := sorted(FOLDER.glob("*.jinja"))):
        not_installed("trl", "install-trl.sh")
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


def format_of(template):
    """The template's format, with an empty vocabulary, which is enough to render it."""
    return ChatFormat(Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE()), SPECIAL, {"default": template}))


def markers(value):
    """The markers in `value`. Each one's text names the kind of part that it is in."""
    return re.findall(r"zz[a-z]+\d", json.dumps(value))


def said(role, number=1, **more):
    return {"role": role, "content": f"zz{role}{number}"} | more


def calls(*numbers, content=None):
    functions = {n: {"name": f"zzcall{n}", "arguments": json.dumps({f"zzkey{n}": f"zzvalue{n}"})} for n in numbers}
    listed = [{"id": f"id_{n}", "type": "function", "function": function} for n, function in functions.items()]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def result(number):
    return {"role": "tool", "tool_call_id": f"id_{number}", "content": f"zzresult{number}"}


def tool(number):
    parameters = {"type": "object", "properties": {f"zzparameter{number}": {"type": "string", "description": "A"}}}
    function = {"name": f"zztool{number}", "description": f"zzdescription{number}", "parameters": parameters}
    return {"type": "function", "function": function}
