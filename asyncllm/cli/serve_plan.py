"""Reads the flags of `asyncllm serve` into a plan, and refuses bad ones before any model is loaded."""

import ipaddress
import json
import ssl
from collections.abc import Mapping
from typing import Any, NamedTuple

from asyncllm.chat.template_defaults import read_defaults
from asyncllm.chat.tools.parser_names import check_parsers
from asyncllm.cli.listener import tls_context
from asyncllm.cli.setting_flags import from_flags
from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.config.log_settings import LogSettings
from asyncllm.config.proxy_settings import ProxySettings
from asyncllm.config.server_settings import ServerSettings
from asyncllm.config.trace_settings import TraceSettings
from asyncllm.ranks.ray_cluster import check_address, check_installed
from asyncllm.replicas.fleet import Fleet
from asyncllm.types.errors import StartupError

Flags = Mapping[str, Any]


class ServePlan(NamedTuple):
    engine: AsyncEngineArgs
    server: ServerSettings
    fleet: Fleet | None  # None runs one engine, in this process
    api_keys: list[str]
    host: str
    port: int
    tls: ssl.SSLContext | None
    cors: Mapping[str, Any]  # the options of Starlette's CORSMiddleware
    shutdown_timeout: int
    proxy: ProxySettings
    logs: LogSettings
    traces: TraceSettings
    ray_address: str | None  # of the cluster for the ranks of one engine. A fleet has its own

    def allowed_hosts(self, bound_address: str) -> list[str]:
        """The names to accept in a request's Host header.

        A server on loopback with no key could be reached by a web page through DNS rebinding, so it refuses unknown
        names. Any other server accepts all names, unless `--allowed-hosts` lists some.
        """
        is_local_only = not self.api_keys and ipaddress.ip_address(bound_address).is_loopback
        return [self.host, *(self.server.allowed_hosts or (() if is_local_only else ["*"]))]

    def app_options(self, allowed_hosts: list[str]) -> dict[str, Any]:
        """The keyword arguments of `create_app`."""
        return vars(self.server) | {"api_keys": self.api_keys, "allowed_hosts": allowed_hosts}


def plan_from_flags(flags: Flags, api_keys: list[str]) -> ServePlan:
    server = from_flags(ServerSettings, flags)
    check_parsers(server.tool_call_parser, server.reasoning_parser)
    read_defaults(server.default_chat_template_kwargs)
    cors = _cors_options(flags)
    tls = tls_context(flags["ssl_certfile"], flags["ssl_keyfile"], flags["ssl_ca_certs"], flags["ssl_cert_reqs"])
    if flags["ssl_ciphers"] is not None:
        _limit_ciphers(tls, flags["ssl_ciphers"])
    engine, fleet, host, port = from_flags(AsyncEngineArgs, flags), _fleet(flags), flags["host"], flags["port"]
    operations = from_flags(ProxySettings, flags), from_flags(LogSettings, flags), from_flags(TraceSettings, flags)
    ray_address = None if fleet else _cluster_of_ranks(flags)
    if ray_address or (fleet and fleet.actors_per_replica > 1):
        engine.distributed_executor_backend = engine.distributed_executor_backend or "ray"
    timeout = flags["shutdown_timeout"]
    return ServePlan(engine, server, fleet, api_keys, host, port, tls, cors, timeout, *operations, ray_address)


def _limit_ciphers(tls: ssl.SSLContext | None, ciphers: str) -> None:
    if tls is None:
        raise StartupError("--ssl-ciphers needs --ssl-certfile")
    try:
        tls.set_ciphers(ciphers)
    except ssl.SSLError:
        raise StartupError(f"--ssl-ciphers names no cipher that OpenSSL has: {ciphers!r}") from None


def _fleet(flags: Flags) -> Fleet | None:
    if flags["replicas"] is None:
        for name in ("max_replicas", "target_ongoing_requests", "cpus_per_replica"):
            if flags[name] != getattr(Fleet, name):
                raise StartupError(f"--{name.replace('_', '-')} needs --replicas")
        return None
    if flags["allow_lora_updates"]:
        raise StartupError("--allow-lora-updates would change only one of the --replicas: use --lora-modules")
    if flags["device"].startswith("cuda:"):
        raise StartupError("Ray gives each of the --replicas its GPU: use --device cuda, and CUDA_VISIBLE_DEVICES")
    fleet = from_flags(Fleet, flags)
    check_installed("--replicas")
    return fleet


def _cluster_of_ranks(flags: Flags) -> str | None:
    address: str | None = flags["ray_address"]
    if address is not None:
        if flags["tensor_parallel_size"] == 1 or flags["distributed_executor_backend"] not in (None, "ray"):
            raise StartupError("--ray-address needs --replicas, or a --tensor-parallel-size above 1 that runs on Ray")
        check_address("--ray-address", address)
        check_installed("--ray-address")
    return address


def _cors_options(flags: Flags) -> Flags:
    options = {"allow_credentials": flags["allow_credentials"]}
    for name in ("origins", "methods", "headers"):
        text = flags[f"allowed_{name}"]
        try:
            options[f"allow_{name}"] = values = json.loads(text)
        except ValueError:
            values = None
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise StartupError(f"""--allowed-{name} must be a JSON list of strings, as in '["*"]', got {text!r}""")
    return options
