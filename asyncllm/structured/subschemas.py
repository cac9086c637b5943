"""Finds the schemas that a JSON Schema holds or refers to."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
# The keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
_SUBSCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf"),
)
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", *DEFINITIONS)


def children(schema: Schema) -> Iterator[tuple[str, str | None, Schema]]:
    """Each schema directly inside this one, after its keyword and, if the keyword gives it one, its name."""
    for word in _SUBSCHEMAS:
        value = schema.get(word)
        for one in value if isinstance(value, list) else [value]:
            if isinstance(one, dict):
                yield word, None, one
    for word in _NAMED_SUBSCHEMAS:
        if isinstance(named := schema.get(word), dict):
            yield from ((word, name, one) for name, one in named.items() if isinstance(one, dict))


def subschemas(schema: Schema | None) -> Iterator[Schema]:
    """Yields the schema and all that are nested in it, without following `$ref`."""
    if schema is not None:
        yield schema
        for _, _, child in children(schema):
            yield from subschemas(child)


def resolve_pointer(root: object, ref: str) -> Schema | None:
    """The object that the JSON Pointer after the `#` in `ref` points to, or None if there is none."""
    for part in unquote(ref.partition("#")[2]).split("/")[1:]:
        if isinstance(root, list):
            root = root[int(part)] if re.fullmatch(r"\+?[0-9]{1,9}", part) and int(part) < len(root) else None
        else:
            root = root.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root if isinstance(root, dict) else None
