"""Copies of the checkout, and environments that have this one's packages but not its asyncllm."""

import os
import shutil
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]


def copy_checkout(target):
    """The working tree, without what git ignores."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name, follow_symlinks=False)
    return target


def borrowing_python(folder, distributions=None):
    """The interpreter of a new environment that borrows these installed distributions, or all.

    It borrows links, since site-packages itself would bring the editable install and its library along.
    """
    venv.create(folder, symlinks=True)
    (borrowed := folder / "borrowed").mkdir()
    for distribution in metadata.distributions() if distributions is None else distributions:
        if distribution.name == "asyncllm":
            continue
        for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            if not os.path.lexists(borrowed / top):
                (borrowed / top).symlink_to(distribution.locate_file(top))
    Path(sysconfig.get_path("purelib", "venv", {"base": folder}), "borrowed.pth").write_text(f"{borrowed}\n")
    return folder / "bin" / "python"


def environment(**variables):
    """This one, without what could lead Python back to the checkout."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
