import asyncio
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

import asyncllm
from asyncllm import (
    AsyncEngineArgs,
    AsyncLLM,
    RequestOutputKind,
    SamplingParams,
    StartupError,
    TextPrompt,
    TokensPrompt,
    VLLMValidationError,
)
from tests.engine.helpers import ENDLESS, GREEDY, metric, outputs, random_prompt, run, run_all, sources, until_idle


async def test_a_vllm_program_runs_with_new_imports(real_model):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=real_model, enforce_eager=True, trust_remote_code=True))
    try:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        prompt = engine.get_tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        params = SamplingParams(max_tokens=40, temperature=0, output_kind=RequestOutputKind.DELTA)
        chunks = await outputs(engine.generate(request_id="one", prompt=prompt, sampling_params=params))
        assert "".join(chunk.outputs[0].text for chunk in chunks) == "The capital of France is Paris."
        assert [chunk.finished for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
        assert (chunks[-1].request_id, chunks[-1].prompt, chunks[-1].outputs[0].finish_reason) == (
            "one",
            prompt,
            "stop",
        )
        await engine.check_health()
        assert (engine.is_running, engine.is_stopped, engine.errored) == (True, False, False)
    finally:
        engine.shutdown()


def test_importing_the_package_loads_no_torch():
    code = "import sys; from asyncllm import AsyncEngineArgs, SamplingParams; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_exported_name_exists_and_no_other():
    assert all(getattr(asyncllm, name) for name in asyncllm.__all__)
    assert not hasattr(asyncllm, "Scheduler")


async def test_every_form_of_prompt_gives_the_same_answer(llm):
    ids = llm.tokenizer.encode("hello")
    results = await run_all(llm, ["hello", TextPrompt(prompt="hello"), TokensPrompt(prompt_token_ids=ids), ids])
    assert [result.prompt for result in results] == ["hello", "hello", None, None]
    assert len({(*result.prompt_token_ids, *result.outputs[0].token_ids) for result in results}) == 1
    assert len({result.request_id for result in results}) == 4
    assert (await run(llm, {"prompt_token_ids": ids}, prompt_text="hi")).prompt == "hi"
    cut = await run(llm, "hello", tokenization_kwargs={"truncation": True, "max_length": 2})
    assert cut.prompt_token_ids == ids[:2]


async def test_chat_runs_the_template_and_needs_no_params(tiny_model):
    messages = [{"role": "user", "content": "hi"}]
    async with AsyncLLM(tiny_model, max_model_len=48) as llm:
        last = (await outputs(llm.chat(messages)))[-1]
        assert llm.tokenizer.decode(last.prompt_token_ids) == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
        assert last.prompt_token_ids == await llm.render_chat(messages)
        assert last.outputs[0].finish_reason == "stop" or len(last.outputs[0].token_ids) == 48 - 21
        assert (await outputs(llm.chat(messages, GREEDY)))[-1].num_cached_tokens == 16
        assert (await outputs(llm.chat(messages, GREEDY, cache_salt="mine")))[-1].num_cached_tokens == 0
        assert llm.tokenizer.decode(await llm.render_chat(messages, continue_final_message=True)).endswith("hi")


@pytest.mark.parametrize(
    ("prompt", "params", "options", "parameter"),
    [
        ("", {}, {}, "prompt"),
        ([], {}, {}, "prompt"),
        ([-1], {}, {}, "prompt"),
        ([259], {}, {}, "prompt"),
        ([5] * 4096, {}, {}, "prompt"),
        ([5] * 4000, {"n": 16384}, {}, "n"),
        ("a", {"logit_bias": {259: 1}}, {}, "logit_bias"),
        ("a", {"stop_token_ids": [259]}, {}, "stop_token_ids"),
        ("a", {"logprobs": 21}, {}, "logprobs"),
        ("a", {}, {"priority": "high"}, "priority"),
        ("a", {}, {"request_id": 7}, "request_id"),
        ("a", {}, {"lora_request": object()}, "lora_request"),
    ],
)
async def test_a_bad_request_names_its_field_and_others_go_on(llm, prompt, params, options, parameter):
    other = await llm.submit("fine", GREEDY)
    with pytest.raises(VLLMValidationError) as raised:
        await run(llm, prompt, SamplingParams(**params), **options)
    assert raised.value.parameter == parameter
    assert (await outputs(other))[-1].outputs[0].finish_reason == "length"


async def test_a_request_is_cut_to_the_pool_or_refused_up_front(tiny_model):
    async with AsyncLLM(tiny_model, num_gpu_blocks_override=4) as llm:
        with pytest.raises(ValueError, match=r"65 tokens.* holds 64"):
            await llm.submit(random_prompt(65))
        with pytest.raises(ValueError, match=r"60 tokens and min_tokens is 6.* holds 64"):
            await llm.submit(random_prompt(60), SamplingParams(min_tokens=6))
        results = await run_all(llm, [random_prompt(64), random_prompt(60), random_prompt(3)], ENDLESS)
        assert [len(result.outputs[0].token_ids) for result in results] == [1, 5, 62]


@pytest.mark.parametrize(
    "bad",
    [
        {"tensor_parallel_size": 0},
        {"scheduling_policy": "lifo"},
        {"block_size": 0},
        {"max_num_seqs": -1},
        {"max_model_len": "4k"},
        {"max_logprobs": -2},
        {"seed": 0.5},
        {"gpu_memory_utilization": 92},
        {"served_model_name": [""]},
        {"kv_store": "ftp://nowhere"},
        {"kv_chunk_size": 24, "kv_store": "file:///unused"},
    ],
)
def test_a_bad_setting_fails_before_the_model_is_sought(bad, tmp_path):
    with pytest.raises(StartupError, match=next(iter(bad))):
        AsyncLLM(str(tmp_path), **bad)


async def test_settings_take_the_values_that_vllm_programs_pass(tiny_model):
    unset = dict.fromkeys(["enable_prefix_caching", "enable_chunked_prefill", "seed"])
    async with AsyncLLM(
        tiny_model, dtype=torch.float16, load_format="dummy", max_num_batched_tokens=32, **unset
    ) as llm:
        assert [(await run(llm, random_prompt(100))).num_cached_tokens for _ in range(2)] == [0, 96]


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [2, 0, 1]), ("priority", [0, 1, 2])])
async def test_priority_counts_only_under_its_policy(tiny_model, policy, order):
    finished = []

    async def note(priority):
        await run(llm, "a", priority=priority)
        finished.append(priority)

    async with AsyncLLM(tiny_model, max_num_seqs=1, scheduling_policy=policy) as llm:
        await asyncio.gather(*map(note, [2, 0, 1]))
    assert finished == order


