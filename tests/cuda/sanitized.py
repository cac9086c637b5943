"""A Python whose host run of the kernels is under a sanitizer."""

import os
import subprocess
import sys

from tests.cuda.host import SANITIZE_VARIABLE


def run_python(checks, runtime, options, *arguments):
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (runtime, "libstdc++.so")
    ]
    # Set by `env`, so that setarch itself runs without the sanitizer.
    command = ["setarch", "-R", "env", f"LD_PRELOAD={' '.join(runtimes)}", sys.executable, *map(str, arguments)]
    environment = os.environ | options | {SANITIZE_VARIABLE: checks}
    return subprocess.run(command, env=environment, capture_output=True, text=True)
