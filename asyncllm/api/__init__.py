"""The parts of `AsyncLLM` that are not requests."""
