"""The settings, each declared once, and the translation of vLLM's and LMCache's settings into ours."""
