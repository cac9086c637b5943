"""The blocking `LLM`."""

import asyncio
import gc
import io
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from tqdm import tqdm

from asyncllm import LLM, EngineDeadError, RequestOutputKind, SamplingParams, StartupError, VLLMValidationError
from tests.engine.helpers import metric
from tests.oracle import random_prompt, run_together

PROMPTS = [random_prompt(seed, length) for seed, length in enumerate([300, 2, 40, 1, 77])]
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=4000, ignore_eos=True, n=32)


@pytest.fixture
def llm(tiny_model):
    with LLM(tiny_model, device="cpu") as llm:
        yield llm


@pytest.fixture(scope="module")
def answers(tiny_model):
    return tokens(run_together(tiny_model, PROMPTS, {"device": "cpu"}))


def tokens(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def is_idle(llm):
    return metric(llm._llm, "vllm:num_requests_running") + metric(llm._llm, "vllm:num_requests_waiting") == 0


def once_generating(llm, action):
    """A progress bar that calls `action` once, when the engine has begun to generate."""
    actions = [action]

    class Bar(tqdm):
        def update(self, _):
            if actions and metric(llm._llm, "vllm:generation_tokens_total"):
                actions.pop()()

    return partial(Bar, disable=True)


def test_outputs_come_whole_and_in_order_with_a_bar(llm, answers):
    each = [
        SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
        for n in (8, 1, 5, 2, 3)
    ]
    outputs = llm.generate(PROMPTS, each, use_tqdm=partial(tqdm, file=(shown := io.StringIO())))
    assert tokens(outputs) == [answer[: params.max_tokens] for answer, params in zip(answers, each, strict=True)]
    assert "5/5" in shown.getvalue()


def test_one_input_or_none_gives_a_list_too(llm, answers, capsys):
    for prompt in (PROMPTS[2], {"prompt_token_ids": PROMPTS[2]}):
        assert tokens(llm.generate(prompt, GREEDY, use_tqdm=False)) == answers[2:3]
    assert [output.prompt for output in llm.generate("ab", use_tqdm=False)] == ["ab"]
    assert llm.generate([], use_tqdm=False) == llm.embed([], use_tqdm=False) == []
    assert capsys.readouterr().err == ""


def test_a_chat_is_one_conversation_or_several(llm):
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "Why?")]
    several = llm.chat(chats, GREEDY)
    assert tokens(several) == tokens([llm.chat(chat, GREEDY)[0] for chat in chats])
    rendered = llm.get_tokenizer().apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    assert [output.prompt for output in several] == rendered
    assert several[1].outputs[0].message == {"role": "assistant", "content": several[1].outputs[0].text}


def test_the_engines_seed_repeats_samples_though_long_prompts_are_tokenized_on_threads(tiny_model):
    def sample():
        with LLM(tiny_model, device="cpu", seed=3) as llm:
            return tokens(llm.generate(["a" * 3000, "a" * 600, "a", "a"] * 4, SamplingParams(ignore_eos=True)))

    first = sample()
    assert first == sample()
    assert first[2] != first[3]


def test_threads_share_the_engine(llm, answers):
    with ThreadPoolExecutor(5) as threads:
        assert [*threads.map(lambda _: tokens(llm.generate(PROMPTS, GREEDY)), range(10))] == [answers] * 10


async def test_it_works_inside_a_running_event_loop(tiny_model, answers):
    asyncio.get_running_loop()
    with LLM(tiny_model, device="cpu") as llm:
        assert tokens(llm.generate(PROMPTS, GREEDY)) == answers


def test_a_bad_input_is_named_and_aborts_the_others(llm, answers):
    with pytest.raises(VLLMValidationError, match="prompt is empty") as caught:
        llm.generate(["a", "b", ""], ENDLESS)
    assert "input 2 of 3" in caught.value.__notes__[0]
    assert is_idle(llm)
    for bad in ([GREEDY], {"max_tokens": 3}):
        with pytest.raises(VLLMValidationError, match="sampling_params"):
            llm.generate(PROMPTS, bad)
    assert tokens(llm.generate(PROMPTS, GREEDY)) == answers


def test_ctrl_c_aborts_the_call_and_leaves_the_engine_usable(llm, answers, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores SIGINT
    request.addfinalizer(partial(signal.signal, signal.SIGINT, inherited))
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS[1:], ENDLESS, use_tqdm=once_generating(llm, lambda: signal.raise_signal(signal.SIGINT)))
    assert is_idle(llm)
    assert metric(llm._llm, "vllm:request_success_total", finished_reason="abort") == 4 * 32
    assert tokens(llm.generate(PROMPTS, GREEDY)) == answers


def test_a_shutdown_fails_open_and_later_calls(llm):
    with pytest.raises(EngineDeadError, match="shut down"):
        llm.generate("a", ENDLESS, use_tqdm=once_generating(llm, llm.shutdown))
    with pytest.raises(EngineDeadError, match="shut down"):
        llm.embed("a")


def test_an_llm_that_is_dropped_ends_its_threads(tiny_model):
    llm = LLM(tiny_model, device="cpu")
    llm.generate("a", use_tqdm=False)
    del llm
    gc.collect()
    assert [thread for thread in threading.enumerate() if thread.name.startswith("asyncllm")] == []


def test_vllms_own_arguments_are_accepted_where_they_change_nothing(tiny_model):
    LLM(
        tiny_model, runner="generate", task="embed", tokenizer_mode="auto", swap_space=4, trust_remote_code=True
    ).shutdown()
    with pytest.raises(StartupError, match="convert must be one of"):
        LLM(tiny_model, convert="reward")


SCRIPT = """
import atexit, os, sys, threading
from asyncllm import LLM, EngineDeadError

llm = LLM(sys.argv[1], device="cpu", kv_store=sys.argv[2])
if (child := os.fork()) == 0:
    try:
        llm.generate("a")
    except EngineDeadError as error:
        print(error, flush=True)
    os._exit(0)
os.waitpid(child, 0)
print(llm.generate("a" * 1001)[0].num_cached_tokens)
atexit.register(lambda: print("At exit:", *threading.enumerate(), file=sys.stderr))
"""


@pytest.mark.usefixtures("certain_hits")
def test_a_script_that_just_ends_has_flushed_its_store_and_a_fork_is_refused(tiny_model, tmp_path):
    command = [sys.executable, "-c", SCRIPT, tiny_model, tmp_path.as_uri()]
    runs = [subprocess.run(command, capture_output=True, text=True, env=os.environ, check=True) for _ in range(2)]
    assert [run.stdout.split()[-1] for run in runs] == ["0", "992"]
    assert "can't be used in a fork" in runs[0].stdout
    assert "Traceback" not in runs[0].stderr
    # Python has stopped its thread pools by then, so an engine that was still open could not finish its writes.
    assert "asyncllm-loop" not in runs[0].stderr.split("At exit:")[1]
