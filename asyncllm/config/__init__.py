"""Settings, with vLLM's and LMCache's spellings of them."""
