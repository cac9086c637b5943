"""Reading a whole scrape, as Prometheus would."""

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families


def scrape(llm):
    """Each series' value, by its name and labels."""
    families = text_string_to_metric_families(generate_latest(llm.registry).decode())
    samples = [sample for family in families for sample in family.samples]
    series = {(sample.name, frozenset(sample.labels.items())): sample.value for sample in samples}
    assert len(series) == len(samples), "a series is repeated"
    return series


def labels_of(llm, name):
    return [dict(labels) for one, labels in scrape(llm) if one == name]
