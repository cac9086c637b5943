"""How a caller names an adapter."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from asyncllm.types.sampling_params import check_integer, invalid

MAX_NAME_LENGTH = 256


@dataclass(frozen=True, eq=False)
class LoRARequest:
    """The engine knows an adapter by its id. Two requests are equal if their names are, as in vLLM."""

    lora_name: str
    lora_int_id: int
    lora_path: str  # a folder, or a name on the hub
    base_model_name: str | None = None  # has no effect, but /v1/models shows it
    load_inplace: bool = False  # read the adapter again, replacing the one that has this id

    def __post_init__(self) -> None:
        name, path = self.lora_name, self.lora_path
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise invalid("lora_name", f"1 to {MAX_NAME_LENGTH} printable characters", name)
        check_integer("lora_int_id", self.lora_int_id, 1, 2**63 - 1)
        if not (isinstance(path, str | os.PathLike) and path and str(path).isprintable()):
            raise invalid("lora_path", "a folder or a hub name", path)
        object.__setattr__(self, "lora_path", os.fspath(path))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoRARequest) and self.lora_name == other.lora_name

    def __hash__(self) -> int:
        return hash(self.lora_name)


@dataclass(frozen=True, eq=False, kw_only=True)
class Adapter(LoRARequest):
    """An adapter that has been read and checked. It stays tied to those weights, even if its id is reused later."""

    folder: Path = field(repr=False)
    digest: bytes = field(repr=False)
    issuer: object = field(repr=False)  # who checked it; any other engine treats it as a plain LoRARequest


def parse_module(entry: str, lora_int_id: int) -> LoRARequest:
    """Parses one entry of `lora_modules`: NAME=PATH, or a JSON object."""
    try:
        if entry.startswith("{"):
            fields = json.loads(entry)
            name, path, base = fields["name"], fields["path"], fields.get("base_model_name")
        else:
            (name, path), base = entry.split("=", 1), None
    except (ValueError, KeyError, AttributeError):
        raise invalid("lora_modules", "entries of NAME=PATH, or of JSON with a name and a path", entry) from None
    return LoRARequest(name, lora_int_id, path, base)
