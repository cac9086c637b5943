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
        self.matched_without_label = Tally()  # matched only because they may have lost their label
        self._unlabelled = Tally()  # not matched, though they might be if they had a label
        self._of_unknown_age = Tally()  # not matched, though they might be old enough
        self._has_other_tenants = False

    def add(self, entry: Entry) -> None:
        if self._selection.matches(entry):
            self.matched.add(entry)
            if not entry.is_partial and not self._selection.matches(entry._replace(may_have_lost_label=False)):
                self.matched_without_label.add(entry)
        elif entry.label is None:
            if not entry.is_partial:
                lacks_age = entry.written is None and self._selection.written_before is not None
                (self._of_unknown_age if lacks_age else self._unlabelled).add(entry)
        elif entry.label.tenant and self._selection.tenants and entry.label.tenant not in self._selection.tenants:
            self._has_other_tenants = True

    def warnings(self) -> Iterator[str]:
        if self._unlabelled.objects:
            yield (
                f"Left out: {self._unlabelled} with no label, such as an earlier release's, which could match too. "
                "`cache rm --all` deletes them, and so does `--older-than` alone, once they have been unused that long."
            )
        if self._of_unknown_age.objects:
            yield (
                f"Left out: {self._of_unknown_age} with no label, whose age can't be known. Redis tells it only under "
                "a policy that is not LFU, to a user who may run OBJECT, and CLIENT or MEMORY. "
                "`cache rm --all` deletes them."
            )
        if self._has_other_tenants and VARIABLE not in os.environ:
            yield (
                f"{VARIABLE} is not set. If an engine has one, what it wrote for this salt is under another tenant: "
                "set the same secret here, and run this again."
            )
        elif self._has_other_tenants and not self.matched.total.objects:
            yield f"If this salt should be there, check that {VARIABLE} is the secret that its engine had."
