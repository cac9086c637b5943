"""What the metrics are called, and what they count."""

import asyncio
from dataclasses import replace

import pytest
from prometheus_client import generate_latest

from asyncllm import AsyncLLM
from asyncllm.engine.offload.load import ChunkLoad
from asyncllm.mocks import MockLmcacheServer
from tests.engine.helpers import ENDLESS, GREEDY, PROMPT, SEEDED, gated, metric, random_prompt, run, run_all, until
from tests.engine.metrics.scrapes import labels_of, scrape
from tests.programs import ROOT, promtool

FIRST_TOKEN = ".001 .005 .01 .02 .04 .06 .08 .1 .25 .5 .75 1 2.5 5 7.5 10 20 40 80 160 640 2560"
PER_TOKEN = ".01 .025 .05 .075 .1 .15 .2 .3 .4 .5 .75 1 2.5 5 7.5 10 20 40 80"
PER_REQUEST = ".3 .5 .8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960 1920 7680"
LENGTHS = "1 2 5 10 20 50 100 200 500 1000 2000"
# As in vLLM 0.33.
BUCKETS = {
    "time_to_first_token_seconds": FIRST_TOKEN,
    "inter_token_latency_seconds": PER_TOKEN,
    "request_time_per_output_token_seconds": PER_TOKEN,
    "e2e_request_latency_seconds": PER_REQUEST,
    **{f"request_{stage}_time_seconds": PER_REQUEST for stage in ("queue", "inference", "prefill", "decode")},
    **{f"request_{what}_tokens": LENGTHS for what in ("prompt", "generation", "params_max", "prefill_kv_computed")},
    "request_max_num_generation_tokens": LENGTHS,
    "request_params_n": "1 2 5 10 20",
    "iteration_tokens_total": "1 8 16 32 64 128 256 512 1024 2048 4096 8192 16384",
}
PLAIN = """num_requests_running num_requests_waiting kv_cache_usage_perc prompt_tokens_total generation_tokens_total
num_preemptions_total prefix_cache_queries_total prefix_cache_hits_total external_prefix_cache_queries_total
external_prefix_cache_hits_total prompt_tokens_cached_total spec_decode_num_drafts_total
spec_decode_num_draft_tokens_total spec_decode_num_accepted_tokens_total"""
LABELLED = {
    "request_success_total": ("finished_reason", "stop length abort error"),
    "prompt_tokens_by_source_total": ("source", "local_compute local_cache_hit external_kv_transfer"),
    "num_requests_waiting_by_reason": ("reason", "capacity deferred"),
    "spec_decode_num_accepted_tokens_per_pos_total": ("position", "0"),
}


def load(llm):
    """Running, of those loading, waiting for room, waiting for a slot."""
    waiting = [metric(llm, "vllm:num_requests_waiting_by_reason", reason=one) for one in ("capacity", "deferred")]
    assert sum(waiting) == metric(llm, "vllm:num_requests_waiting")
    return metric(llm, "vllm:num_requests_running"), metric(llm, "asyncllm_num_requests_loading"), *waiting


def adapters_in_use(llm):
    (labels,) = labels_of(llm, "vllm:lora_requests_info")
    return labels["running_lora_adapters"], labels["waiting_lora_adapters"]


def totals(llm, histogram):
    return metric(llm, f"vllm:{histogram}_count"), metric(llm, f"vllm:{histogram}_sum")


async def test_a_new_engine_has_vllms_names_labels_and_buckets_all_at_zero(engine):
    async with engine(enable_lora=True, max_loras=3) as llm:
        for name in PLAIN.split():
            assert metric(llm, f"vllm:{name}") == 0, name
        for name, (label, values) in LABELLED.items():
            assert {metric(llm, f"vllm:{name}", **{label: value}) for value in values.split()} == {0}, name
        for name, bounds in BUCKETS.items():
            found = [labels["le"] for labels in labels_of(llm, f"vllm:{name}_bucket")]
            assert (found, totals(llm, name)) == ([*(str(float(one)) for one in bounds.split()), "+Inf"], (0, 0)), name
        (config,) = labels_of(llm, "vllm:cache_config_info")
        assert (config["block_size"], int(config["num_gpu_blocks"])) == ("16", llm._core.scheduler.blocks.num_blocks)
        idle = {"max_lora": "3", "running_lora_adapters": "", "waiting_lora_adapters": ""}
        assert labels_of(llm, "vllm:lora_requests_info") == [idle]


