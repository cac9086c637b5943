"""Varied JSON Schemas, for tests and the benchmark."""

import random

FIELDS = {
    "name": {"type": "string"},
    "code": {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    "motto": {"type": "string", "minLength": 3, "maxLength": 12},
    "born": {"type": "string", "format": "date"},
    "host": {"type": "string", "format": "ipv4"},
    "age": {"type": "integer"},
    "floor": {"type": "integer", "minimum": -3, "exclusiveMaximum": 40},
    "price": {"type": "integer", "multipleOf": 5, "minimum": 5, "maximum": 500},
    "score": {"type": "number", "minimum": 0.5, "maximum": 9.5},
    "active": {"type": "boolean"},
    "colour": {"enum": ["red", "grün", "青", 7, None]},
    "kind": {"const": 'a "person"\n'},
    "nickname": {"type": ["string", "null"], "maxLength": 8},
    "size": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"enum": ["S", "L"]}]},
    "id": {"oneOf": [{"type": "boolean"}, {"type": "string", "maxLength": 4}]},
    "level": {"allOf": [{"type": "integer", "minimum": 2}, {"maximum": 6}]},
    "point": {"type": "array", "prefixItems": [{"type": "boolean"}, {"enum": [1, 2]}], "items": False, "minItems": 2},
    "parent": {"$ref": "#/$defs/node"},
}
# Not recursive, because a small model would nest for ever.
NODE = {"type": "object", "properties": {"leaf": {"type": "boolean"}}, "additionalProperties": False}


def random_schema(seed):
    rng = random.Random(seed)

    def field(name, depth):
        roll = rng.random()
        if roll < 0.12:
            return {"type": "array", "items": FIELDS[name], "minItems": rng.randint(0, 2), "maxItems": 2}
        return record(depth + 1) if roll < 0.22 and depth < 2 else FIELDS[name]

    def record(depth):
        names = rng.sample(list(FIELDS), rng.randint(1, 3 - depth))
        return {
            "type": "object",
            "properties": {name: field(name, depth) for name in names},
            "required": [name for name in names if rng.random() < 0.85],
            "additionalProperties": rng.random() < 0.05,
        }

    top = record(0) if rng.random() < 0.9 else field(rng.choice(list(FIELDS)), 0)
    return top | {"$defs": {"node": NODE}}
