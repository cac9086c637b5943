"""What every API needs of HTTP: bodies, keys, limits, errors and streamed responses."""
