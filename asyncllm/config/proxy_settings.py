"""The settings that fit `asyncllm serve` to a proxy in front of it."""

import re
from dataclasses import dataclass
from typing import Annotated

from asyncllm.config.setting import Constraint, Setting, at_least, check_settings

# A proxy that reuses a connection just as we close it gives its client a 502, so the proxy must be the one that closes.
# Google Cloud's load balancer waits 600 seconds; nginx and AWS's wait 60.
KEEP_ALIVE_SECONDS = 620

_SEGMENT = r"[\w~@:+=,-][\w.~@:+=,-]*"  # of characters that a URL never has to escape
_PATH = Constraint(
    "a path such as /llm, with no character that a URL must escape",
    lambda path: isinstance(path, str) and bool(re.fullmatch(rf"/?({_SEGMENT}(/{_SEGMENT})*/?)?", path, re.ASCII)),
)


@dataclass(frozen=True, kw_only=True)
class ProxySettings:
    root_path: Annotated[str, Setting("Server", "The prefix that a proxy serves this under.", _PATH)] = ""
    timeout_keep_alive: Annotated[
        int,
        Setting("Server", "Seconds that an idle connection stays open.", at_least(0), "VLLM_HTTP_TIMEOUT_KEEP_ALIVE"),
    ] = KEEP_ALIVE_SECONDS

    def __post_init__(self) -> None:
        check_settings(self)

    @property
    def prefix(self) -> str:
        """The root path as ASGI has it: empty, or with a slash before it and none behind."""
        return f"/{self.root_path.strip('/')}".rstrip("/")
