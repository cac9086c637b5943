"""Wraps a store so that it can only help: whatever the store does, the cost is a miss or an object that is not saved.

`tier` is the entry point. It sends each call through `call_guard`, which applies a deadline and a circuit breaker. In
the background, `upkeep` works through the `write_queue` and the `refresh_queue`. `copier` copies objects between KV
blocks and host buffers.
"""