async def test_promtool_objects_only_to_vllms_names(engine):
    async with engine(enable_lora=True, served_model_name=['a "b"\\\né']) as llm:
        await run(llm, PROMPT)
        status, report = promtool("check", "metrics", text=generate_latest(llm.registry).decode())
    assert status == 3  # it parsed, and has remarks
    assert [line for line in report.splitlines() if line and not line.startswith("vllm:")] == []


async def test_the_manual_has_every_metric_that_is_ours(engine):
    manual = (ROOT / "docs/monitoring.md").read_text()
    async with engine() as llm:
        ours = [one for one in llm.registry.collect() if not one.name.startswith("vllm:")]
    names = [one.name + "_total" * (one.type == "counter") for one in ours]
    assert names
    assert [name for name in names if f"`{name}`" not in manual] == []


async def test_traffic_adds_no_series(engine, adapters):
    async with engine(enable_lora=True, speculation=False) as llm:
        before = scrape(llm).keys()
        for index, adapter in enumerate([None, *adapters]):
            prompt = {"prompt_token_ids": PROMPT, "cache_salt": f"salt{index}"}
            await run(llm, prompt, request_id=f"id{index}", lora_request=adapter)
        assert scrape(llm).keys() == before


async def test_histograms_count_answers_or_requests(tiny_model):
    async with AsyncLLM(tiny_model, speculation=False) as llm:
        await run(llm, PROMPT, replace(SEEDED, n=3))
        assert totals(llm, "request_params_n") == (1, 3)
        assert totals(llm, "request_max_num_generation_tokens") == (1, 8)
        assert totals(llm, "request_params_max_tokens") == totals(llm, "request_generation_tokens") == (3, 24)
        assert totals(llm, "request_prompt_tokens") == (3, 300)
        assert totals(llm, "request_prefill_kv_computed_tokens") == (3, 108)  # the second and third share six blocks
        gaps, seconds = totals(llm, "inter_token_latency_seconds")
        assert (gaps, seconds) == (21, pytest.approx(totals(llm, "request_decode_time_seconds")[1]))
        assert totals(llm, "request_time_per_output_token_seconds") == (3, pytest.approx(seconds / 7))


async def test_the_tokens_of_one_step_have_no_gap_between_them(tiny_model):
    async with AsyncLLM(tiny_model) as llm:
        stream = await llm.submit(PROMPT)
        (answer,) = stream._request.answers
        for now in (1.0, 1.0, 3.0, 3.0, 3.0, 4.0):
            llm._core._metrics.record_token(answer, now)
            answer.first_token_at, answer.last_token_at = 1.0, now
        assert (metric(llm, "vllm:generation_tokens_total"), metric(llm, "vllm:prompt_tokens_total")) == (6, 100)
        assert totals(llm, "inter_token_latency_seconds") == (2, 3)


async def test_drafts_are_counted_by_position(tiny_model):
    async with AsyncLLM(tiny_model) as llm:
        for drafted, accepted in ((3, 2), (4, 0), (1, 1)):
            llm._core._metrics.record_draft(drafted, accepted)
        name = "vllm:spec_decode_num_{}_total".format
        assert [metric(llm, name(one)) for one in ("drafts", "draft_tokens", "accepted_tokens")] == [3, 8, 3]
        places = [metric(llm, name("accepted_tokens_per_pos"), position=str(at)) for at in range(5)]
        assert places == [2, 1, 0, 0, None]


