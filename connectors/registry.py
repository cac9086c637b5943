"""From a `kv_store` URL to its store."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

from asyncllm.connectors.disk import DiskStore
from asyncllm.connectors.lm import LmStore
from asyncllm.connectors.store import ChunkSpec, Store

_Opener = Callable[[ChunkSpec], Store]

_ACCEPTED = "lm://HOST:PORT or file:///DIR[?max_size=10GiB]"
_DEFAULT_MAX_SIZE = "10GiB"
_HOST = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-f:.]*:[0-9a-f:.]*", re.ASCII)  # a name, IPv4 or IPv6
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?)(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)


def open_store(url: str, spec: ChunkSpec) -> Store:
    """Does no I/O: a store that is down shows at its first call."""
    return _parse(url)(spec)


def check_url(url: str) -> None:
    """Raise the ValueError that `open_store` would, before the model is loaded."""
    _parse(url)


def _parse(url: str) -> _Opener:
    if not isinstance(url, str) or not url.isprintable():
        raise _bad_url("it must be one line of text")
    try:
        parts = urlsplit(url)
    except ValueError:
        raise _bad_url("its host is malformed") from None
    if parts.scheme not in _SCHEMES:
        raise _bad_url("its scheme is missing or unknown")
    return _SCHEMES[parts.scheme](parts)


def _parse_lm(url: SplitResult) -> _Opener:
    if "@" in url.netloc:
        raise _bad_url("lm:// takes no user or password")
    try:
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not host or not _HOST.fullmatch(host) or not port:
        raise _bad_url("lm:// needs a host, and a port from 1 to 65535")
    if url.path.strip("/") or url.query or url.fragment:
        raise _bad_url("lm:// takes nothing after the port")
    return partial(LmStore, host, port)


def _parse_file(url: SplitResult) -> _Opener:
    folder = unquote(url.path, errors="surrogateescape")
    if url.netloc not in ("", "localhost") or not os.path.isabs(folder) or "\0" in folder:
        raise _bad_url("file:// needs an absolute path, so three slashes")
    option, _, size = (url.query or f"max_size={_DEFAULT_MAX_SIZE}").partition("=")
    if option != "max_size" or url.fragment:
        raise _bad_url("max_size is the only option; in a path, write ? as %3F and # as %23")
    return partial(DiskStore, Path(folder), _parse_size(size))


def _parse_size(text: str) -> int:
    if match := _SIZE.fullmatch(text):
        number, prefix, binary = match.groups()
        unit = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
        if size := int(float(number) * unit):
            return size
    raise _bad_url("max_size must be a positive size, such as 500MB or 2GiB")


def _bad_url(reason: str) -> ValueError:
    # No part of the URL is quoted: in a malformed one, any part may be a password.
    return ValueError(f"bad kv_store URL: {reason}; use {_ACCEPTED}")


_SCHEMES = {"lm": _parse_lm, "file": _parse_file}
