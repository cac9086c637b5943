"""A stand-in for LMCache's server, with scripted faults, for this project's tests and for yours."""

from asyncllm.mocks.server import MockLmcacheServer

__all__ = ["MockLmcacheServer"]
