"""`--profile`: where the steps' time goes. Without it, none of this runs."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from asyncllm.ops.program import Program

logger = logging.getLogger(__name__)


class Profiler:
    """The runner's thread calls `record_step`, and the event loop `record_turn`. They add to different totals."""

    def __init__(self, programs: Sequence[Program], interval_seconds: float) -> None:
        self._programs, self._interval_seconds = programs, interval_seconds
        self._kernels: Counter[str] = Counter()
        self._kernel_seconds()  # the first call switches the programs' timing on
        self._totals = dict.fromkeys(
            ("steps", "rows", "run", "sample", "sample kernel", "draft", "wait", "complete", "plan"), 0.0
        )
        self._logged = self._totals.copy()
        self._logged_at = time.monotonic()
        self._last_ended: float | None = None

    def record_step(
        self,
        rows: int,
        began: float,
        ran: float,
        sampling_kernel_seconds: float,
        following: float = 0,
        guessing: float = 0,
    ) -> None:
        """The model ran from `began` to `ran`, and the sampler from then until now.

        A draft model took `following` seconds out of the first period, and `guessing` out of the second.
        """
        totals, ended = self._totals, time.monotonic()
        totals["steps"] += 1
        totals["rows"] += rows
        totals["wait"] += began - (self._last_ended or began)
        totals["run"] += ran - began - following
        totals["sample"] += ended - ran - sampling_kernel_seconds - guessing
        totals["draft"] += following + guessing
        totals["sample kernel"] += sampling_kernel_seconds
        self._last_ended = ended
        if ended - self._logged_at > self._interval_seconds:
            recent = {name: total - self._logged[name] for name, total in totals.items()}
            _log(f"the last {ended - self._logged_at:.0f} s", recent, self._kernel_seconds())
            self._logged, self._logged_at = totals.copy(), ended

    def record_turn(self, began: float, completed: float, has_work: bool) -> None:
        """The loop took in finished steps from `began` to `completed`, and planned from then until now."""
        self._totals["complete"] += completed - began
        self._totals["plan"] += time.monotonic() - completed
        if not has_work:  # the time until the next request is not a wait for a plan
            self._last_ended = None

    def close(self) -> None:
        """Call it after the last step, and before the programs close."""
        self._kernel_seconds()
        if self._totals["steps"]:
            _log("the whole run", self._totals, dict(self._kernels))
        self._programs = ()

    def _kernel_seconds(self) -> dict[str, float]:
        recent: Counter[str] = Counter()
        for program in self._programs:
            recent.update(program.kernel_seconds())
        self._kernels.update(recent)
        return dict(recent)


def _log(period: str, totals: dict[str, float], kernels: dict[str, float]) -> None:
    steps, whole = totals["steps"], sum(totals[name] for name in ("run", "sample", "sample kernel", "draft", "wait"))
    longest_first = sorted(kernels.items(), key=lambda kernel: -kernel[1])
    lines = {f"kernel {name}": seconds for name, seconds in longest_first if seconds}
    lines["kernel sample, and its call"] = totals["sample kernel"]
    if totals["draft"]:
        lines["draft model"] = totals["draft"]
    lines["runner prepare" if kernels else "runner prepare and launch"] = totals["run"] - sum(kernels.values())
    lines["runner sample"] = totals["sample"]
    lines["runner wait for a plan"] = totals["wait"]
    if kernels:
        lines["runner idle, in all"] = whole - sum(kernels.values()) - totals["sample kernel"] - totals["draft"]
    lines["loop plan (overlaps)"] = totals["plan"]
    lines["loop take in results (overlaps)"] = totals["complete"]
    table = "".join(
        f"\n  {name:34}{1000 * seconds / steps:9.3f} ms{seconds / whole:8.1%}" for name, seconds in lines.items()
    )
    summary = f"{steps:.0f} steps, on average of {totals['rows'] / steps:.1f} rows and {1000 * whole / steps:.2f} ms"
    logger.info("Profile of %s: %s%s", period, summary, table)
