"""Turns a `kv_store` URL into its store. A scheme's library is imported only when a URL names it.

Another package adds a scheme with an entry point in the group `asyncllm.stores`. Its name is the scheme, and its object
takes the URL and returns an `Opener`, or raises ValueError.
"""

import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, unquote, urlsplit

from asyncllm.connectors.catalog import Catalog
from asyncllm.connectors.store import ChunkSpec, Opener, Store
from asyncllm.connectors.stores.disk.catalog import FolderCatalog
from asyncllm.connectors.stores.disk.store import DiskStore
from asyncllm.connectors.stores.lmcache_tcp.store import LmcacheTcpStore
from asyncllm.connectors.stores.memory import LruCache, MemoryStore

if TYPE_CHECKING:
    from asyncllm.connectors.stores.redis.node import RedisSettings

DEFAULT_MEMORY_BYTES = 4 * 2**30

_ENTRY_POINTS = "asyncllm.stores"
_FORMS = {
    "lm": "lm://HOST:PORT",
    "lmcache": "lmcache://HOST:PORT",
    "redis": "redis://[[USER]:PASSWORD@]HOST[:PORT][/DB][?password_env=NAME&ttl=SECONDS&cluster=true]",
    "rediss": "rediss://[[USER]:PASSWORD@]HOST[:PORT][/DB][?password_env=NAME&ttl=SECONDS&cluster=true&ca_file=PATH]",
    "file": "file:///DIR[?max_size=10GiB&ttl=SECONDS]",
    "mem": "mem://[?max_size=4GiB]",
}
SCHEMES = ", ".join(f"{scheme}://" for scheme in _FORMS)
_HOST = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-f:.]*:[0-9a-f:.]*", re.ASCII)  # a name, IPv4 or IPv6
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?)(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)
_NUMBER = re.compile(r"\d{1,9}", re.ASCII)


def parse_url(url: str) -> Opener:
    """Check the URL, and return what makes its store. The chunks of mem:// live as long as the result does.

    This does no I/O, so a store that is down is only noticed at its first call. An error quotes no part of the URL,
    because in a malformed one any part may be a password.
    """
    if not isinstance(url, str) or not url.isprintable():
        raise ValueError("bad kv_store URL: it must be one line of text")
    try:
        parts = urlsplit(url)
    except ValueError:
        raise ValueError("bad kv_store URL: its host is malformed") from None
    if parts.scheme not in _PARSERS:
        return _parse_plugin(url, parts)
    try:
        return _PARSERS[parts.scheme](parts)
    except ValueError as error:
        raise ValueError(f"bad kv_store URL: {error}; use {_FORMS[parts.scheme]}") from None


def open_store(url: str, spec: ChunkSpec) -> Store:
    return parse_url(url)(spec)


def check_url(url: str) -> None:
    """Raise the ValueError that `open_store` would, before the model is loaded."""
    parse_url(url)


def open_catalog(url: str) -> Catalog | None:
    """What lists and deletes the objects of the URL's store, or None if that kind of store can't."""
    check_url(url)
    parts = urlsplit(url)
    if parts.scheme == "file":
        return FolderCatalog(_folder(parts))
    if parts.scheme in ("redis", "rediss"):
        from asyncllm.connectors.stores.redis.catalog import RedisCatalog
        from asyncllm.connectors.stores.redis.cluster import open_server

        return RedisCatalog(open_server(redis_settings(parts), timeout=5))
    return None


