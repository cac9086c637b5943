"""The `asyncllm` command."""
