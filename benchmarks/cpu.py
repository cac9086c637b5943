"""Compares `asyncllm serve` with llama.cpp and with the machine's peak rates, and measures start-up time and memory.

The two take turns, and a ratio is llama.cpp's time divided by ours in the same round. llama.cpp runs with several
settings. Those that fall far behind are dropped, and the one with the best median is reported.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from asyncllm.checkpoints.folder import find_folder
from asyncllm.models.stored import find_model
from benchmarks.rivals import QUIET_CORES, Setting, ceiling_meter, floor_seconds, gguf_file, llama_cpp, settings_for
from benchmarks.served import serving, timed
from benchmarks.workloads import WARM_UP, WORKLOADS, Workload
from tests.tiny_models import REAL_MODEL

# A setting is dropped only if it trails the best by both of these, so that one short pause can't drop it.
FAR_BEHIND_RATIO, FAR_BEHIND_SECONDS = 1.25, 1.0


class Variant(NamedTuple):
    flags: tuple
    against: tuple  # llama.cpp's weight types
    gguf: bool = False  # whether we run llama.cpp's file too


VARIANTS = {
    "16-bit": Variant(("--no-speculation",), ("F16",)),
    "int8": Variant(("--no-speculation", "--quantization", "int8"), ("F16", "Q8_0")),
    **{recipe: Variant(("--no-speculation",), (recipe,), gguf=True) for recipe in ("Q4_K_M", "Q4_0", "Q8_0")},
}


def checkpoint(model, folder, variant):
    """What to serve, and the size of its weights."""
    if VARIANTS[variant].gguf:
        path = gguf_file(model, folder, variant)
        return str(path), path.stat().st_size
    return model, sum(file.stat().st_size for file in folder.glob("*.safetensors")) // (2 if variant == "int8" else 1)


def our_seconds(server, load):
    def complete(prompt):
        body = {"prompt": prompt, "max_tokens": load.output_tokens, "temperature": 0, "ignore_eos": True}
        return server.stream("/v1/completions", body)[1]

    prompts, answers = load.prompts(), []
    with ThreadPoolExecutor(load.streams) as clients:
        seconds = timed(lambda: answers.extend(clients.map(complete, prompts)))
    for *_, last in answers:
        assert last["usage"]["completion_tokens"] == load.output_tokens, last
        assert not last["usage"]["prompt_tokens_details"]["cached_tokens"], last
    return seconds


def others_cpu_seconds():
    """The CPU time that other programs have used on our cores. Only the difference of two readings has meaning."""
    cores, this = psutil.cpu_times(percpu=True), psutil.Process()
    busy = sum(cores[core].user + cores[core].nice + cores[core].system for core in this.cpu_affinity())
    return busy - sum(sum(process.cpu_times()[:2]) for process in (this, *this.children()))


def spread(values):
    return {"median": median(values), "min": min(values), "max": max(values)}


def contenders(peer_times, variants):
    """Keeps the llama.cpp settings that could still be the fastest to compare with one of our variants."""
    best_times, kept = {setting: min(times) for setting, times in peer_times.items()}, set()
    for variant in variants:
        pool = {each: best for each, best in best_times.items() if each.weights in VARIANTS[variant].against}
        lead = min(pool.values(), default=0)
        kept |= {each for each in pool if pool[each] <= max(lead * FAR_BEHIND_RATIO, lead + FAR_BEHIND_SECONDS)}
    return {setting: times for setting, times in peer_times.items() if setting in kept}


def run_rounds(load, rounds, servers, settings, peer_seconds, measure_ceilings):
    """Our turns come amid llama.cpp's, and every other round runs backwards, to cancel drift in the machine's speed."""
    ours, ceilings = ({variant: [] for variant in servers} for _ in range(2))
    everything = running = {setting: [] for setting in settings}
    for number in range(rounds):
        turns = [*list(running)[0::2], *servers, *list(running)[1::2]]
        for turn in reversed(turns) if number % 2 else turns:
            if turn in running:
                running[turn].append(peer_seconds(load, turn))
            else:
                before = measure_ceilings()
                ours[turn].append(our_seconds(servers[turn], load))
                ceilings[turn].append({name: max(before[name], after) for name, after in measure_ceilings().items()})
        times = "; ".join(f"{turn}: {(ours | running)[turn][-1]:.2f}" for turn in turns)
        print(f"    round {number + 1}: {times}", file=sys.stderr)
        if number + 1 < rounds:
            running = contenders(running, servers)
    return ours, ceilings, everything


def compare(config, load, variant, weight_bytes, ours, ceilings, peer_times):
    floors = [floor_seconds(config, load, each, weight_bytes, integers=variant != "16-bit") for each in ceilings]
    shares = [floor / seconds for floor, seconds in zip(floors, ours, strict=True)]
    result = {"seconds": ours, "ceilings": ceilings, "floor_seconds": floors, "share_of_ceiling": spread(shares)}
    pool = [each for each in peer_times if each.weights in VARIANTS[variant].against]
    if finishers := [each for each in pool if len(peer_times[each]) == len(ours)]:
        best = min(finishers, key=lambda setting: median(peer_times[setting]))
        ratios = [theirs / seconds for theirs, seconds in zip(peer_times[best], ours, strict=True)]
        result |= {"peer": best._asdict(), "peer_seconds": peer_times[best], "ratio": spread(ratios)}
    return result


HEADER = f"{'':18}{'ours, s':>8}{'peer, s':>9}  {'ratio':20}{'of the ceiling':18}{'GB/s':>5}{'GFLOP/s':>9}  peer"


def row(name, variant, result):
    theirs = ratio = peer = "-"
    if "peer" in result:
        theirs, peer = f"{median(result['peer_seconds']):.2f}", Setting(**result["peer"])
        ratio = "{median:.2f}x ({min:.2f}-{max:.2f})".format_map(result["ratio"])
    share = "{median:.0%} ({min:.0%}-{max:.0%})".format_map(result["share_of_ceiling"])
    read, fma = (median(each[key] for each in result["ceilings"]) for key in ("read_gb_s", "fma_gflop_s"))
    ours = median(result["seconds"])
    return f"{name:11}{variant:7}{ours:8.2f}{theirs:>9}  {ratio:20}{share:18}{read:5.0f}{fma:9.0f}  {peer}"


def peer_settings(args, name, load, weight_types):
    """The llama.cpp settings to try: all of them, or only the best of the run that `--settings-from` names."""
    if args.no_peer:
        return []
    earlier = args.settings_from.get(name, {}).get("variants", {})
    if all("peer" in earlier.get(variant, ()) for variant in args.variants):
        return list(dict.fromkeys(Setting(**earlier[variant]["peer"]) for variant in args.variants))
    return settings_for(load, weight_types)


def measure_workloads(args, folder, loads):
    """Yields each workload's name and results."""
    config = find_model(args.model).read_config()
    weight_types = sorted({weights for variant in args.variants for weights in VARIANTS[variant].against})
    with ExitStack() as stack:
        peer_seconds = None if args.no_peer else stack.enter_context(llama_cpp(args.model, folder, weight_types))
        measure_ceilings, servers, sizes = stack.enter_context(ceiling_meter()), {}, {}
        for variant in args.variants:
            flags = (*VARIANTS[variant].flags, *args.serve_flags)
            model, sizes[variant] = checkpoint(args.model, folder, variant)
            servers[variant] = stack.enter_context(serving(model, *flags, show_log="--profile" in flags))
            our_seconds(servers[variant], WARM_UP)
        for name, load in loads.items():
            print(f"  {name}", file=sys.stderr)
            settings = peer_settings(args, name, load, weight_types)
            start, others = time.perf_counter(), others_cpu_seconds()
            ours, ceilings, peer = run_rounds(load, args.rounds, servers, settings, peer_seconds, measure_ceilings)
            others = (others_cpu_seconds() - others) / (time.perf_counter() - start)
            variants = {
                each: compare(config, load, each, sizes[each], ours[each], ceilings[each], peer) for each in servers
            }
            tried = {str(setting): times for setting, times in peer.items()}
            yield name, load._asdict() | {"variants": variants, "peer_settings": tried, "others_cores": others}


