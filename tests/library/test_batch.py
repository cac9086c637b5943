"""`asyncllm run-batch`."""

import json
import random
import signal
import subprocess
import sys
from contextlib import closing, suppress

import pytest
from typer.testing import CliRunner

from asyncllm import LLM, SamplingParams
from asyncllm.batch import lines
from asyncllm.batch.output import Output
from asyncllm.cli.main import app
from asyncllm.worker.runner import Runner

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


def request(custom_id, url="/v1/completions", **body):
    body = body or GREEDY | {"prompt": f"Größe\u2028{custom_id}"}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def read_records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def texts(records):
    return {one["custom_id"]: one["response"]["body"]["choices"][0]["text"] for one in records}


class Job:
    def __init__(self, model, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.arguments = ["run-batch", "-i", str(self.input), "-o", str(self.output), "--model", model]
        self.arguments += ["--device", "cpu", "--served-model-name", "tiny"]

    def run(self, requests=None, *flags, code=0):
        if requests is not None:
            self.input.write_bytes(requests if isinstance(requests, bytes) else "\n".join(requests).encode())
        self.result = CliRunner().invoke(app, [*self.arguments, *flags], catch_exceptions=False)
        assert self.result.exit_code == code, self.result.output
        return read_records(self.output) if code == 0 else self.result.stderr


@pytest.fixture
def job(tiny_model, tmp_path):
    return Job(tiny_model, tmp_path)


def test_each_route_gives_its_own_response(job, tiny_model):
    chat = [{"role": "user", "content": "Hi"}]
    records = job.run(
        [
            request("chat", "/v1/chat/completions", model="tiny", messages=chat, **GREEDY),
            request(7, prompt="Hi", **GREEDY),
            request("vector", "/v1/embeddings", input="Hi"),
            request("response", "/v1/responses", input="Hi", max_output_tokens=3),
        ]
    )
    assert [(one["response"]["status_code"], one["error"]) for one in records] == [(200, None)] * 4
    bodies = {one["custom_id"]: one["response"]["body"] for one in records}
    with LLM(tiny_model, device="cpu") as llm:
        params = SamplingParams(**GREEDY)
        assert bodies["chat"]["choices"][0]["message"] == llm.chat(chat, params)[0].outputs[0].message
        assert bodies[7]["choices"][0]["text"] == llm.generate("Hi", params)[0].outputs[0].text
        assert bodies["vector"]["data"][0]["embedding"] == llm.embed("Hi")[0].outputs.embedding
    assert bodies["response"]["usage"]["output_tokens"] == 3
    assert "4/4" in job.result.stderr


def test_a_bad_line_gets_an_error_with_its_number_and_the_rest_go_on(job, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 5000)
    bad = {
        "{not json": "JSON object",
        "[1]": "JSON object",
        '{"custom_id": "no url", "body": {}}': "`url`",
        request("admin", "/reset_prefix_cache"): "url must be one of",
        request("get").replace("POST", "GET"): "method must be POST",
        request("stream", prompt="a", stream=True): "can't stream",
        request("first"): "also that of line 1",
        request("long", prompt="a" * 12000): "over 5000 characters",
        request("deep", prompt="a").replace('"a"', "[" * 2000 + "]" * 2000): "JSON object",
        request("model", prompt="a", model="gpt"): "does not exist",
        request("empty", prompt=""): "prompt is empty",
        request("latin", prompt="\udce9"): "not UTF-8",
    }
    records = job.run("\n".join([request("first"), "", *bad, request("last")]).encode(errors="surrogateescape"))
    errors = {one["error"]["line"]: one["error"]["message"] for one in records if one["error"]}
    assert sorted(errors) == [*range(3, 3 + len(bad))]
    assert all(wanted in errors[number] for number, wanted in enumerate(bad.values(), 3)), errors
    assert texts(one for one in records if not one["error"]).keys() == {"first", "last"}
    assert {one["custom_id"] for one in records} >= {"no url", "admin", "empty"}
    assert job.run() == records


@pytest.mark.parametrize(
    "save", [lambda text: "\ufeff" + text.replace("\n", "\r\n"), lambda text: text.replace("\n", " \r\r")]
)
def test_a_file_from_another_system_gives_the_same_answers(job, save):
    clean = "\n".join(map(request, "abc")) + "\n"
    wanted = texts(job.run(clean.encode()))
    job.output.unlink()
    assert texts(job.run(save(clean).encode())) == wanted


def test_half_of_an_emoji_is_read_as_the_server_reads_it(job):
    half = json.dumps(json.loads(request("cut \ud83d")))
    records = job.run([half, request("cut \ufffd")])
    assert texts(records)["cut \ud83d"] == texts(records)["cut \ufffd"]
    assert job.run() == records


def test_a_model_that_does_not_load_leaves_no_record_in_the_way(job):
    job.input.write_text(f"{request('a')}\nnot json\n")
    typo = CliRunner().invoke(app, [*job.arguments[:5], "--model", "/no/such/model"])
    assert (typo.exit_code, len(job.run())) == (1, 2)


def test_a_file_of_the_wrong_kind_is_named(job):
    assert "can't read" in job.run(code=1)
    assert "save it as UTF-8" in job.run(request("a").encode("utf-16"), code=1)
    assert "has no requests" in job.run(b"\n", code=1)
    assert not job.output.exists()
    assert "line 1 is not run" in job.run(json.dumps([json.loads(request("a"))], indent=1).encode(), code=1)


def test_shared_prefixes_are_computed_once_though_the_pool_holds_few_of_them(job):
    prompts = [f"{'system ' * 40}{letter * 400} {question}" for letter in "abcdefgh" for question in range(4)]
    random.Random(0).shuffle(prompts)
    requests = [request(index, prompt=prompt, max_tokens=1) for index, prompt in enumerate(prompts)]
    records = job.run(requests, "--num-gpu-blocks-override", "80", "--max-num-seqs", "2")
    usages = [one["response"]["body"]["usage"] for one in records]
    computed = sum(one["prompt_tokens"] - one["prompt_tokens_details"]["cached_tokens"] for one in usages)
    assert computed <= 280 + 8 * 400 + 32 * 18


@pytest.mark.parametrize("cut", [0, 5, 60, -1])
def test_a_record_that_was_cut_short_is_written_again(job, cut):
    wanted = texts(job.run([*map(request, "abc")]))
    first, second, _ = job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(first + second[:cut])
    records = job.run()
    assert (len(records), texts(records)) == (3, wanted)
    assert job.output.read_bytes().startswith(first)


def test_an_output_that_is_not_this_jobs_is_left_as_it_is(job):
    job.run([*map(request, "ab")])
    own = job.output.read_bytes()
    for content, requests, message in [
        (own, "ac", "does not answer the input's line 2"),
        (own + own, "ab", "its line 3 does not answer"),
        (b"My notes", "ab", "is no record of a batch job"),
        (job.input.read_bytes(), "ab", "is no record of a batch job"),
    ]:
        job.output.write_bytes(content)
        assert message in job.run([*map(request, requests)], code=1)
        assert job.output.read_bytes() == content
    with closing(Output(job.output)):
        assert "another run is writing" in job.run(code=1)


def test_lines_that_a_dead_engine_did_not_answer_are_left_for_the_next_run(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "launch", lambda *_: 1 / 0)
        assert "the engine has failed" in job.run([*map(request, "abc")], code=1)
    assert texts(job.run()).keys() == set("abc")


def run_until(job, records, stop=None):
    """Returns its exit code."""
    process = subprocess.Popen([sys.executable, "-m", "asyncllm", *job.arguments])
    try:
        while process.poll() is None:
            written = job.output.read_bytes().count(b"\n") if job.output.exists() else 0
            if written >= records and stop:
                process.send_signal(stop)
                process.wait()
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        return process.returncode
    finally:
        process.kill()
        process.wait()


def test_20000_lines_killed_twice_and_stopped_once_are_each_answered_once(job):
    body = {"max_tokens": 2, "return_token_ids": True}
    job.input.write_text(
        "".join(request(index, prompt=[3 + index // 256, 3 + index % 256], **body) + "\n" for index in range(20_000))
    )
    stops = [(3000, signal.SIGKILL), (8000, signal.SIGKILL), (12_000, signal.SIGTERM), (20_000, None)]
    assert [run_until(job, *stop) for stop in stops] == [-9, -9, 130, 0]
    records = read_records(job.output)
    assert sorted(one["custom_id"] for one in records) == [*range(20_000)]
    for one in records:
        assert one["response"]["body"]["choices"][0]["prompt_token_ids"] == [
            3 + part for part in divmod(one["custom_id"], 256)
        ]
