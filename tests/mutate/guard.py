"""A guard that matters: how to take it away, and the test that must then fail."""

from typing import NamedTuple


class Guard(NamedTuple):
    name: str
    file: str
    text: str  # occurs once in the file
    without: str
    test: str

    def removed_from(self, source):
        if (count := source.count(self.text)) != 1:
            raise LookupError(f"{self.file} has {self.text!r} {count} times, not once")
        return source.replace(self.text, self.without)
