"""Lets a command line that was written for `vllm serve` start `asyncllm serve`.

table.py says what becomes of each of vLLM's flags and variables, and review.py applies it, and listing.py prints it.
"""
