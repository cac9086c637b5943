"""The settings of OpenTelemetry traces. It imports none of OpenTelemetry, so that traces cost nothing when off."""

import importlib.metadata
import os
import re
from dataclasses import dataclass
from typing import Annotated

from asyncllm.config.setting import Constraint, Setting, check_settings
from asyncllm.types.errors import StartupError

HTTP_PATH = "/v1/traces"
_EXPORTERS = {
    "grpc": "opentelemetry-exporter-otlp-proto-grpc",
    "http/protobuf": "opentelemetry-exporter-otlp-proto-http",
}
_ENDPOINT = re.compile(r"((grpcs?|https?)://)?([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[^\s?#]*)?", re.I)
_MODULES = Constraint("model, worker or all", lambda names: {*",".join(names).split(",")} <= {"model", "worker", "all"})


@dataclass(frozen=True, kw_only=True)
class TraceSettings:
    otlp_traces_endpoint: Annotated[str | None, Setting("Logs and traces", "Send traces to this collector.")] = None
    collect_detailed_traces: Annotated[
        list[str] | None, Setting("Logs and traces", "vLLM's flag. Traces always have every span.", _MODULES)
    ] = None

    def __post_init__(self) -> None:
        check_settings(self)
        if self.otlp_traces_endpoint:
            self._check_exporter(self.otlp_traces_endpoint)
        elif self.collect_detailed_traces:
            raise StartupError("--collect-detailed-traces needs --otlp-traces-endpoint")

    @property
    def protocol(self) -> str:
        """OpenTelemetry's variables decide. Without them it is gRPC, as in vLLM, unless the URL is plainly for HTTP."""
        named = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        return named or ("http/protobuf" if (self.otlp_traces_endpoint or "").endswith(HTTP_PATH) else "grpc")

    def _check_exporter(self, endpoint: str) -> None:
        if not _ENDPOINT.fullmatch(endpoint):  # a user or a query may hold a secret, and the endpoint is logged
            raise StartupError(
                "--otlp-traces-endpoint must be a URL with no user or query, such as grpc://localhost:4317. "
                "Put a token in OTEL_EXPORTER_OTLP_HEADERS"
            )
        if self.protocol not in _EXPORTERS:
            raise StartupError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be grpc or http/protobuf: {self.protocol!r}")
        if self.protocol != "grpc" and not endpoint.startswith(("http://", "https://")):
            raise StartupError("--otlp-traces-endpoint must start with http:// or https:// for http/protobuf")
        try:
            importlib.metadata.distribution(_EXPORTERS[self.protocol])
        except importlib.metadata.PackageNotFoundError:
            remedy = "install asyncllm with its otel extra, as in pip install '.[otel]'"
            raise StartupError(f"--otlp-traces-endpoint needs OpenTelemetry: {remedy}") from None
