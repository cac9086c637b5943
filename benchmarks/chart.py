"""Draws the results of `benchmarks.cpu --json` as an SVG: our speed as a multiple of llama.cpp's."""

import argparse
import json
import math
from html import escape
from pathlib import Path

from benchmarks.rivals import QUIET_CORES

WIDTH, LEFT, RIGHT, TOP = 760, 170, 70, 104
BAR, GAP = 20, 16
INK, FAINT, GRID = "#1f2328", "#59636e", "#d8dee4"
SERIES = {
    "16-bit": ("#0b6bcb", "16-bit, against F16"),
    "int8": ("#e08a1e", "int8, against the faster of Q8_0 and F16"),
}


def text(x, y, words, size=13, fill=INK, anchor="start", weight=400):
    style = f'font-size="{size}" font-weight="{weight}" fill="{fill}" text-anchor="{anchor}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def box(x, y, width, height, fill):
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{fill}"/>'


def line(x1, y1, x2, y2, stroke, dashes="none"):
    ends = f'x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"'
    return f'<line {ends} stroke="{stroke}" stroke-dasharray="{dashes}"/>'


def draw(report):
    loads = report["workloads"]
    variants = list(next(iter(loads.values()))["variants"])
    highest = max(result["ratio"]["max"] for load in loads.values() for result in load["variants"].values())
    ticks = math.ceil(2 * max(highest, 1))  # one tick for each 0.5 of the ratio
    band = max(len(variants), 2) * BAR + GAP
    bottom = TOP + len(loads) * band

    def at(ratio):
        return LEFT + (WIDTH - LEFT - RIGHT) * 2 * ratio / ticks

    title = "Speed as a multiple of llama.cpp's"
    method = f"Medians of {report['rounds']} interleaved rounds; whiskers show their range."
    parts = [
        box(0, 0, WIDTH, bottom + 36, "#fff"),
        text(20, 30, title, size=17, weight=600),
        text(20, 51, f"{Path(report['model']).name} on {report['cores']} CPU cores. {method}", fill=FAINT),
    ]
    for index, variant in enumerate(variants):
        colour, label = SERIES[variant]
        parts += [box(LEFT + 180 * index, 73, 12, 12, colour), text(LEFT + 180 * index + 18, 84, label)]
    for ratio in (tick / 2 for tick in range(ticks + 1)):
        label, fill = ("llama.cpp", INK) if ratio == 1 else (f"{ratio:g}\u00d7", FAINT)
        parts += [
            line(at(ratio), TOP, at(ratio), bottom, GRID),
            text(at(ratio), bottom + 18, label, 12, fill, "middle"),
        ]
    for row, (name, load) in enumerate(loads.items()):
        top = TOP + row * band + GAP / 2
        sizes = "{streams} \u00d7 {prompt_tokens:,} in, {output_tokens} out".format_map(load)
        parts += [text(20, top + 16, name, 14, weight=600), text(20, top + 33, sizes, 12, FAINT)]
        for index, variant in enumerate(variants):
            ratio, middle = load["variants"][variant]["ratio"], top + band / 2 - GAP / 2
            middle += (index - (len(variants) - 1) / 2) * BAR
            parts += [
                box(LEFT, middle - BAR / 2 + 1, at(ratio["median"]) - LEFT, BAR - 2, SERIES[variant][0]),
                line(at(ratio["min"]), middle, at(ratio["max"]), middle, INK),
                *(line(at(ratio[end]), middle - 3, at(ratio[end]), middle + 3, INK) for end in ("min", "max")),
                text(at(ratio["max"]) + 7, middle + 4.5, f"{ratio['median']:.2f}\u00d7", weight=600),
            ]
    parts.append(line(at(1), TOP, at(1), bottom, INK, dashes="4 3"))
    size = f'viewBox="0 0 {WIDTH} {bottom + 36}" width="{WIDTH}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img" font-family="Helvetica, Arial, sans-serif">'
    return "\n".join([opening, f"<title>{title}</title>", *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path, nargs="?", default=Path("docs/performance.svg"))
    args = parser.parse_args()
    report = json.loads(args.json.read_text())
    if not any(load["peer_settings"] for load in report["workloads"].values()):
        parser.error(f"{args.json} has no times of llama.cpp")
    if noisy := [name for name, load in report["workloads"].items() if load["others_cores"] > QUIET_CORES]:
        print(f"Don't publish this: the machine was busy during {', '.join(noisy)}")
    args.svg.write_text(draw(report), encoding="utf-8")


if __name__ == "__main__":
    main()
