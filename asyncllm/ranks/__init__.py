"""Tensor parallelism: one model on several devices, with a process for each.

Rank 0, the leader, is the engine's own process. It alone schedules, samples, drafts and talks to the stores. Each other
rank, a follower, builds the same worker around its share of the weights, and runs every step that the leader runs.
Within a step, the ranks exchange activations through `ops/rank_group.py`. All else goes over `channels.py`.
"""
