"""Reranking, scoring and classifying, in vLLM's shapes. Its rerank routes are also those of Cohere and Jina."""
