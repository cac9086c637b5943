"""Tries a grammar in a process of its own.

llguidance recurses along chains of rules or `$ref`s, and some short regexes take it gigabytes. Rust ends the process
on either, so a grammar that is not known to be harmless must survive here before it enters ours. As a script, this
imports nothing of ours.
"""

import contextlib
import importlib.util
import os
import random
import resource
import sys
import threading

CPU_SECONDS = 2
MEMORY_BYTES = 2**29
_STACK_BYTES = 2**21  # a quarter of an ordinary thread's
_WALL_SECONDS = 60
_WALKS, _WALK_BYTES = 8, 256


def survives(grammar: str) -> bool:
    """Blocks. A grammar that is merely invalid survives."""
    import subprocess  # which the script need not wait for

    from llguidance import _lib

    command = [sys.executable, "-I", "-S", __file__, _lib.__file__]
    try:
        done = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_WALL_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    if done.returncode > 0:
        raise RuntimeError(f"can't try a grammar: {done.stderr.decode(errors='replace')[-500:]}")
    return done.returncode == 0


def _main() -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: CPU_SECONDS, resource.RLIMIT_DATA: MEMORY_BYTES}
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # it is lower already, or the system has no such limit
            resource.setrlimit(kind, (limit, limit))
    # The native module alone loads several times faster than its package.
    spec = importlib.util.spec_from_file_location("_lib", sys.argv[1])
    assert spec
    assert spec.loader
    library = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    grammar, rng = sys.stdin.buffer.read().decode(), random.Random(0)

    def walk() -> int:
        """Regexes are built as text reaches them, so compiling alone shows too little."""
        start = library.LLMatcher(library.LLTokenizer("byte", slices=[]), grammar, log_level=0)
        for _ in range(_WALKS):
            matcher = start.deep_copy()
            for _ in range(_WALK_BYTES):
                bias, at = matcher.compute_logit_bias(), rng.randrange(128)
                token = max(bias.find(200, at, 256), 0) or bias.find(200)  # 200 marks an allowed byte
                if matcher.is_stopped() or token < 0 or not matcher.consume_token(token):
                    break
        return 0

    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=lambda: os._exit(walk()))
    thread.start()
    thread.join()
    sys.exit(1)  # the walk has raised


if __name__ == "__main__":
    _main()
