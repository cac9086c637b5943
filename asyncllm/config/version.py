"""The version of asyncllm that is installed."""

import importlib.metadata


def installed_version() -> str:
    try:
        return importlib.metadata.version("asyncllm")
    except importlib.metadata.PackageNotFoundError:  # run from a checkout that is not installed
        return "unknown"