async def test_a_slow_reader_holds_nobody_up_and_gets_one_merged_output(llm):
    params = replace(GREEDY, max_tokens=40, output_kind=RequestOutputKind.DELTA)
    unread = await llm.submit("slow", params)
    prompt = await outputs(llm.generate("slow", params))
    (merged,) = await outputs(unread)
    assert merged.finished
    assert len(merged.outputs[0].logprobs) == 40
    assert merged.outputs[0].token_ids == [token for output in prompt for token in output.outputs[0].token_ids]
    assert merged.outputs[0].text == "".join(output.outputs[0].text for output in prompt)


async def test_the_prefix_cache_can_be_reset_and_turned_off(tiny_model):
    prompt = random_prompt(40)
    async with AsyncLLM(tiny_model) as llm:
        assert [(await run(llm, prompt)).num_cached_tokens for _ in range(2)] == [0, 32]
        assert await llm.reset_prefix_cache()
        assert (await run(llm, prompt)).num_cached_tokens == 0

        stream = await llm.submit("running", ENDLESS)
        await anext(stream)
        assert not await llm.reset_prefix_cache()
        assert await llm.reset_prefix_cache(reset_running_requests=True)
        assert metric(llm, "vllm:num_preemptions_total") == 1
        assert (await run(llm, prompt)).num_cached_tokens == 0
        assert not (await anext(stream)).finished
    async with AsyncLLM(tiny_model, enable_prefix_caching=False) as llm:
        assert [(await run(llm, prompt)).num_cached_tokens for _ in range(2)] == [0, 0]


async def test_metrics_count_what_happened(tiny_model):
    name = 'a "model"\nwith {odd} marks'
    async with AsyncLLM(tiny_model, served_model_name=name, num_gpu_blocks_override=512, max_num_seqs=1) as llm:
        for _ in range(2):
            await run(llm, random_prompt(40))
        assert sources(llm) == (48, 32, 0)
        for series, value in {
            "prompt_tokens_total": 80,
            "generation_tokens_total": 16,
            "prefix_cache_queries_total": 80,
            "prefix_cache_hits_total": 32,
            "external_prefix_cache_queries_total": 0,
            "time_to_first_token_seconds_count": 2,
            "inter_token_latency_seconds_count": 14,
            "request_time_per_output_token_seconds_count": 2,
            "request_generation_tokens_sum": 16,
            "iteration_tokens_total_sum": 48 + 14,
        }.items():
            assert metric(llm, f"vllm:{series}") == value, series
        assert [metric(llm, "vllm:request_prompt_tokens_bucket", le=le) for le in ("20.0", "50.0", "+Inf")] == [0, 2, 2]
        parts = [metric(llm, f"vllm:request_{part}_time_seconds_sum") for part in ("queue", "prefill", "decode")]
        assert min(parts) > 0
        assert sum(parts) == pytest.approx(metric(llm, "vllm:e2e_request_latency_seconds_sum"))

        first, _ = [await llm.submit("a", ENDLESS, "id") for _ in range(2)]
        await anext(first)
        assert [metric(llm, f"vllm:num_requests_{state}") for state in ("running", "waiting")] == [1, 1]
        assert metric(llm, "vllm:kv_cache_usage_perc") == 1 / 512
        await llm.abort("id")
        await until_idle(llm)
        assert [metric(llm, "vllm:request_success_total", finished_reason=why) for why in ("length", "abort")] == [2, 2]

        families = {one.name: one for one in text_string_to_metric_families(generate_latest(llm.registry).decode())}
        config = families["vllm:cache_config_info"].samples[0].labels
        assert (config["model_name"], config["block_size"], config["num_gpu_blocks"]) == (name, "16", "512")
        assert metric(llm, "asyncllm_pool_misses_total", pool="scratch") > 0
        assert metric(llm, "asyncllm_replaced_kernels") == 0
