"""These tests share the connectors' `mock` fixture, and the hook that runs each coroutine test on both event loops."""

from tests.connectors.conftest import mock, pytest_asyncio_loop_factories

__all__ = ["mock", "pytest_asyncio_loop_factories"]