@pytest.mark.usefixtures("certain_hits")
async def test_gauges_follow_requests_that_are_aborted_in_each_state(engine, mock_server, adapters):
    first, second = adapters
    async with engine(enable_lora=True, max_loras=1, max_num_seqs=2) as llm:
        await run(llm, random_prompt(5), lora_request=first)
        await llm.add_lora(second)
        assert (load(llm), adapters_in_use(llm)) == ((0, 0, 0, 0), ("", ""))
        mock_server.inject("stall")
        with gated(llm._core._executor.runner._sampler, "sample"):
            await llm.submit(random_prompt(5), ENDLESS, "running", lora_request=first)
            await llm.submit(PROMPT, ENDLESS, "loading")
            await llm.submit(random_prompt(5), ENDLESS, "queued")
            await llm.submit(random_prompt(5), ENDLESS, "deferred", lora_request=second)
            await until(lambda: load(llm) == (2, 1, 1, 1))
            assert metric(llm, "vllm:kv_cache_usage_perc") == 8 / llm._core.scheduler.blocks.num_blocks
            assert adapters_in_use(llm) == (first.lora_name, second.lora_name)
            for request_id, left, names in (
                ("deferred", (2, 1, 1, 0), (first.lora_name, "")),
                ("queued", (2, 1, 0, 0), (first.lora_name, "")),
                ("loading", (1, 0, 0, 0), (first.lora_name, "")),
                ("running", (0, 0, 0, 0), ("", "")),
            ):
                await llm.abort(request_id)
                assert (load(llm), adapters_in_use(llm)) == (left, names), request_id
        await until(lambda: metric(llm, "vllm:kv_cache_usage_perc") == 0)
        assert metric(llm, "vllm:request_success_total", finished_reason="abort") == 4


@pytest.mark.usefixtures("certain_hits")
async def test_an_answer_tells_what_each_tier_supplied(engine, mock_server):
    with MockLmcacheServer() as near:
        async with engine(kv_store=near.url) as llm:
            await llm.prefetch(PROMPT[:64])
        async with engine() as llm:
            await llm.prefetch(PROMPT)
        async with engine(kv_store=[near.url, mock_server.url]) as llm:
            await run(llm, PROMPT[:17], replace(GREEDY, max_tokens=1))
            result = await run(llm, PROMPT)
        assert result.cached_tokens_by_tier == {"local": 16, near.url: 48, mock_server.url: 32}
        assert result.num_cached_tokens == 96


@pytest.mark.usefixtures("certain_hits")
async def test_a_chunk_that_lands_beyond_the_steps_counts_only_if_they_get_there(engine, mock_server, monkeypatch):
    async with engine() as llm:
        await llm.prefetch(PROMPT)
    mock_server.evict(next(iter(mock_server.chunks)))
    landed, settle = [], ChunkLoad._settle
    monkeypatch.setattr(ChunkLoad, "_settle", lambda *args: landed.append(settle(*args)))
    async with engine() as llm:
        with gated(llm._core._executor.runner._sampler, "sample"):
            stream = await llm.submit(PROMPT, GREEDY, "cut")
            await until(lambda: len(landed) == 5)
            await llm.abort("cut")
            result = await anext(stream)
        assert (result.num_cached_tokens, result.cached_tokens_by_tier) == (0, {"local": 0})


@pytest.mark.usefixtures("certain_hits")
async def test_resuming_from_the_store_adds_to_no_tier(engine, mock_server):
    async with engine() as llm:
        await llm.prefetch(PROMPT)
    async with engine() as llm:
        running = asyncio.create_task(run_all(llm, [PROMPT], replace(GREEDY, max_tokens=400)))
        await until(lambda: metric(llm, "vllm:generation_tokens_total"))
        assert await llm.reset_prefix_cache(reset_running_requests=True)
        (result,) = await running
        assert metric(llm, "asyncllm_kv_store_hit_tokens_total", tier=mock_server.url) >= 2 * 96
    assert result.cached_tokens_by_tier == {"local": 0, mock_server.url: 96}


async def test_a_speculating_engine_counts_each_token_once(tiny_model):
    async with AsyncLLM(tiny_model, device="cpu") as llm:
        await run(llm, [7] * 20, replace(GREEDY, max_tokens=60, logit_bias={7: 100}))
        accepted = metric(llm, "vllm:spec_decode_num_accepted_tokens_total")
        assert 0 < accepted <= metric(llm, "vllm:spec_decode_num_draft_tokens_total")
        assert (metric(llm, "vllm:generation_tokens_total"), totals(llm, "request_generation_tokens")) == (60, (1, 60))
        assert totals(llm, "inter_token_latency_seconds")[0] == 59 - accepted
