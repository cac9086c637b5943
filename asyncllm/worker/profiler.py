"""`--profile`: where the steps' time goes. Without it, none of this runs."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from asyncllm.ops.program import Program

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 10.0


class Profile:
    """The runner's thread calls `stepped`, and the loop's `turned`. Neither writes what the other adds to."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self._programs = programs
        self._kernels: Counter[str] = Counter()
        self._kernel_seconds()  # switches their timing on
        self._totals = dict.fromkeys(("steps", "rows", "run", "sample", "draw", "wait", "land", "plan"), 0.0)
        self._logged = self._totals.copy()
        self._logged_at = time.monotonic()
        self._last_ended: float | None = None

    def stepped(self, rows: int, began: float, ran: float, drawing: float) -> None:
        totals, ended = self._totals, time.monotonic()
        totals["steps"] += 1
        totals["rows"] += rows
        totals["wait"] += began - (self._last_ended or began)
        totals["run"] += ran - began
        totals["sample"] += ended - ran - drawing
        totals["draw"] += drawing
        self._last_ended = ended
        if ended - self._logged_at > INTERVAL_SECONDS:
            recent = {name: total - self._logged[name] for name, total in totals.items()}
            _log(f"the last {ended - self._logged_at:.0f} s", recent, self._kernel_seconds())
            self._logged, self._logged_at = totals.copy(), ended

    def turned(self, began: float, landed: float, has_work: bool) -> None:
        self._totals["land"] += landed - began
        self._totals["plan"] += time.monotonic() - landed
        if not has_work:
            self._last_ended = None

    def close(self) -> None:
        """After the last step, and before the programs close."""
        self._kernel_seconds()
        if self._totals["steps"]:
            _log("the whole run", self._totals, dict(self._kernels))

    def _kernel_seconds(self) -> dict[str, float]:
        recent: Counter[str] = Counter()
        for program in self._programs:
            recent.update(program.kernel_seconds())
        self._kernels.update(recent)
        return dict(recent)


def _log(period: str, totals: dict[str, float], kernels: dict[str, float]) -> None:
    steps, whole = totals["steps"], totals["run"] + totals["sample"] + totals["draw"] + totals["wait"]
    longest_first = sorted(kernels.items(), key=lambda kernel: -kernel[1])
    lines = {f"kernel {name}": seconds for name, seconds in longest_first if seconds}
    lines["kernel draw, and its call"] = totals["draw"]
    lines["runner prepare" if kernels else "runner prepare and launch"] = totals["run"] - sum(kernels.values())
    lines["runner sample"] = totals["sample"]
    lines["runner wait for a plan"] = totals["wait"]
    if kernels:
        lines["runner idle, in all"] = whole - sum(kernels.values()) - totals["draw"]
    lines["loop plan (overlaps)"] = totals["plan"]
    lines["loop land, detokenize (overlaps)"] = totals["land"]
    table = "".join(
        f"\n  {name:34}{1000 * seconds / steps:9.3f} ms{seconds / whole:8.1%}" for name, seconds in lines.items()
    )
    summary = f"{steps:.0f} steps, on average of {totals['rows'] / steps:.1f} rows and {1000 * whole / steps:.2f} ms"
    logger.info("Profile of %s: %s%s", period, summary, table)
