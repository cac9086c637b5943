"""The settings of the HTTP app. Each is both a flag of `asyncllm serve` and an option of `create_app`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from asyncllm.config.setting import JSON_OBJECT, POSITIVE, Constraint, Setting, at_least, check_settings

_HOST = re.compile(r"\*|(\*\.)?[\w.-]+|[\da-f]*:[\da-f]*:[\da-f:.]*", re.I)  # the last branch is an IPv6 address
_HOSTS = Constraint(
    "a list of names such as llm.example, *.example or *",
    lambda names: not isinstance(names, str) and all(map(_HOST.fullmatch, names)),
)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Validated on construction, except for the parsers' names, which `check_parsers` validates."""

    max_num_queued_reqs: Annotated[int, Setting("Server", "Most open answers; then 503.", POSITIVE)] = 4096
    request_memory_bytes: Annotated[
        int, Setting("Server", "Most memory that open requests may hold; then 503.", at_least(2**20))
    ] = 512 * 2**20
    response_store_bytes: Annotated[
        int, Setting("Server", "Memory for the responses that previous_response_id can name.", at_least(0))
    ] = 128 * 2**20
    tool_call_parser: Annotated[str | None, Setting("Server", "How the model writes tool calls; else detected.")] = None
    reasoning_parser: Annotated[str | None, Setting("Server", "How the model marks its thinking; else detected.")] = (
        None
    )
    default_chat_template_kwargs: Annotated[
        Mapping[str, Any] | str | None, Setting("Server", "The template's variables; a request's own win.", JSON_OBJECT)
    ] = None
    disable_fastapi_docs: Annotated[bool, Setting("Server", "Don't serve /docs and /openapi.json.")] = False
    enable_log_requests: Annotated[bool, Setting("Server", "Log a line for each request, without its text.")] = False
    allowed_hosts: Annotated[
        list[str] | Sequence[str] | None, Setting("Access", "Host names to answer to, besides localhost.", _HOSTS)
    ] = None
    allow_lora_updates: Annotated[
        bool, Setting("Adapters", "Let clients load and unload adapters.", envvar="VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    ] = False

    def __post_init__(self) -> None:
        check_settings(self)
