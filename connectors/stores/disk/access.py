"""What this account may do in a folder, in words for an operator."""

import os
import stat
from pathlib import Path

from asyncllm.connectors.stores.disk.names import LEDGER
from asyncllm.connectors.stores.disk.sharing import PRIVATE, Sharing

_HOW_TO_SHARE = "to share it, give it a group that both accounts are in, and run `chmod -R g+rwX` on it"


def check_access(path: Path) -> list[str]:
    """Raises an OSError if the folder can give no hit. Otherwise it returns what is unusual about it."""
    try:
        status = path.stat()
    except FileNotFoundError:
        parent = next(each for each in path.parents if each.exists())
        if not os.access(parent, os.W_OK | os.X_OK):
            raise OSError(f"it does not exist, and this account can't write to {str(parent)!r} to create it") from None
        return []
    except PermissionError:
        raise OSError("this account may not enter a folder above it") from None
    if not stat.S_ISDIR(status.st_mode):
        raise OSError("it is a file, not a folder")
    if not os.access(path, os.R_OK | os.X_OK):
        raise OSError(f"this account can't read it, as it {_ownership(status)}; {_HOW_TO_SHARE}")
    ledger = path / LEDGER
    if ledger.exists() and not os.access(ledger, os.R_OK):
        advice = "files stay private under its sticky bit; " if status.st_mode & stat.S_ISVTX else ""
        raise OSError(f"this account can't read {LEDGER}, which {_ownership(ledger.stat())}; {advice}{_HOW_TO_SHARE}")
    if not os.access(path, os.W_OK) or (ledger.exists() and not os.access(ledger, os.W_OK)):
        return ["read-only for this account, so nothing new is stored"]
    mode = Sharing.of(path).mode
    return [] if mode == PRIVATE else [f"shared with {'every account' if mode & stat.S_IRWXO else 'its group'}"]


def _ownership(status: os.stat_result) -> str:
    return f"belongs to user {status.st_uid} and group {status.st_gid} with mode {stat.S_IMODE(status.st_mode):o}"
