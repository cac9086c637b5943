"""What a long-lived server holds: memory, descriptors, threads and gauges."""

from collections import Counter
from statistics import median
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

WARM_UP = 0.25  # of the run
MOST_GROWTH = 0.05
# Pools of connections and of threads fill on demand, up to a bound. A leak soon passes this.
SPARE = 8
IDLE_GAUGES = [
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "asyncllm_num_requests_loading",
    "asyncllm_kv_store_queued_bytes",
]


class Vitals(NamedTuple):
    mebibytes: float
    descriptors: int
    threads: int

    @classmethod
    def of(cls, process):
        return cls(round(process.memory_info().rss / 2**20, 1), process.num_fds(), process.num_threads())


def ends(samples):
    """The medians just after the warm-up, and at the end."""
    warm, window = int(len(samples) * WARM_UP), max(len(samples) // 20, 1)
    windows = samples[warm : warm + window], samples[-window:]
    return [Vitals(*map(median, zip(*window, strict=True))) for window in windows]


def growth(samples):
    first, last = ends(samples)
    most = Vitals(first.mebibytes * (1 + MOST_GROWTH), first.descriptors + SPARE, first.threads + SPARE)
    rows = zip(Vitals._fields, first, last, most, strict=True)
    return [f"the server grew from {before:g} to {after:g} {name}" for name, before, after, top in rows if after > top]


async def scrape(http, url):
    """Sums by name, and by name and one label's value, as in `totals[name, "lm"]` for a tier's scheme."""
    totals = Counter()
    for family in text_string_to_metric_families((await http.get(f"{url}/metrics")).text):
        for sample in family.samples:
            totals[sample.name] += sample.value
            for value in sample.labels.values():
                totals[sample.name, value.partition("://")[0]] += sample.value
    return totals


async def busy_gauges(http, url):
    totals = await scrape(http, url)
    assert set(IDLE_GAUGES) <= set(totals)
    gauges = {name: totals[name] for name in IDLE_GAUGES} | (await http.get(f"{url}/load")).json()
    return {name: value for name, value in gauges.items() if value}
