"""Wraps a store so that it can only help: deadlines, circuit breakers and a write queue."""
