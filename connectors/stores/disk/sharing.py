"""Who may use the files that we make. KV gives away the prompt, so by default only their owner may.

The files follow a folder that its operator has opened to other accounts. What a plain `mkdir` gives, 755 or 750, shows
no such purpose. Nor does a sticky folder such as /tmp, in which accounts could not evict each other's files anyway.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

PRIVATE = 0o600
_GROUP = stat.S_IRGRP | stat.S_IWGRP
_OTHERS = stat.S_IROTH | stat.S_IWOTH


class Sharing(NamedTuple):
    mode: int  # of our files
    group: int  # the folder's

    @classmethod
    def of(cls, folder: Path) -> Self:
        status = folder.stat()
        mode = PRIVATE
        if not status.st_mode & stat.S_ISVTX:
            if status.st_mode & (stat.S_IWGRP | stat.S_ISGID):
                mode |= status.st_mode & _GROUP
            if status.st_mode & stat.S_IWOTH:
                mode |= status.st_mode & _OTHERS
        return cls(mode, status.st_gid)

    def create(self, path: Path) -> int:
        """Make a new file, and open it for writing. It fails if anything has that name, even a link."""
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE)
        self.apply(descriptor)
        return descriptor

    def apply(self, descriptor: int) -> None:
        """Open up a file as far as the folder allows. Another account's file stays as it is."""
        if self.mode == PRIVATE:
            return
        with suppress(OSError):
            status = os.fstat(descriptor)
            if status.st_gid != self.group and not self.mode & _OTHERS:
                os.fchown(descriptor, -1, self.group)  # Otherwise the mode would let in our group, not the folder's.
            if self.mode & ~status.st_mode:
                os.fchmod(descriptor, stat.S_IMODE(status.st_mode) | self.mode)
