"""Cache groups: sets of layers that keep the same tokens, and so share a block table.

All groups take their blocks from one pool, whose blocks have one size. A model whose layers are all alike has one
group, and a block then holds 16 tokens of every layer.

- `layers.py`: what each layer declares.
- `layout.py`: which layers form a group, and which groups are stored together.
- `retention.py`: which of a sequence's blocks a group still needs.
- `tables.py`: one sequence's blocks.
- `manager.py`: the longest prefix that every group can resume, and whether a sequence fits.
- `recurrent/`: the same for layers that keep a state in place of KV.
"""
