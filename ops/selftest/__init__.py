"""What `asyncllm doctor` and the check at start run."""
