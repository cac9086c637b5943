"""The cache of a hybrid model, where most layers keep one recurrent state for each sequence in place of KV.

A state can't be cut back to an earlier token. So a hit needs a *snapshot*, which is the state at exactly that position,
and all KV before it. A state fills many blocks of the pool that the KV uses, so the two share one budget.

- `policy.py`: at which positions a snapshot is worth its size.
- `snapshots.py`: snapshots in the prefix cache.
- `states.py`: one sequence's states, and which of them each step reads and writes.
- `tables.py`: those states beside the sequence's KV, and the snapshots that it leaves.
- `manager.py`: the latest snapshot that has its KV, and whether a sequence fits.
"""
