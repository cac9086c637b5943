"""Fuzz the parsers with atheris. Each fuzzer must pass, reach new code, and find a fault that we plant."""

import argparse
import pkgutil
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder
from pathlib import Path

import atheris

from tests.fuzz.target import TARGETS

PLANTED_SECONDS = 120  # the longest search for a planted fault


def fuzz(name, folder, plant, *flags):
    """Call it in a process of its own, since libFuzzer ends the process."""
    sys.meta_path[:] = [BuiltinImporter, FrozenImporter, PathFinder]  # atheris can't see past an editable install's
    with atheris.instrument_imports(include=["asyncllm"]):
        target = pkgutil.resolve_name(f"tests.fuzz.{TARGETS[name]}")
        seeds = list(target.seeds())
    corpus, words = Path(folder, "corpus"), Path(folder, "words")
    corpus.mkdir()
    words.write_text("".join(f'"{"".join(map(_escape, word))}"\n' for word in [b"\0", *target.words]))
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    with target.plant() if plant else nullcontext():
        flags = [
            f"-dict={words}",
            f"-artifact_prefix={folder}/",
            "-max_len=2048",
            "-timeout=60",
            "-len_control=0",
            *flags,
        ]
        atheris.Setup([sys.argv[0], str(corpus), *flags], target.check)
        atheris.Fuzz()


def _escape(byte):
    return f"\\x{byte:02x}"


def launch(name, seconds, seed, plant):
    """Returns the log, and the input that failed if one did."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (name, folder, plant, f"-max_total_time={seconds}", f"-seed={seed}")
        command = [sys.executable, "-c", f"from tests.fuzz.run import fuzz; fuzz{arguments!r}"]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=Path(__file__).parents[2])
        found = next((path.read_bytes() for path in Path(folder).glob("*-*")), None)
    return done.stdout.decode(errors="replace"), found


def trial(name, options):
    """Returns whether it passed."""
    log, found = launch(name, options.seconds, options.seed, plant=False)
    ends = re.findall(r"#(\d+)\s+(?:INITED|DONE)\s+cov: (\d+) ft: (\d+)", log)
    if len(ends) < 2:
        print(f"{log[-5000:]}\n{name}: FAILED on {found!r}")
        return False
    (_, edges_before, features_before), (runs, edges, features) = (map(int, end) for end in ends)
    log, found = launch(name, PLANTED_SECONDS, options.seed, plant=True)
    grew, caught = features > features_before, found is not None and "INITED" in log and "Uncaught Python" in log
    print(
        f"{name}: {runs:,} inputs; edges {edges_before} to {edges}, features {features_before} to {features}"
        f"{'' if grew else ': NO GROWTH'}; the planted fault was {'found' if caught else 'MISSED'}",
        flush=True,
    )
    return grew and caught


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=TARGETS, help=f"of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--seconds", type=int, default=60, help="for each")
    parser.add_argument("--seed", type=int, default=0, help="0 picks one at random")
    options = parser.parse_args()
    passed = [trial(name, options) for name in options.names]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
