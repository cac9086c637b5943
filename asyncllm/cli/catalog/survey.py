"""What a selection finds in a store, and what it may have missed there."""

import os
from collections.abc import Iterator

from asyncllm.cli.catalog.usage import Tally, Usage
from asyncllm.connectors.catalog import Entry, Selection
from asyncllm.connectors.secret import VARIABLE


class Survey:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self.matched = Usage()
        self.presumed = Tally()  # matched only because they may have lost their label
        self._unlabelled = Tally()  # not matched, though they might be if they had a label
        self._has_other_tenants = False

    def add(self, entry: Entry) -> None:
        if self._selection.matches(entry):
            self.matched.add(entry)
            if not entry.is_partial and not self._selection.matches(entry._replace(may_have_lost_label=False)):
                self.presumed.add(entry)
        elif entry.label is None:
            if not entry.is_partial:
                self._unlabelled.add(entry)
        elif entry.label.tenant and self._selection.tenants and entry.label.tenant not in self._selection.tenants:
            self._has_other_tenants = True

    def doubts(self) -> Iterator[str]:
        if self._unlabelled.objects:
            yield (
                f"Left out: {self._unlabelled} with no label, such as an earlier release's, which could match too. "
                "`cache rm --all` deletes them, and so does `--older-than` alone, once they have been unused that long."
            )
        if self._has_other_tenants and VARIABLE not in os.environ:
            yield (
                f"{VARIABLE} is not set. If an engine has one, what it wrote for this salt is under another tenant: "
                "set the same secret here, and run this again."
            )
        elif self._has_other_tenants and not self.matched.total.objects:
            yield f"If this salt should be there, check that {VARIABLE} is the secret that its engine had."