def display_name(url: str) -> str:
    """The URL without anything that could be a credential, for logs, errors and metrics. It never raises."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "(malformed URL)"
    if not url.isprintable() or not url.lower().startswith(f"{parts.scheme}://"):
        return "(malformed URL)"
    if parts.scheme == "file" and parts.netloc in ("", "localhost"):
        return f"file://{parts.path}"
    try:
        _address(parts, default_port=1)
    except ValueError:
        return f"{parts.scheme}://"
    database = parts.path if _NUMBER.fullmatch(parts.path[1:]) else ""
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{database}"


def _parse_lmcache_tcp(url: SplitResult) -> Opener:
    return partial(LmcacheTcpStore, *bare_address(url))


def _parse_lmcache_zmq(url: SplitResult) -> Opener:
    from asyncllm.connectors.stores.lmcache_zmq.opener import LmcacheZmqOpener

    return LmcacheZmqOpener(*bare_address(url))


def _parse_redis(url: SplitResult) -> Opener:
    from asyncllm.connectors.stores.redis.store import RedisStore

    return partial(RedisStore, redis_settings(url))


def redis_settings(url: SplitResult) -> "RedisSettings":
    from asyncllm.connectors.stores.redis.node import RedisSettings

    host, port = _address(url, default_port=6379)
    tls = url.scheme == "rediss"
    options = _options(url, "password_env", "ttl", "cluster", *(["ca_file"] if tls else []))
    database, ttl, cluster = url.path.strip("/") or "0", _ttl(options), options.get("cluster", "false")
    if not _NUMBER.fullmatch(database):
        raise ValueError("its path must be a database's number")
    if cluster not in ("true", "false"):
        raise ValueError("cluster must be true or false")
    if cluster == "true" and int(database):
        raise ValueError("a cluster has only database 0")
    password = unquote(url.password or "")
    if (variable := options.get("password_env")) is not None:
        if password:
            raise ValueError("it has both a password and password_env")
        if not (password := os.environ.get(variable, "").strip("\r\n")):
            raise ValueError("the environment variable that password_env names is empty or not set")
    elif url.username and url.password is None:  # Other Redis clients take "NAME@host" for a password.
        raise ValueError("a password needs a colon before it, and a user one after it")
    return RedisSettings(
        host,
        port,
        int(database),
        username=unquote(url.username or ""),
        password=password,
        tls=tls,
        ca_file=options.get("ca_file"),
        cluster=cluster == "true",
        ttl=ttl,
    )


def _parse_file(url: SplitResult) -> Opener:
    folder, options = _folder(url), _options(url, "max_size", "ttl")
    return partial(DiskStore, folder, _max_size(options), ttl=_ttl(options))


def _folder(url: SplitResult) -> Path:
    folder = unquote(url.path, errors="surrogateescape")
    if url.netloc not in ("", "localhost") or not os.path.isabs(folder) or "\0" in folder:
        raise ValueError("it needs an absolute path, so three slashes")
    return Path(folder)


def _parse_mem(url: SplitResult) -> Opener:
    if url.netloc or url.path.strip("/"):
        raise ValueError("it takes no host or path")
    return partial(MemoryStore, LruCache(_max_size(_options(url, "max_size")) or DEFAULT_MEMORY_BYTES))


def _parse_plugin(url: str, parts: SplitResult) -> Opener:
    from importlib.metadata import entry_points

    installed = entry_points(group=_ENTRY_POINTS)
    if parts.scheme not in installed.names:
        known = ", ".join(f"{scheme}://" for scheme in [*_PARSERS, *sorted(installed.names - _PARSERS.keys())])
        raise ValueError(f"bad kv_store URL: its scheme is missing or unknown; use one of {known}")
    try:
        parse = installed[parts.scheme].load()
    except (ImportError, AttributeError) as error:
        raise ValueError(f"the package that provides {parts.scheme}:// failed to load: {error}") from error
    try:
        opener: Opener = parse(url)
    except ValueError as error:
        raise ValueError(f"bad kv_store URL: {str(error).replace(url, display_name(url))}") from None
    return opener


def bare_address(url: SplitResult) -> tuple[str, int]:
    """The host and port of a URL that may have nothing else."""
    if "@" in url.netloc:
        raise ValueError("it takes no user or password")
    address = _address(url)
    if url.path.strip("/") or url.query or url.fragment:
        raise ValueError("it takes nothing after the port")
    return address


def _address(url: SplitResult, default_port: int | None = None) -> tuple[str, int]:
    try:
        host, port = url.hostname, default_port if url.port is None else url.port
    except ValueError:
        host = port = None
    if "@" in url.path + url.query + url.fragment:  # What was parsed as the host is then part of the credentials.
        raise ValueError("it needs a host after its last @; in a password, write / as %2F, ? as %3F and # as %23")
    if not host or not _HOST.fullmatch(host) or not port:
        raise ValueError("it needs a host, and a port from 1 to 65535")
    return host, port


def _options(url: SplitResult, *allowed: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in url.query.split("&") if pair]
    options = {name: unquote(value) for name, _, value in pairs}
    if url.fragment or len(options) < len(pairs) or not options.keys() <= set(allowed):
        raise ValueError(f"its only options, each once, are {', '.join(allowed)}; in a path, ? is %3F and # is %23")
    return options


def _ttl(options: dict[str, str]) -> int | None:
    if (text := options.get("ttl")) is None:
        return None
    if not (_NUMBER.fullmatch(text) and int(text)):
        raise ValueError("ttl must be a positive whole number of seconds")
    return int(text)


def _max_size(options: dict[str, str]) -> int | None:
    if (text := options.get("max_size")) is None:
        return None
    if match := _SIZE.fullmatch(text):
        number, prefix, binary = match.groups()
        unit = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
        if size := int(float(number) * unit):
            return size
    raise ValueError("max_size must be a positive size, such as 500MB or 2GiB")


_PARSERS = {
    "lm": _parse_lmcache_tcp,
    "lmcache": _parse_lmcache_zmq,
    "redis": _parse_redis,
    "rediss": _parse_redis,
    "file": _parse_file,
    "mem": _parse_mem,
}
