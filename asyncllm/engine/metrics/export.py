"""Plain numbers, and how they become Prometheus samples."""

import itertools
from bisect import bisect_left
from collections.abc import Iterable, Mapping

from prometheus_client.core import Metric

Values = float | Mapping[str, float]


class Histogram:
    """Several times cheaper to add to than `prometheus_client`'s, which takes two locks."""

    def __init__(self, name: str, description: str, bounds: Iterable[float]) -> None:
        self._name, self._description = name, description
        self._bounds = [float(bound) for bound in bounds]
        self._counts = [0] * (len(self._bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def export(self, labels: dict[str, str], family: Metric | None = None) -> Metric:
        """Add its samples to `family`, or to a new one."""
        family = family or Metric(self._name, self._description, "histogram")
        totals = list(itertools.accumulate(self._counts))
        for bound, total in zip([*map(str, self._bounds), "+Inf"], totals, strict=True):
            family.add_sample(f"{self._name}_bucket", labels | {"le": bound}, total)
        family.add_sample(f"{self._name}_count", labels, totals[-1])
        family.add_sample(f"{self._name}_sum", labels, self._sum)
        return family


def fill(family: Metric, labels: dict[str, str], values: Values, label: str = "") -> Metric:
    """Add one sample, or one for each of the `values`, with its key as `label`."""
    sample = f"{family.name}_total" if family.type == "counter" else family.name
    if isinstance(values, Mapping):
        for key, value in values.items():
            family.add_sample(sample, labels | {label: key}, value)
    else:
        family.add_sample(sample, labels, values)
    return family
