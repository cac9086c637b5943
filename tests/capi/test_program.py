"""Builds program.c against the C API, runs it, and compares what it prints with Python's answers."""

import ctypes
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from pathlib import Path

import pytest

from asyncllm import LLM, SamplingParams
from asyncllm.capi.files import INCLUDE, find_library
from asyncllm.capi.status import Status
from asyncllm.config.version import installed_version
from tests.isolation import ROOT

PROGRAM = Path(__file__).with_name("program.c")
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-g", "-pthread"]
PROMPTS = ["The sea is salty because rivers carry minerals into it. " * 12, "Größe: one, two, three,"]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
STREAMED = {"stream": True, "return_token_ids": True, "stream_options": {"include_usage": True}}
ENDLESS = {"prompt": "a", "max_tokens": 3500, "n": 8, "ignore_eos": True} | STREAMED
# A C program has no virtual environment active, and need not have a locale.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name.startswith(("HOME", "HF_", "DO_NOT_TRACK"))}
ENVIRONMENT |= {"PATH": os.defpath, "ASYNCLLM_KV_GRACE_MS": "600000"}


def build(folder, source=PROGRAM, flags=None):
    if flags is None:
        flags = shlex.split(subprocess.check_output([sys.executable, "-m", "asyncllm", "c-flags"], text=True))
    subprocess.run(["cc", *STRICT, source, "-o", folder / "program", *flags], check=True)
    return folder / "program"


def run(command, model, folder, **variables):
    settings = {"model": model, "device": "cpu", "kv_store": (folder / "store").as_uri()}
    bodies = [GREEDY | STREAMED | {"prompt": prompt} for prompt in PROMPTS]
    arguments = map(json.dumps, [settings, *bodies, ENDLESS])
    return subprocess.run(
        [*command, *arguments], capture_output=True, text=True, env=ENVIRONMENT | variables, cwd=folder
    )


def check_against_python(done, model):
    printed = defaultdict(list)
    for line in done.stdout.split("\n")[:-1]:
        label, _, value = line.partition(" ")
        printed[label].append(json.loads(value))
    assert "reopened" in printed, done.stderr[-6000:]

    def tokens(events):
        return [token for event in events for choice in event["choices"] for token in choice["token_ids"]]

    with LLM(model, device="cpu") as llm:
        first, second = llm.generate(PROMPTS, SamplingParams(**GREEDY))
        (chat,) = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(temperature=0, max_tokens=8))
        assert printed["embedding"][0]["data"][0]["embedding"] == llm.embed("Hi")[0].outputs.embedding
    assert tokens(printed["first"]) == tokens(printed["reopened"][0]) == first.outputs[0].token_ids
    assert tokens(printed["second"]) == second.outputs[0].token_ids
    assert printed["chat"][0]["choices"][0]["message"] == chat.outputs[0].message
    assert printed["regex"][0]["choices"][0]["text"] == "abab"
    cached = [
        events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
        for events in (printed["first"], *printed["reopened"])
    ]
    assert cached[0] == 0
    assert cached[1] >= len(first.prompt_token_ids) - 16
    return printed


def test_with_the_installed_library_on_real_weights(real_model, tmp_path):
    done = run([build(tmp_path)], real_model, tmp_path, LANG="C.UTF-8")
    assert check_against_python(done, real_model)["version"] == [installed_version()]
    assert (done.returncode, done.stderr) == (0, "")


def build_sanitized(folder, sanitizer):
    sanitize = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", f"-I{INCLUDE}"]
    sources = [*(INCLUDE.parent / "src").glob("*.cpp")]
    options = ["-std=c++17", "-g", "-shared", "-fPIC", '-DASYNCLLM_RELEASE="0"', "-o", folder / "libasyncllm.so"]
    subprocess.run(["c++", *sanitize, *options, *sources], check=True)
    return build(folder, flags=[*sanitize, f"-L{folder}", f"-Wl,-rpath,{folder}", "-lasyncllm"])


def test_under_the_address_sanitizer(tiny_model, tmp_path):
    """Python is never finalized, so its memory is reported as leaked. None may have been allocated by our C code."""
    variables = {"ASYNCLLM_PYTHON": sys.executable, "LSAN_OPTIONS": "exitcode=0"}
    variables["ASAN_OPTIONS"] = "symbolize=0:malloc_context_size=2"  # naming all of Python's would take minutes
    done = run([build_sanitized(tmp_path, "address,undefined")], tiny_model, tmp_path, **variables)
    check_against_python(done, tiny_model)
    assert (done.returncode, "ERROR: AddressSanitizer" in done.stderr) == (0, False), done.stderr[-6000:]
    allocators = [line for line in done.stderr.splitlines() if line.lstrip().startswith("#1 ")]
    assert allocators
    assert [line for line in allocators if str(tmp_path) in line] == []


def test_under_the_thread_sanitizer(tiny_model, tmp_path):
    """It judges only our C code, as it can't see the atomics of Python, torch or the kernels."""
    variables = {"ASYNCLLM_PYTHON": sys.executable, "TSAN_OPTIONS": "ignore_noninstrumented_modules=1"}
    # The sanitizer needs addresses that a recent kernel's randomization would take.
    done = run(["setarch", "-R", build_sanitized(tmp_path, "thread")], tiny_model, tmp_path, **variables)
    check_against_python(done, tiny_model)
    assert (done.returncode, done.stderr[-6000:]) == (0, "")


@pytest.mark.parametrize("variables", [{"ASYNCLLM_PYTHON": "/no/such 'python'"}, {"PYTHONHOME": "/nowhere"}])
def test_a_python_that_cannot_start_is_an_error_and_no_exit(tmp_path, variables):
    program = build(tmp_path, ROOT / "examples/chat.c")
    done = subprocess.run([program], capture_output=True, text=True, env=ENVIRONMENT | variables)
    assert (done.returncode, "set ASYNCLLM_PYTHON" in done.stderr) == (Status.STARTUP, True)


def test_the_example_streams_an_answer(real_model, tmp_path):
    printed = subprocess.check_output([build(tmp_path, ROOT / "examples/chat.c")], text=True, env=ENVIRONMENT)
    assert "Paris" in "".join(json.loads(line)["choices"][0]["delta"]["content"] for line in printed.splitlines())


def test_a_process_that_has_its_own_python_keeps_it(tiny_model):
    library, engine, response = ctypes.CDLL(find_library()), ctypes.c_uint64(), ctypes.c_char_p()
    assert library.asyncllm_open(json.dumps({"model": tiny_model}).encode(), ctypes.byref(engine)) == Status.OK
    status = library.asyncllm_call(engine, b"/tokenize", b'{"prompt": "ab"}', None, None, ctypes.byref(response))
    assert (status, json.loads(response.value)["count"]) == (Status.OK, 2)
    library.asyncllm_free(response)
    for thread in (one for one in threading.enumerate() if one.name.startswith("asyncllm")):
        blocked = re.search(r"SigBlk:\s*(\w+)", Path(f"/proc/self/task/{thread.native_id}/status").read_text())[1]
        assert all(int(blocked, 16) >> (number - 1) & 1 for number in (signal.SIGPIPE, signal.SIGTERM))
    assert library.asyncllm_close(engine) == Status.OK


def test_the_bridge_has_the_headers_statuses():
    header = (INCLUDE / "asyncllm.h").read_text()
    assert [status for status in Status if f"ASYNCLLM_{status.name} = {status.value}" not in header] == [Status.EVENT]
