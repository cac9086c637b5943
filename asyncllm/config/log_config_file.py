"""Applies a `--log-config-file`. One that was written for vLLM names vLLM's logger and classes, and gets ours."""

import importlib.util
import json
import logging.config
from pathlib import Path
from typing import Any

from asyncllm.config.json_logs import JsonFormatter
from asyncllm.types.errors import StartupError


def apply_log_config(path: str) -> None:
    try:
        config = json.loads(Path(path).read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it must be a JSON object")
        config.setdefault("disable_existing_loggers", False)  # or every module that is already imported falls silent
        if "vllm" in (loggers := config.get("loggers", {})):
            loggers.setdefault("asyncllm", loggers["vllm"])
        config["formatters"] = {name: _formatter(one) for name, one in config.get("formatters", {}).items()}
        logging.config.dictConfig(config)
    except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
        cause = f"{error}: {error.__cause__}" if error.__cause__ else error
        raise StartupError(f"Can't use --log-config-file {path}: {cause}") from error


def _formatter(given: dict[str, Any]) -> dict[str, Any]:
    package = str(given.get("class") or given.get("()")).partition(".")[0]
    if package == "vllm":
        text = given.get("format", "%(message)s").replace("%(fileinfo)", "%(filename)")
        return {"format": text.replace("%(vllm_process_name)", "%(processName)"), "datefmt": given.get("datefmt")}
    if package == "pythonjsonlogger" and importlib.util.find_spec(package) is None:  # it comes with vLLM
        return {"()": JsonFormatter}
    return given
