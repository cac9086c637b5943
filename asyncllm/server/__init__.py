"""The OpenAI-compatible HTTP server."""

from asyncllm.server.app import create_app

__all__ = ["create_app"]
