"""What operators use: adapters, tokenizing and the statistics line."""
