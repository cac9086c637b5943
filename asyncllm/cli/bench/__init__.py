"""`asyncllm bench`: a load generator for any OpenAI server."""
