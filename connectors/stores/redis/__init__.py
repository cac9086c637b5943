"""The store behind redis:// and rediss://."""
