"""docs/grafana.json against what /metrics really has."""

import json
import re
from collections import defaultdict

import httpx
from prometheus_client.parser import text_string_to_metric_families

from asyncllm.server import create_app
from tests.programs import ROOT, promtool

DASHBOARD = json.loads((ROOT / "docs/grafana.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
SELECTOR = re.compile(r"([\w:]+)\{(.*?)\}")
FUNCTIONS = {"sum", "max", "rate", "histogram_quantile"}


async def exported(llm):
    """The values of each label of each metric."""
    async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(llm)), base_url="http://app") as http:
        text = (await http.get("/metrics")).text
    metrics = defaultdict(lambda: defaultdict(set))
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            for label, value in (sample.labels | {"instance": ""}).items():  # Prometheus adds that one
                metrics[sample.name][label].add(value)
    return dict(metrics)


async def test_every_query_names_only_what_is_exported(engine):
    async with engine(kv_store="mem://") as llm:
        metrics = await exported(llm)
    assert TARGETS
    for target in TARGETS:
        query = target["expr"]
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        rest = re.sub(r"by \(.*?\)|\[.*?\]", "", SELECTOR.sub("", query))
        assert set(re.findall(r"[a-z][\w:]*", rest)) <= FUNCTIONS, f"a metric without a selector in {query}"
        assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= grouped, query
        for name, matchers in SELECTOR.findall(query):
            labels = metrics[name]
            assert grouped <= labels.keys(), query
            for label, value in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                assert label in labels, query
                assert value in labels[label] | {f"${label}"}, query
    for variable in DASHBOARD["templating"]["list"][1:]:  # the first is the data source
        name, label = re.fullmatch(r"label_values\(([\w:]+), (\w+)\)", variable["query"]).groups()
        assert variable["name"] == label
        assert label in metrics[name]


def test_promtool_parses_every_query(tmp_path):
    rules = [
        {"record": f"q{i}", "expr": one["expr"].replace("$__rate_interval", "1m")} for i, one in enumerate(TARGETS)
    ]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    status, report = promtool("check", "rules", tmp_path / "rules.json")
    assert (status, f"{len(TARGETS)} rules found" in report) == (0, True), report
