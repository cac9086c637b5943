"""Translates vLLM's `kv_transfer_config`, and the LMCache settings that it switches on, into our own settings.

An error or a warning names the setting, but never quotes a value that could hold a password.
"""

import json
import logging
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from asyncllm.config.lmcache_settings import LmcacheSettings
from asyncllm.connectors.registry import check_url
from asyncllm.types.errors import StartupError

logger = logging.getLogger(__name__)

_TRANSFER_MODES = ["auto", "engine_driven", "lmcache_driven"]  # we speak them all, and ask the server which to use

# Settings that we have no switch for, each with the values that ask for no more than we always do. Any other value gets
# a warning that it has no effect.
_FIXED_VALUES = {
    "remote_serde": ["naive"],
    "cache_policy": ["lru"],
    "save_decode_cache": ["true"],
    "save_unfull_chunk": ["false", "true"],
    "use_layerwise": ["false"],
    "enable_async_loading": ["true"],
    "enable_blending": ["false"],
    "enable_controller": ["false"],
    "enable_p2p": ["false"],
    "enable_pd": ["false"],
    "min_retrieve_tokens": ["0"],
    "track_usage": ["false"],
    "mp.save_decode_cache": ["true"],
    "mp_transfer_mode": _TRANSFER_MODES,
    "mp.mp_transfer_mode": _TRANSFER_MODES,
    "kv_load_failure_policy": ["recompute"],
    "kv_parallel_size": ["1"],
}
_FIXED_WHEN_SHARING = _FIXED_VALUES | {"save_unfull_chunk": ["false"]}  # only whole chunks are shared with vLLM


@dataclass
class KVTransferConfig:
    """Has the fields of vLLM's class of this name. Only the first three fields have an effect."""

    kv_connector: str | None = None
    kv_role: str | None = None
    kv_connector_extra_config: dict[str, Any] = field(default_factory=dict, repr=False)
    kv_connector_module_path: str | None = None
    kv_load_failure_policy: str | None = None
    engine_id: str | None = None
    kv_buffer_device: str | None = None
    kv_buffer_size: float | None = None
    kv_rank: int | None = None
    kv_parallel_size: int | None = None
    kv_ip: str | None = None
    kv_port: int | None = None


def translate(config: object, *, sharing: bool = False, offloading_to_lmcache: bool = False) -> dict[str, Any]:
    """The fields of `AsyncEngineArgs` that `config` stands for. Logs each setting that has no effect.

    In vLLM, `kv_offloading_backend="lmcache"` selects LMCacheMPConnector, whose address `config` may still give.
    """
    given = _as_dict(config)
    if offloading_to_lmcache and not given.get("kv_connector"):
        given["kv_connector"] = "LMCacheMPConnector"
    if not any(given.values()):
        if config != {} and ("LMCACHE_CONFIG_FILE" in os.environ or "LMCACHE_REMOTE_URL" in os.environ):
            logger.warning("The LMCACHE_* variables have no effect without an LMCache connector in kv_transfer_config")
        return {}
    connector, role = given.pop("kv_connector", None), given.pop("kv_role", None)
    read = _CONNECTORS.get(str(connector).removesuffix("Dynamic"))
    if read is None:
        raise StartupError(f"kv_connector must be {' or '.join(_CONNECTORS)}, got {connector!r}")
    if offloading_to_lmcache and read is not _separate_server:
        raise StartupError(f"kv_offloading_backend lmcache selects LMCacheMPConnector, but kv_connector is {connector}")
    extra = given.pop("kv_connector_extra_config", None) or {}
    if not isinstance(extra, Mapping):
        raise StartupError("kv_connector_extra_config must be an object")
    if str(given.get("kv_connector_module_path")).startswith("lmcache."):  # it names the same connector
        del given["kv_connector_module_path"]

    settings = LmcacheSettings(extra)
    result = read(settings, sharing) | ({"kv_role": role} if role is not None else {})
    settings.add(given, "{}")
    if ignored := settings.unused(_FIXED_WHEN_SHARING if sharing else _FIXED_VALUES):
        logger.warning("These vLLM and LMCache settings have no effect here: %s", ", ".join(ignored))
    return result


def memory_url(gibibytes: float) -> str:
    return f"mem://?max_size={_bytes(gibibytes)}"


def _as_dict(config: object) -> dict[str, Any]:
    if config is None:
        return {}
    if isinstance(config, str):
        try:
            config = json.loads(config)
        except (ValueError, RecursionError) as error:
            raise StartupError(f"kv_transfer_config is not valid JSON: {error}") from None
    if is_dataclass(config):  # our KVTransferConfig or vLLM's
        config = vars(config)
    if not isinstance(config, Mapping):
        raise StartupError(f"kv_transfer_config must be an object or a KVTransferConfig, not {type(config).__name__}")
    return dict(config)


