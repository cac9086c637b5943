"""The settings of the log of `asyncllm serve`."""

import logging
from dataclasses import dataclass
from typing import Annotated

from asyncllm.config.setting import Constraint, Setting, check_settings, one_of
from asyncllm.types.errors import StartupError

# Uvicorn's "trace" would log every URL, and a URL may hold a stored response's id. So it means "debug" here.
LEVELS = logging.getLevelNamesMapping() | {"NOTSET": logging.DEBUG, "TRACE": logging.DEBUG}
_LEVEL = Constraint("debug, info, warning, error or critical", lambda name: str(name).upper() in LEVELS)


@dataclass(frozen=True, kw_only=True)
class LogSettings:
    log_level: Annotated[str, Setting("Logs and traces", "From debug to critical.", _LEVEL, "VLLM_LOGGING_LEVEL")] = (
        "info"
    )
    log_format: Annotated[str, Setting("Logs and traces", "text or json.", one_of("text", "json"))] = "text"
    log_config_file: Annotated[
        str | None,
        Setting("Logs and traces", "JSON for logging.config.dictConfig.", envvar="VLLM_LOGGING_CONFIG_PATH"),
    ] = None
    configure_logging: Annotated[
        bool, Setting("Logs and traces", "Else leave Python's logging as it is.", envvar="VLLM_CONFIGURE_LOGGING")
    ] = True
    uvicorn_log_level: Annotated[str, Setting("Logs and traces", "The level of uvicorn's own lines.", _LEVEL)] = (
        "warning"
    )
    disable_uvicorn_access_log: Annotated[bool, Setting("Logs and traces", "Log no line for a refusal.")] = False

    def __post_init__(self) -> None:
        check_settings(self)
        if self.log_config_file and not self.configure_logging:
            raise StartupError(
                "--log-config-file can't be used with VLLM_CONFIGURE_LOGGING=0 or --no-configure-logging"
            )
        if self.log_format == "json" and (self.log_config_file or not self.configure_logging):
            raise StartupError("--log-format json can't be used with --log-config-file or VLLM_CONFIGURE_LOGGING=0")
