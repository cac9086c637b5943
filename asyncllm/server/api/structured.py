"""A request's `response_format` or `structured_outputs`, as the engine's own parameters."""

from dataclasses import fields
from typing import Any

from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import CONSTRAINTS, StructuredOutputsParams, invalid

_OPTIONS = frozenset(field.name for field in fields(StructuredOutputsParams) if field.repr)


def read_constraint(
    response_format: dict[str, Any] | None, structured_outputs: dict[str, Any] | None
) -> StructuredOutputsParams | None:
    """None if the answer is unconstrained. With a `response_format`, `structured_outputs` may hold only options."""
    given = {name: value for name, value in (structured_outputs or {}).items() if value is not None}
    if unknown := given.keys() - _OPTIONS:
        raise invalid("structured_outputs", f"made of {', '.join(sorted(_OPTIONS))}", sorted(unknown))
    constraint = _read_format(response_format) if response_format is not None else {}
    if not constraint and not given:
        return None
    if constraint and (clash := given.keys() & CONSTRAINTS):
        raise invalid("structured_outputs", "without a constraint when response_format has one", sorted(clash))
    try:
        parameter = "response_format" if constraint else "structured_outputs"
        return StructuredOutputsParams(**given, **constraint, _parameter=parameter)
    except VLLMValidationError as error:
        if error.parameter == "structured_outputs":
            raise
        raise VLLMValidationError(f"structured_outputs.{error}", parameter="structured_outputs") from None


def _read_format(response_format: dict[str, Any]) -> dict[str, Any]:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
        case {"type": "json_schema"}:
            raise invalid("response_format", "given an object at json_schema.schema", response_format)
    raise invalid("response_format", "of the type text, json_object or json_schema", response_format.get("type"))
