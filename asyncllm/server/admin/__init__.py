"""What is outside any generation API: status routes, adapters, tokenizing, and the log line of statistics."""