def read_through(files):
    buffer = bytearray(1 << 20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def measure_start(model, folder, variant, rounds):
    served, weights = checkpoint(model, folder, variant)
    files = [Path(served)] if VARIANTS[variant].gguf else list(folder.glob("*.safetensors"))
    imports, reads, starts = [], [], []
    for _ in range(rounds):
        imports.append(timed(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True)))
        reads.append(timed(lambda: read_through(files)))
        start = time.perf_counter()
        with serving(served, *VARIANTS[variant].flags) as server:
            starts.append(time.perf_counter() - start)
            our_seconds(server, WORKLOADS["decode"])
            resident = psutil.Process(server.process.pid).memory_info().rss
    print(
        f"{variant}: healthy after {median(starts):.2f} s. `import torch` takes {median(imports):.2f} s, "
        f"and reading the weights {median(reads):.2f} s\n"
        f"{variant}: {resident / 1e6:.0f} MB resident after decode, the weights and {(resident - weights) / 1e6:.0f} MB"
    )
    seconds = {"seconds": starts, "import_torch_seconds": imports, "read_seconds": reads}
    return seconds | {"resident_bytes": resident, "weight_bytes": weights}


def workload(name):
    if name in ("start", *WORKLOADS) or re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", name):
        return name
    raise ValueError(name)


