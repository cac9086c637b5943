"""Compares `asyncllm serve` with llama.cpp, OpenVINO GenAI and the machine's peak rates, and measures its start-up.

They take turns, and a ratio is a peer's time divided by ours in the same round. In a workload's first round, each
peer's settings are searched, and it keeps the fastest.
"""

import argparse
import json
import os
import re
import shlex
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from asyncllm.checkpoints.folder import find_folder
from asyncllm.models.stored import find_model
from benchmarks.ceilings import ceiling_meter, floor_seconds
from benchmarks.rivals import PEERS, running, search
from benchmarks.served import serving
from benchmarks.startup import measure_start
from benchmarks.tables import print_tables
from benchmarks.variants import VARIANTS, checkpoint, our_seconds
from benchmarks.workloads import LARGE_MODEL, WARM_UP, WORKLOADS, Workload
from tests.tiny_models import REAL_MODEL

# The standard workloads take too long on any other model.
SHORT_WORKLOADS = ("1x16x48", "1x512x1", "16x16x16")
# About what a server or a peer holds beside its weights, and what the meter of the ceilings holds.
PROCESS_BYTES = 1 << 30


def others_cpu_seconds():
    """The CPU time that other programs have used on our cores. Only the difference of two readings has meaning."""
    cores, this = psutil.cpu_times(percpu=True), psutil.Process()
    busy = sum(cores[core].user + cores[core].nice + cores[core].system for core in this.cpu_affinity())
    return busy - sum(sum(process.cpu_times()[:2]) for process in (this, *this.children()))


def spread(values):
    return {"median": median(values), "min": min(values), "max": max(values)}


def peers_of(variants, allowed):
    return [peer for peer in PEERS if peer in allowed and any(peer in VARIANTS[each].peers for each in variants)]


def split_by_memory(model, folder, variants, allowed):
    """Groups of variants that fit in memory together with their peers. One group runs after another."""

    def needs(group):
        sizes = [checkpoint(model, folder, variant)[1] for variant in group]
        sizes += [PEERS[peer].weight_bytes(model, folder) for peer in peers_of(group, allowed)]
        return sum(sizes) + (len(sizes) + 1) * PROCESS_BYTES

    groups = []
    for variant in variants:
        if groups and needs([*groups[-1], variant]) <= psutil.virtual_memory().available:
            groups[-1].append(variant)
        else:
            groups.append([variant])
    return groups


def our_turn(server, load, measure_ceilings):
    before, seconds = measure_ceilings(), our_seconds(server, load)
    return {"seconds": seconds, "ceilings": {key: max(before[key], after) for key, after in measure_ceilings().items()}}


def peer_turn(peer, run, load, searches):
    """`searches` has each peer's search on this workload."""
    if peer in searches:
        settings = searches[peer][0]["settings"]
        return run(load, settings) | {"settings": settings}
    searches[peer] = search(partial(run, load), PEERS[peer].choices_for(load))
    return searches[peer][0]


def run_rounds(rounds, ours, theirs):
    """Our turns come amid the peers', and every other round runs backwards, to cancel drift in the machine's speed."""
    peers, middle = list(theirs.items()), len(theirs) // 2
    turns = [*peers[:middle], *ours.items(), *peers[middle:]]
    runs = {name: [] for name, _ in turns}
    for number in range(rounds):
        for name, take_turn in reversed(turns) if number % 2 else turns:
            runs[name].append(take_turn())
        times = "; ".join(f"{name}: {each[-1]['seconds']:.2f}" for name, each in runs.items())
        print(f"    round {number + 1}: {times}", file=sys.stderr)
    return runs


def compare(config, load, name, weight_bytes, runs):
    variant, peers = VARIANTS[name], {}
    ours, ceilings = ([run[key] for run in runs[name]] for key in ("seconds", "ceilings"))

    def over_ours(times):
        return spread([theirs / seconds for theirs, seconds in zip(times, ours, strict=True)])

    for peer in peers_of([name], runs):
        times = [run["seconds"] for run in runs[peer]]
        faults = max(run.get("major_faults", 0) for run in runs[peer])
        peers[peer] = runs[peer][-1] | {"seconds": times, "ratio": over_ours(times), "major_faults": faults}
    best = min(peers, key=lambda peer: peers[peer]["ratio"]["median"], default=None)
    floors = [floor_seconds(config, load, at, weight_bytes, variant.is_quantized, variant.kv_dtype) for at in ceilings]
    result = {"seconds": ours, "ceilings": ceilings, "floor_seconds": floors, "share_of_ceiling": over_ours(floors)}
    return result | {"peers": peers, "best_peer": best}


