"""JSON Schemas for the fields that the structs hold as plain dicts. The keys are like those of `DESCRIPTIONS`.

The server does not check requests against these. A client may, so they require no more than the server does.
"""

from asyncllm.server.api.fields import Json


def _field(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _optional(kind: str, description: str) -> Json:
    return {"type": [kind, "null"], "description": description}


def _choice(description: str, *values: str | None) -> Json:
    return {"enum": [*values], "description": description}


def _type(*values: str | None) -> Json:
    return _choice("Says which kind of object this is.", *values)


def _object(title: str, required: Json, /, **optional: Json) -> Json:
    return {"title": title, "type": "object", "properties": required | optional, "required": [*required]}


def _typed(kind: str, required: Json | None = None, **optional: Json) -> Json:
    return _object(kind, {"type": _type(kind), **(required or {})}, **optional)


def _list(item: Json, description: str, least: int = 0) -> Json:
    return {"type": "array", "items": item, "minItems": least, "description": description}


def _content(description: str, *parts: Json, nullable: bool = False) -> Json:
    """The server takes a string or a part wherever it takes a list of them."""
    one = [{"type": "string"}, *parts]
    forms = [*one, {"type": "array", "items": {"anyOf": one}}, *[{"type": "null"}] * nullable]
    return {"anyOf": forms, "description": description}


_TEXT = {"text": _field("string", "The text.")}
_NAME = {"name": _field("string", "The tool's name.")}
_CALL_ID = "The id that pairs a call with its result."
_ARGUMENTS = "The arguments, as the text of a JSON object."
_PURPOSE = _optional("string", "Tells the model what the tool does, and when to use it.")
_PARAMETERS = _optional("object", "The JSON Schema of its arguments, whose type is `object`.")
_STRICT = _optional("boolean", "Enforces the schema even when no call is forced.")
_SCHEMA = {"schema": _field("object", "The JSON Schema that the answer must match.")}
_MODE = {"mode": _choice("Whether a call is forced.", "auto", "required")}
_REFUSAL = _typed("refusal", {"refusal": _field("string", "The assistant's words.")})
_PLAIN_FORMATS = [_typed("text"), _typed("json_object")]


def _chats() -> dict[str, Json]:
    def tool(**optional: Json) -> Json:
        function = _object("function", _NAME, **optional) | {"description": "The function."}
        return _object("function", {"function": function}, type=_type("function"))

    called = _object("function", _NAME, arguments={"type": ["string", "object", "null"], "description": _ARGUMENTS})
    call = _object("call", {}, id=_optional("string", _CALL_ID), function=called | {"description": "What is called."})
    thought = _typed("thinking", thinking={"description": "An earlier answer's reasoning."})
    message = _object(
        "message",
        {"role": _field("string", "`system`, `developer`, `user`, `assistant` or `tool`.")},
        content=_content("A text, or a list of parts.", _typed("text", _TEXT), _REFUSAL, thought, nullable=True),
        name=_optional("string", "The speaker's name."),
        reasoning=_optional("string", "An earlier answer's reasoning. The chat template decides whether to show it."),
        tool_calls=_list(call, "The calls that the assistant made.") | {"type": ["array", "null"]},
        tool_call_id=_optional("string", _CALL_ID),
    )
    allowed = _object("allowed_tools", _MODE | {"tools": _list(tool(), "The functions that may be called.", 1)})
    subset = _typed("allowed_tools", {"allowed_tools": allowed | {"description": "A subset of `tools`."}})
    schema = _object("json_schema", _SCHEMA) | {"description": "Holds the schema."}
    return {
        "ChatRequest.messages": message,
        "TokenizeRequest.messages": message,
        "tools": tool(description=_PURPOSE, parameters=_PARAMETERS, strict=_STRICT),
        "tool_choice": {"anyOf": [tool(), subset]},
        "response_format": {"anyOf": [*_PLAIN_FORMATS, _typed("json_schema", {"json_schema": schema})]},
    }


def _responses() -> dict[str, Json]:
    kinds = _type("input_text", "output_text", "reasoning_text", "summary_text", "text")
    parts = _object("text", {"type": kinds} | _TEXT), _REFUSAL
    namespace = _optional("string", "The namespace that the tool is in.")
    call = {"call_id": _field("string", _CALL_ID)} | _NAME
    role = _choice("Who wrote the message.", "user", "assistant", "system", "developer")
    output = {"type": _type("function_call_output", "custom_tool_call_output")}
    item_id = {"id": _field("string", "The id of an output item of a stored response.")}
    items = [
        _object("message", {"role": role, "content": _content("Its text.", *parts)}, type=_type("message", None)),
        _typed(
            "reasoning",
            content=_content("An earlier answer's reasoning.", *parts, nullable=True),
            summary=_content("It is used if there is no `content`.", *parts, nullable=True),
        ),
        _typed("function_call", call | {"arguments": _field("string", _ARGUMENTS)}, namespace=namespace),
        _typed("custom_tool_call", call | {"input": _field("string", "The text for the tool.")}, namespace=namespace),
        _object(
            "call_output",
            output | {"output": _content("What the tool returned.", *parts)},
            call_id=_optional("string", _CALL_ID),
        ),
        _object("item_reference", item_id, type=_type("item_reference")),
    ]
    grammar = _optional("object", "A grammar's `type`, `syntax` and `definition`. It is shown, and not enforced.")
    tools = [
        _typed("function", _NAME, description=_PURPOSE, parameters=_PARAMETERS, strict=_STRICT),
        _typed("custom", _NAME, description=_PURPOSE, format=grammar),
    ]
    members = {"tools": _list({"anyOf": tools}, "The model sees each of these as `namespace.name`.")}
    chosen = _object("tool", {"type": _type("function", "custom")} | _NAME, namespace=namespace)
    allowed = _typed("allowed_tools", _MODE | {"tools": _list(chosen, "The tools that may be called.", 1)})
    return {
        "ResponsesRequest.input": {"anyOf": items},
        "ResponsesRequest.tools": {"anyOf": [*tools, _typed("namespace", _NAME | members, description=_PURPOSE)]},
        "ResponsesRequest.tool_choice": {"anyOf": [chosen, allowed]},
        "TextConfig.format": {"anyOf": [*_PLAIN_FORMATS, _typed("json_schema", _SCHEMA)]},
    }


def _messages() -> dict[str, Json]:
    source = _typed("text", {"data": _field("string", "The document's text.")}) | {"description": "Plain text only."}
    texts = [
        _typed("text", _TEXT),
        _typed("document", {"source": source}, title=_optional("string", "It is shown before the text.")),
        _typed("tool_reference", {"tool_name": _NAME["name"]}),
    ]
    thought = {"thinking": _field("string", "An earlier answer's reasoning, in a message from the assistant.")}
    call = {"id": _field("string", _CALL_ID), **_NAME, "input": _field("object", "The arguments.")}
    blocks = [
        _typed("thinking", thought, signature=_optional("string", "As it came in the answer.")),
        _typed("redacted_thinking"),
        _typed("tool_use", call),
        _typed(
            "tool_result",
            {"tool_use_id": _field("string", _CALL_ID)},
            content=_content("What the tool returned, in a message from the user.", *texts, nullable=True),
            is_error=_optional("boolean", "Tells the model that the tool failed."),
        ),
    ]
    tool = _object(
        "tool",
        _NAME,
        type=_type("custom", None),
        description=_PURPOSE,
        input_schema=_PARAMETERS,
        strict=_STRICT,
        input_examples=_optional("array", "They are added to the description."),
        eager_input_streaming=_optional("boolean", "Streams a call's input while it is generated."),
    )
    edit = _object("edit", {"type": _field("string", "It must start with `clear_thinking`.")})
    return {
        "InputMessage.content": {"anyOf": [*texts, *blocks]},
        "system": {"anyOf": texts},
        "MessagesRequest.tools": tool,
        "edits": edit,
    }


_STRUCTURED_OUTPUTS = _object(
    "structured_outputs",
    {},
    json={"type": ["object", "string", "null"], "description": "A JSON Schema, or its text."},
    json_object=_optional("boolean", "Any JSON object."),
    regex=_optional("string", "A regular expression in Rust's syntax, which the whole answer must match."),
    choice=_list({"type": "string"}, "The answer is one of these strings.", 1) | {"type": ["array", "null"]},
    grammar=_optional("string", "Lark with a `start` rule, or GBNF with a `root` rule."),
    disable_any_whitespace=_optional("boolean", "JSON gets no white space between its tokens."),
    whitespace_pattern=_optional("string", "A regular expression for the white space between JSON's tokens."),
    disable_additional_properties=_optional("boolean", "An object that lists properties gets no others."),
)

SHAPES = {**_chats(), **_responses(), **_messages(), "structured_outputs": _STRUCTURED_OUTPUTS}