def earlier_run(path):
    return json.loads(Path(path).read_text())["workloads"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, ["start", *WORKLOADS]
    add("workloads", nargs="*", type=workload, default=names, help=f"{', '.join(names)}, or sizes such as 4x64x16")
    add("--model", default=REAL_MODEL, help="or a GGUF file, with its recipe as the only one of --variants")
    add("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["16-bit", "int8"])
    add("--no-peer", action="store_true", help="only our times and the ceilings")
    add("--settings-from", type=earlier_run, default={}, metavar="JSON", help="give llama.cpp only that run's best")
    add("--serve-flags", type=shlex.split, default=[], help="as in --serve-flags='--max-num-seqs 8 --profile'")
    add("--json", type=Path, metavar="FILE", help="write every figure here")
    return parser.parse_args()


def main():
    args = parse_arguments()
    folder = None if args.model.endswith(".gguf") else find_folder(args.model)
    names = [name for name in args.workloads if name != "start"]
    loads = {name: WORKLOADS.get(name) or Workload(*map(int, name.split("x"))) for name in names}
    report = {"model": args.model, "cores": len(os.sched_getaffinity(0)), "rounds": args.rounds, "workloads": {}}
    report["serve_flags"] = args.serve_flags
    try:
        if "start" in args.workloads:
            report["start"] = {each: measure_start(args.model, folder, each, args.rounds) for each in args.variants}
        if loads:
            for name, results in measure_workloads(args, folder, loads):
                report["workloads"][name] = results
    finally:  # a run that is cut short keeps the workloads that it finished
        if report["workloads"]:
            print(f"Medians of {args.rounds} rounds, with their range\n{HEADER}")
        for variant in args.variants:
            for name, results in report["workloads"].items():
                print(row(name, variant, results["variants"][variant]))
        for name, results in report["workloads"].items():
            if (others := results["others_cores"]) > QUIET_CORES:
                print(f"Don't trust {name}: other programs used {others:.2f} cores, which hurts llama.cpp far more")
        if args.json and (report["workloads"] or "start" in report):
            args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