def measure_group(args, model, folder, variants, results):
    """Adds these variants to each workload's results."""
    config = find_model(model).read_config()
    with ExitStack() as stack:
        measure_ceilings, servers, sizes = stack.enter_context(ceiling_meter()), {}, {}
        for variant in variants:
            flags = (*VARIANTS[variant].flags, *args.serve_flags)
            served, sizes[variant] = checkpoint(model, folder, variant)
            servers[variant] = stack.enter_context(serving(served, *flags, show_log="--profile" in flags))
            our_seconds(servers[variant], WARM_UP)
        names = peers_of(variants, args.peers)
        peers = {peer: stack.enter_context(running(PEERS[peer], model, folder)) for peer in names}
        for name, result in results.items():
            print(f"  {Path(model).name}, {name}", file=sys.stderr)
            load = sizes_of(name)
            ours = {each: partial(our_turn, server, load, measure_ceilings) for each, server in servers.items()}
            theirs = {each: partial(peer_turn, each, run, load, result["searches"]) for each, run in peers.items()}
            start, others = time.perf_counter(), others_cpu_seconds()
            runs = run_rounds(args.rounds, ours, theirs)
            noise = {"others_cores": (others_cpu_seconds() - others) / (time.perf_counter() - start)}
            result["variants"] |= {each: compare(config, load, each, sizes[each], runs) | noise for each in servers}


def measure_model(args, model, results):
    folder = None if model.endswith(".gguf") else find_folder(model)
    names = args.workloads or (("start", *WORKLOADS) if model == REAL_MODEL else SHORT_WORKLOADS)
    if "start" in names:
        results["start"] = {each: measure_start(model, folder, each, args.rounds) for each in args.variants}
    loads, earlier = results["workloads"], args.settings_from.get(model, {}).get("workloads", {})
    for name in (name for name in names if name != "start"):
        loads[name] = sizes_of(name)._asdict() | {"variants": {}, "searches": earlier.get(name, {}).get("searches", {})}
    for group in split_by_memory(model, folder, args.variants, args.peers) if loads else ():
        measure_group(args, model, folder, group, loads)


def sizes_of(name):
    return WORKLOADS.get(name) or Workload(*map(int, name.split("x")))


def workload(name):
    if name in ("start", *WORKLOADS) or re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", name):
        return name
    raise ValueError(name)


def earlier_run(path):
    return json.loads(Path(path).read_text())["models"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, ", ".join(("start", *WORKLOADS))
    usual = f"By default all those for {REAL_MODEL}, and {', '.join(SHORT_WORKLOADS)} for other models"
    add("workloads", nargs="*", type=workload, help=f"{names}, or sizes such as 4x64x16. {usual}")
    add("--model", nargs="+", default=[REAL_MODEL, LARGE_MODEL], help="or a GGUF file, with its recipe as --variants")
    add("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["16-bit", "int8", "int8-kv"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="leave out the others")
    add("--no-peer", dest="peers", action="store_const", const=[], help="only our times and the ceilings")
    add("--settings-from", type=earlier_run, default={}, metavar="JSON", help="give the peers that run's best settings")
    add("--serve-flags", type=shlex.split, default=[], help="as in --serve-flags='--max-num-seqs 8 --profile'")
    add("--json", type=Path, metavar="FILE", help="write every figure here")
    args = parser.parse_args()
    if any(model.endswith(".gguf") for model in args.model) and not all(VARIANTS[one].gguf for one in args.variants):
        parser.error("a GGUF file needs its recipe as --variants")
    return args


def main():
    args = parse_arguments()
    models = {model: {"workloads": {}} for model in args.model}
    report = {"cores": len(os.sched_getaffinity(0)), "rounds": args.rounds, "serve_flags": args.serve_flags}
    report |= {"variants": args.variants, "models": models}
    try:
        for model, results in models.items():
            measure_model(args, model, results)
    finally:  # a run that is cut short keeps the workloads that it finished
        print_tables(report)
        finished = any(load["variants"] for each in models.values() for load in each["workloads"].values())
        if args.json and (finished or any("start" in each for each in models.values())):
            args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
