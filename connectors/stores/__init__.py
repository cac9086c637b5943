"""One store for each URL scheme."""
