"""Prints the results of `benchmarks.cpu`."""

from statistics import median

from benchmarks.rivals import QUIET_CORES


def _described(settings):
    return ", ".join(f"{name} {value}" for name, value in settings.items())


def _print_result(name, variant, result):
    share = "{median:.0%} ({min:.0%}-{max:.0%})".format_map(result["share_of_ceiling"])
    rates = ("read_gb_s", "fma_gflop_s", "int8_gop_s")
    read, fma, int8 = (median(each[rate] for each in result["ceilings"]) for rate in rates)
    ceiling = f"{share} of the ceiling, at {read:.0f} GB/s, {fma:.0f} GFLOP/s and {int8:.0f} integer GOP/s"
    print(f"{f'{name}, {variant}':21}{median(result['seconds']):7.2f} s  {ceiling}")
    for peer, theirs in result["peers"].items():
        ratio = "{median:.2f}x ({min:.2f}-{max:.2f})".format_map(theirs["ratio"])
        best = "best" if peer == result["best_peer"] else ""
        used = f"; it used {_described(theirs['precision'])}" if "precision" in theirs else ""
        print(
            f"  {peer:19}{median(theirs['seconds']):7.2f} s  {ratio:20}{best:6}{_described(theirs['settings'])}{used}"
        )
        if faults := theirs["major_faults"]:
            print(f"  Don't trust that: it waited for the disk {faults} times in one run")
    if (others := result["others_cores"]) > QUIET_CORES:
        print(f"  Don't trust these: other programs used {others:.2f} cores, which hurts the peers far more")


def print_tables(report):
    for model, results in report["models"].items():
        if loads := results["workloads"]:
            print(f"\n{model}: medians of {report['rounds']} rounds, with their range")
        for variant in report["variants"]:
            for name, load in loads.items():
                if variant in load["variants"]:
                    _print_result(name, variant, load["variants"][variant])
