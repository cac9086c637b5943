"""The lines that still need a record. They wait in a temporary database, so that memory does not grow with a job."""

import json
import sqlite3
from collections.abc import Iterable, Iterator

from asyncllm.batch.lines import Line

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE lines (number INTEGER PRIMARY KEY, digest, custom_id, url, problem, prefix_key, body);
    CREATE TABLE custom_ids (custom_id PRIMARY KEY, number) WITHOUT ROWID;
    CREATE INDEX by_prefix ON lines (prefix_key);
"""


class Backlog:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # its file has no name, so even a kill leaves nothing behind
        self._database.executescript(_SCHEMA)

    def fill(self, lines: Iterable[Line]) -> bool:
        """False if there are none. A line that repeats an earlier one's `custom_id` gets that as its problem."""
        number = 0
        for number, digest, custom_id, url, body, key, problem in lines:
            name = json.dumps(custom_id)
            if problem is None and (first := self._first_use(name, number)) != number:
                problem = f"its custom_id is also that of line {first}"
            row = (number, digest, name, url, problem, key, body)
            self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        return number > 0

    def remove(self, number: int, digest: str) -> bool:
        """False if there is no such line."""
        return (
            self._database.execute("DELETE FROM lines WHERE number = ? AND digest = ?", (number, digest)).rowcount > 0
        )

    def count_good(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM lines WHERE problem IS NULL").fetchone()[0])

    def bad_lines(self) -> Iterator[Line]:
        return self._select("WHERE problem NOT NULL ORDER BY number")

    def good_lines(self) -> Iterator[Line]:
        """In the order in which to run them."""
        return self._select("WHERE problem IS NULL ORDER BY prefix_key")

    def close(self) -> None:
        self._database.close()

    def _select(self, clause: str) -> Iterator[Line]:
        query = f"SELECT number, digest, custom_id, url, body, prefix_key, problem FROM lines {clause}"
        for number, digest, custom_id, *rest in self._database.execute(query):
            yield Line(number, digest, json.loads(custom_id), *rest)

    def _first_use(self, custom_id: str, number: int) -> int:
        self._database.execute("INSERT OR IGNORE INTO custom_ids VALUES (?, ?)", (custom_id, number))
        return int(
            self._database.execute("SELECT number FROM custom_ids WHERE custom_id = ?", (custom_id,)).fetchone()[0]
        )
