"""Computes a benchmark's figures, and lays them out as a table."""

from collections import Counter
from itertools import pairwise
from statistics import fmean, quantiles
from typing import Any

from asyncllm.cli.bench.load_generator import RequestTiming
from asyncllm.cli.report import printable

ERRORS_SHOWN = 5
_LATENCIES = {
    "time_to_first_token": "Time to first token",
    "gap": "Gap between events",
    "time_per_token": "Time a token",
    "end_to_end": "End to end",
}


def summarize(timings: list[RequestTiming], seconds: float) -> dict[str, Any]:
    """Failed requests are left out of the figures. Tokens are counted from `usage`, as an event may hold several."""
    good = [timing for timing in timings if timing.error is None]
    usages = [timing.usage for timing in good if timing.usage]
    counted = bool(good) and len(usages) == len(good)
    prompt, output = sum(usage.prompt_tokens for usage in usages), sum(usage.output_tokens for usage in usages)
    cached = [usage.cached_tokens for usage in usages if usage.cached_tokens is not None]
    latencies = {
        "time_to_first_token": [timing.arrivals[0] if timing.arrivals else timing.end for timing in good],
        "gap": [later - earlier for timing in good for earlier, later in pairwise(timing.arrivals)],
        "time_per_token": [
            (timing.end - timing.arrivals[0]) / (timing.usage.output_tokens - 1)
            for timing in good
            if timing.usage and timing.usage.output_tokens > 1 and len(timing.arrivals) > 1
        ],
        "end_to_end": [timing.end for timing in good],
    }
    return {
        "seconds": seconds,
        "completed": len(good),
        "failed": len(timings) - len(good),
        "errors": dict(Counter(timing.error for timing in timings if timing.error is not None).most_common()),
        "requests_per_second": len(good) / seconds,
        "prompt_tokens": prompt if counted else None,
        "output_tokens": output if counted else None,
        "prompt_tokens_per_second": prompt / seconds if counted else None,
        "output_tokens_per_second": output / seconds if counted else None,
        "cached_share": sum(cached) / prompt if counted and cached and prompt else None,
        "latency_ms": {name: _milliseconds(values) for name, values in latencies.items()},
    }


def _milliseconds(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    cuts = quantiles(seconds, n=100, method="inclusive") if len(seconds) > 1 else seconds * 99
    figures = {"mean": fmean(seconds), "p50": cuts[49], "p90": cuts[89], "p99": cuts[98], "max": max(seconds)}
    return {name: value * 1000 for name, value in figures.items()}


def table(report: dict[str, Any]) -> str:
    settings, completed = report["settings"], report["completed"]
    rows = {
        "Server": "{model} at {url}".format_map(settings),
        "Workload": "{workload}, at most {concurrency} at once, seed {seed}".format_map(settings),
        "Requests": "{completed} completed and {failed} failed in {seconds:,.2f} s".format_map(report)
        + f", {report['requests_per_second']:,.2f} a second",
    }
    if report["output_tokens"] is not None:
        for kind in ("prompt", "output"):
            tokens, rate = report[f"{kind}_tokens"], report[f"{kind}_tokens_per_second"]
            rows[f"{kind.title()} tokens"] = f"{tokens / completed:,.1f} a request, {rate:,.1f} a second"
    elif completed:
        rows["Tokens"] = "unknown: the server did not report usage"
    if report["cached_share"] is not None:
        rows["Cached"] = f"{report['cached_share']:.1%} of prompt tokens"
    rows["This client"] = f"{report['client_cpu_seconds'] / report['seconds']:.0%} of a core"
    lines = [f"{label:<15}{text}" for label, text in rows.items()]
    if completed:
        lines += ["", f"{'ms':<20}" + "".join(f"{name:>11}" for name in report["latency_ms"]["end_to_end"])]
    for name, label in _LATENCIES.items():
        if figures := report["latency_ms"][name]:
            lines.append(f"{label:<20}" + "".join(f"{value:11,.1f}" for value in figures.values()))
    return printable("\n".join(lines))


def failures(report: dict[str, Any]) -> list[str]:
    """One line for each of the commonest causes of failure."""
    return [f"{count} failed: {message}" for message, count in list(report["errors"].items())[:ERRORS_SHOWN]]
