"""Talks to a program that answers each line of JSON with another."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]


@contextmanager
def answering(command, **environment):
    """Starts a child process, and yields a function that sends it a line of JSON and returns its reply."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes) as child:

        def ask(question=0):
            print(json.dumps(question), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline() or sys.exit(f"{command[-1]} ended with {child.wait()}"))

        try:
            yield ask
        finally:
            child.kill()
