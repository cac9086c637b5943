"""Decides which tokens each step computes. No tensors, event loop or clock."""
