"""How to use the hub. It is apart from `hub.py` because the hub's client is slow to import."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class HubAccess:
    """None leaves the choice to the hub's client, which reads HF_HOME, HF_TOKEN and the stored login."""

    cache_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)


DEFAULT_ACCESS = HubAccess()
