"""The data that callers pass and get back. It imports nothing else of the engine."""
