"""Sets up logging for the commands and the replicas. The library leaves logging alone."""

import logging

from asyncllm.config.json_logs import log_as_json
from asyncllm.config.log_config_file import apply_log_config
from asyncllm.config.log_settings import LEVELS, LogSettings

REFUSALS_LOGGER = "asyncllm.server.refusals"


def start_logging(level: int) -> None:
    """Shows our own messages from `level` up. Other libraries' start at warnings, as they may quote a request below."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.root.setLevel(max(level, logging.WARNING))
    logging.getLogger("asyncllm").setLevel(level)


def start_server_logging(settings: LogSettings, **json_fields: str) -> None:
    logging.getLogger("uvicorn").setLevel(LEVELS[settings.uvicorn_log_level.upper()])
    if settings.log_config_file:
        apply_log_config(settings.log_config_file)
    elif settings.configure_logging:
        if settings.log_format == "json":
            log_as_json(json_fields)
        start_logging(LEVELS[settings.log_level.upper()])
    logging.getLogger(REFUSALS_LOGGER).disabled = settings.disable_uvicorn_access_log
