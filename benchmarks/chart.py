"""Draws the results of `benchmarks.cpu --json` as an SVG: our speed as a multiple of the best peer's."""

import argparse
import json
import math
from html import escape
from pathlib import Path

from benchmarks.rivals import QUIET_CORES
from benchmarks.workloads import WORKLOADS

WIDTH, LEFT, RIGHT, TOP = 760, 170, 170, 96
BAR, GAP, HEADING = 17, 14, 30
INK, FAINT, GRID = "#1f2328", "#59636e", "#d8dee4"
SERIES = {
    "16-bit": ("#0b6bcb", "16-bit"),
    "int8": ("#e08a1e", "int8 weights"),
    "int8-kv": ("#1a7f5a", "int8 weights and KV"),
}


def text(x, y, words, size=13, fill=INK, anchor="start", weight=400):
    style = f'font-size="{size}" font-weight="{weight}" fill="{fill}" text-anchor="{anchor}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def box(x, y, width, height, fill):
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{fill}"/>'


def line(x1, y1, x2, y2, stroke, dashes="none"):
    ends = f'x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"'
    return f'<line {ends} stroke="{stroke}" stroke-dasharray="{dashes}"/>'


def results_of(report):
    loads = [load for model in report["models"].values() for load in model["workloads"].values()]
    return [result for load in loads for result in load["variants"].values()]


def best_ratio(result):
    return result["peers"][result["best_peer"]]["ratio"]


def bar(result, middle, colour, at):
    ratio = best_ratio(result)
    return [
        box(LEFT, middle - BAR / 2 + 1, at(ratio["median"]) - LEFT, BAR - 2, colour),
        line(at(ratio["min"]), middle, at(ratio["max"]), middle, INK),
        *(line(at(ratio[end]), middle - 3, at(ratio[end]), middle + 3, INK) for end in ("min", "max")),
        text(at(ratio["max"]) + 7, middle + 4.5, f"{ratio['median']:.2f}\u00d7", weight=600),
        text(WIDTH - 12, middle + 4, result["best_peer"], 11, FAINT, "end"),
    ]


def draw(report):
    variants, models = report["variants"], report["models"]
    ticks = math.ceil(2 * max(1, *(best_ratio(result)["max"] for result in results_of(report))))  # one for each 0.5
    band = max(len(variants), 2) * BAR + GAP
    bottom = TOP + sum(HEADING + len(model["workloads"]) * band for model in models.values())

    def at(ratio):
        return LEFT + (WIDTH - LEFT - RIGHT) * 2 * ratio / ticks

    title = "Speed as a multiple of the best peer's"
    method = f"Medians of interleaved rounds on {report['cores']} CPU cores"
    parts = [
        box(0, 0, WIDTH, bottom + 36, "#fff"),
        text(20, 30, title, size=17, weight=600),
        text(20, 51, f"{method}; whiskers show their range. The best peer is named on the right.", fill=FAINT),
    ]
    for index, variant in enumerate(variants):
        colour, label = SERIES[variant]
        parts += [box(LEFT + 130 * index, 69, 12, 12, colour), text(LEFT + 130 * index + 18, 80, label)]
    for ratio in (tick / 2 for tick in range(ticks + 1)):
        label, fill = ("peer", INK) if ratio == 1 else (f"{ratio:g}\u00d7", FAINT)
        parts += [
            line(at(ratio), TOP + HEADING, at(ratio), bottom, GRID),
            text(at(ratio), bottom + 18, label, 12, fill, "middle"),
        ]
    top = TOP
    for model, results in models.items():
        parts.append(text(20, top + 22, Path(model).name.removesuffix("-Instruct"), 15, weight=600))
        top += HEADING
        for name, load in results["workloads"].items():
            middle, sizes = (
                top + band / 2,
                "{streams} \u00d7 {prompt_tokens:,} in, {output_tokens} out".format_map(load),
            )
            if name in WORKLOADS:
                parts += [text(20, middle - 4, name), text(20, middle + 13, sizes, 12, FAINT)]
            else:
                parts.append(text(20, middle + 4, sizes, 12, FAINT))
            for index, variant in enumerate(variants):
                offset = (index - (len(variants) - 1) / 2) * BAR
                parts += bar(load["variants"][variant], middle + offset, SERIES[variant][0], at)
            top += band
    parts.append(line(at(1), TOP + HEADING, at(1), bottom, INK, dashes="4 3"))
    size = f'viewBox="0 0 {WIDTH} {bottom + 36}" width="{WIDTH}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img" font-family="Helvetica, Arial, sans-serif">'
    return "\n".join([opening, f"<title>{title}</title>", *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path, nargs="?", default=Path("docs/performance.svg"))
    args = parser.parse_args()
    report = json.loads(args.json.read_text())
    if not (results := results_of(report)) or not all(result["best_peer"] for result in results):
        parser.error(f"{args.json} lacks the peers' times")
    if any(result["others_cores"] > QUIET_CORES for result in results):
        print("Don't publish this: the machine was busy during the run")
    args.svg.write_text(draw(report), encoding="utf-8")


if __name__ == "__main__":
    main()