def _in_process(settings: LmcacheSettings, sharing: bool) -> dict[str, Any]:
    """LMCacheConnectorV1 runs LMCache inside vLLM, with tiers in host memory, on a disk and in remote stores."""
    result: dict[str, Any] = {"kv_store": _host_tier(settings) + _disk_tier(settings) + _remote_tiers(settings)}
    if not result["kv_store"]:
        logger.warning("LMCache's settings switch off every store")
    if (size := settings.number("chunk_size")) is not None:
        if size < 1 or size != int(size):
            raise settings.error("chunk_size", f"must be a positive integer, got {size:g}")
        result["kv_chunk_size"] = int(size)
    if sharing:
        for name in ("remote_serde", "use_layerwise"):
            if not settings.agrees(name, _FIXED_VALUES[name]):
                raise settings.error(name, f"must be {_FIXED_VALUES[name][0]} to share KV with vLLM")
        if algorithm := settings.text("pre_caching_hash_algorithm"):
            result["kv_hash_algorithm"] = algorithm.removesuffix("_64bit")
    return result


def _host_tier(settings: LmcacheSettings) -> list[str]:
    enabled, size = settings.boolean("local_cpu"), settings.number("max_local_cpu_size")
    return [] if enabled is False or size == 0 else [memory_url(5.0 if size is None else size)]


def _disk_tier(settings: LmcacheSettings) -> list[str]:
    paths, size = settings.text("local_disk"), settings.number("max_local_disk_size")
    if paths and not size:
        logger.warning("local_disk has no effect, here or in LMCache, until max_local_disk_size is above 0")
    if not paths or not size:
        return []
    folder = _first_of(paths, "local_disk").removeprefix("file://")
    return [f"{_folder_url(folder)}?max_size={_bytes(size)}"]


def _remote_tiers(settings: LmcacheSettings) -> list[str]:
    """A store for each plug-in, and then the one of the older `remote_url`. Several may name the same store."""
    plugins = [name.strip() for name in (settings.text("remote_storage_plugins") or "").split(",") if name.strip()]
    if not all(re.fullmatch(r"[\w.-]+", plugin) for plugin in plugins):
        raise settings.error("remote_storage_plugins", "must list names, such as redis or fs.backup")
    if plugins:
        settings.unpack("extra_config")
    urls = []
    for plugin in plugins:
        if read := _PLUGINS.get(plugin.partition(".")[0]):  # a name is TYPE or TYPE.INSTANCE
            urls.append(read(settings, plugin))
        else:
            logger.warning("The remote storage plug-in %s has no effect: only %s do", plugin, " and ".join(_PLUGINS))
    if url := settings.text("remote_url"):
        urls.append(_remote_url(url, settings, "remote_url"))
    return list(dict.fromkeys(urls))


def _redis_plugin(settings: LmcacheSettings, plugin: str) -> str:
    keys = (f"remote_storage_plugin.{plugin}.redis_url", "remote_storage_plugin.redis.redis_url", "redis_url")
    for name in (*(f"extra_config.{key}" for key in keys), "remote_url"):
        if url := settings.text(name):
            return _remote_url(url, settings, name)
    return "redis://localhost:6379"


def _folder_plugin(settings: LmcacheSettings, plugin: str) -> str:
    own_key = f"remote_storage_plugin.{plugin}.base_path"
    for key in (own_key, "fs_base_path"):
        if paths := settings.text(f"extra_config.{key}"):
            return _folder_url(_first_of(paths, key))
    raise settings.error("remote_storage_plugins", f"names {plugin}, which needs {own_key} in extra_config")


def _remote_url(url: str, settings: LmcacheSettings, name: str) -> str:
    if match := re.fullmatch(r"fs://[^/]*(/.*)", url):
        return _folder_url(_first_of(match[1], name))
    if match := re.fullmatch(r"redis-cluster://((?:.*@)?[^,]*).*", url):  # the first node lists the others
        url = f"redis://{match[1]}?cluster=true"
    return _checked(url, settings, name)


def _separate_server(settings: LmcacheSettings, sharing: bool) -> dict[str, Any]:
    """LMCacheMPConnector talks to an LMCache server in another process, which becomes our one lmcache:// store."""
    if addresses := settings.text(name := "mp.server_urls"):
        address = _first_of(addresses, name)
    else:
        host = settings.text(name := "mp.host") or "localhost"
        port = settings.text("mp.port") or "5555"
        if not re.fullmatch(r"\d{1,5}", port, re.ASCII):
            raise settings.error("mp.port", "must be a port's number")
        address = f"{host}:{port}"
    if "://" in (address := address.removeprefix("tcp://")):
        raise settings.error(name, "must be a tcp:// address")
    return {"kv_store": [_checked(f"lmcache://{address}", settings, name)]}


def _first_of(values: str, name: str) -> str:
    first, *others = [value.strip() for value in values.split(",")]
    if any(others):
        logger.warning("Only the first entry of %s is used", name)
    return first


def _folder_url(path: str) -> str:
    return f"file://{quote(os.fsencode(Path(os.path.expanduser(path)).absolute()))}"


def _bytes(gibibytes: float) -> int:
    return math.ceil(gibibytes * 2**30)


def _checked(url: str, settings: LmcacheSettings, name: str) -> str:
    try:
        check_url(url)
    except ValueError as error:
        raise settings.error(name, f"can't be used: {error}") from None
    return url


_PLUGINS = {"redis": _redis_plugin, "fs": _folder_plugin}
_CONNECTORS = {"LMCacheConnectorV1": _in_process, "LMCacheMPConnector": _separate_server}
