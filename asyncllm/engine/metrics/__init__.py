"""The engine's Prometheus metrics."""
