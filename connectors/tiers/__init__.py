"""Wraps a store so that it can only help: whatever the store does, the cost is a miss or a chunk that is not saved.

`tier` is the entry point. It sends each call through `call_guard`, which applies a deadline and a circuit breaker, and
saves chunks in the background through `write_queue`. `copier` copies chunks between KV blocks and host buffers.
"""
