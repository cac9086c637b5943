"""A compiler launcher for CMake that keeps each object in build/objects, and copies it for an equal compile.

The install, the packaging tests and the emulated CPUs all build the same kernels with the same flags. ccache would miss
that, as they do it from different folders, and one adds -Werror.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

KEPT = Path(__file__).parents[1] / "build/objects"
# These name files, and the preprocessed source covers what is in them.
PATH_OPTIONS = ("-o", "-c", "-MT", "-MF")


def digest(command):
    """Of all that shapes the object. This also writes the list of headers that the build system asks for."""
    output = command.index("-o")
    source = subprocess.run([*command[:output], *command[output + 2 :], "-E", "-P"], capture_output=True, check=True)
    compiler = Path(shutil.which(command[0])).resolve()
    flags = [
        word
        for before, word in pairwise(command)
        if before not in PATH_OPTIONS and word != "-Werror" and not word.startswith("-I")
    ]
    return hashlib.sha256(repr((compiler, compiler.stat().st_mtime, flags)).encode() + source.stdout).hexdigest()


def main(command):
    if any(word.startswith("-g") for word in command):  # debug information holds the source's path
        return subprocess.call(command)
    try:
        kept = KEPT / digest(command)
    except subprocess.CalledProcessError:
        return subprocess.call(command)
    target = command[command.index("-o") + 1]
    if kept.exists():
        shutil.copy(kept, target)
        return 0
    done = subprocess.run(command, stderr=subprocess.PIPE)
    sys.stderr.buffer.write(done.stderr)
    if done.returncode == 0 and not done.stderr:  # With no warning, it would have passed -Werror too.
        KEPT.mkdir(parents=True, exist_ok=True)
        os.replace(shutil.copy(target, f"{kept}.{os.getpid()}"), kept)
    return done.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
