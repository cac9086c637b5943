"""Which of a sequence's blocks a group still needs. The same rule says what is freed, and where a hit may resume."""

from typing import NamedTuple


class Retention(NamedTuple):
    block_size: int
    window: int = 0  # 0 keeps every block
    # Blocks are let go this many at a time. With a store that is a chunk, which can only be copied while it is whole.
    run_blocks: int = 1

    def first_block(self, position: int) -> int:
        """The index of the first block that must be there to compute the rows from `position` on."""
        if not self.window:
            return 0
        oldest = max(position + 1 - self.window, 0) // self.block_size
        return oldest - oldest % self.run_blocks

    def first_to_resume(self, position: int) -> int:
        """As `first_block`, from the start of that position's block. A hit in the local cache can end only there."""
        return self.first_block(position - position % self.block_size)

    def most_blocks(self, length: int, rows: int = 1) -> int:
        """The most that a sequence of up to `length` tokens holds at once, if it advances by `rows` at a time."""
        if self.window:
            length = min(length, self.run_blocks * self.block_size - 1 + self.window - 1 + rows)
        return -(-length // self.block_size)
