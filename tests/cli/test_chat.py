"""`asyncllm chat` and its client. The command always runs where torch can't be imported."""

import os
import pty
import select
import socket
import subprocess
import sys
from contextlib import aclosing, contextmanager

import httpx
import pytest

from asyncllm.cli.client import OpenAIClient, events
from asyncllm.cli.report import ServerError
from tests.cli.scripted import (
    DONE,
    ENVIRONMENT,
    HANG,
    KEY,
    client_command,
    delta,
    event,
    real_server,
    run_client,
    scripted,
)

CTRL_C, CTRL_D = "\x03", "\x04"
SHORT = ("--temperature", 0, "--max-tokens", 12)
# Starts a command with its standard input as the controlling terminal, so that Ctrl-C reaches it.
ON_TERMINAL = (
    "import os, signal, sys; os.login_tty(0); signal.signal(2, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
)


@pytest.fixture(scope="module")
def url(real_model):
    with real_server(real_model) as url:
        yield url


def expected(url, *turns):
    """The server's own answer to (role, content) pairs."""
    body = {"messages": [{"role": role, "content": text} for role, text in turns], "temperature": 0, "max_tokens": 12}
    headers = {"Authorization": f"Bearer {KEY}"}
    response = httpx.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=120, trust_env=False)
    return response.json()["choices"][0]["message"]["content"]


class Terminal:
    def __init__(self, descriptor, process):
        self._descriptor, self.process, self._unread = descriptor, process, b""

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def read_until(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._descriptor], [], [], 60)[0], f"no {text!r} in {self._unread!r}"
            self._unread += os.read(self._descriptor, 65536)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode().replace("\r\n", "\n")

    def say(self, message):
        self.type(message + "\n")
        return self.read_until(">>> ")


@contextmanager
def chatting(url, *arguments):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", ON_TERMINAL, *client_command("chat", url, *arguments)]
    with subprocess.Popen(command, stdin=theirs, env=ENVIRONMENT | {"TERM": "dumb"}) as process:
        os.close(theirs)
        try:
            terminal = Terminal(ours, process)
            terminal.greeting = terminal.read_until(">>> ")
            yield terminal
        finally:
            process.kill()
            os.close(ours)


def test_piped_input_and_a_message_make_one_question(url):
    arguments = ("What colour is it?", "--system", "Be brief.", *SHORT)
    done = run_client("chat", url, *arguments, stdin="The café is green.".encode(), OPENAI_API_KEY=KEY)
    answer = expected(url, ("system", "Be brief."), ("user", "The café is green.\n\nWhat colour is it?"))
    assert (done.returncode, done.stdout.rstrip("\n")) == (0, answer.rstrip("\n"))


def test_a_conversation_at_a_terminal(url):
    first = expected(url, ("user", "My name is Ada."))
    second = expected(url, ("user", "My name is Ada."), ("assistant", first), ("user", "What is my name?"))
    assert second != expected(url, ("user", "What is my name?"))
    with chatting(url, "--api-key", KEY, *SHORT) as terminal:
        assert first in terminal.say("My name is Ada.")
        assert second in terminal.say("What is my name?")
        terminal.type(CTRL_D)
        assert terminal.process.wait(60) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Hi"], "HTTP 401 from /v1/models (check --api-key)"),
        (["Hi", "--api-key", KEY, "--model", "absent"], "HTTP 404 from /v1/chat/completions: "),
        (["Hi", "--api-key", "sésame"], "--api-key must be"),
        (["--api-key", KEY], "the message is empty"),
    ],
)
def test_an_error_is_one_line(url, arguments, cause):
    done = run_client("chat", url, *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith(f"error: {cause}")


def test_ctrl_c_drops_the_request_and_an_error_drops_its_turn():
    answers = {"long": [delta("So far"), HANG], "bad": (400, b'{"error": {"message": "too long"}}')}
    with (
        scripted(lambda body: answers.get(body["messages"][-1]["content"], [delta("Fine", "stop")])) as server,
        chatting(server.url) as terminal,
    ):
        terminal.type("long\n")
        terminal.read_until("So far")
        terminal.type(CTRL_C)
        assert "[stopped]" in terminal.read_until(">>> ")
        assert server.abandoned.wait(60)
        assert "too long" in terminal.say("bad")
        assert "Fine" in terminal.say("next")
    turns = [("user", "long"), ("assistant", "So far"), ("user", "next")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert server.bodies[-1] == {"model": "scripted", "messages": messages, "stream": True}


def test_the_server_cannot_drive_the_terminal():
    parts = [delta(reasoning="\x1b[2J"), delta("a\x1b"), delta("]0;title\x07\x9b2J\r\x08\ud800b")]
    with (
        scripted(lambda _: [*parts, event({"error": "\x1b[9m\nstruck"})], model="\x1b[5m") as server,
        chatting(server.url) as terminal,
    ):
        shown = terminal.greeting + terminal.say("Hi")
    assert shown.replace("\x1b[2m", "").replace("\x1b[0m", "").replace("\n", "").isprintable()
    assert "a\\x1b]0;title\\x07\\x9b2J\\x08\ufffdb" in shown
    assert "error: the answer failed: \\x1b[9m struck\n" in shown


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_kept_out_of_the_answer(field):
    with scripted(lambda _: [delta(**{field: "Two and two."}), delta("Four.", "stop"), DONE]) as server:
        done = run_client("chat", server.url, "Sum?")
    assert (done.returncode, done.stdout, done.stderr) == (0, "Four.\n", "[reasoning]\nTwo and two.\n[answer]\n")


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
async def test_events_are_the_same_however_the_bytes_are_cut(size):
    raw = ": ping\n\nevent: x\r\ndata: a\u2028b\x85\r\n\r\ndata:\n\ndata:one\ndata: two\n\ndata: unfinished".encode()

    async def chunks():
        for start in range(0, len(raw), size):
            yield raw[start : start + size]

    assert [data.decode() async for data in events(chunks())] == ["a\u2028b\x85", "one\ntwo"]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ([delta("half")], "ended in the middle"),
        ([delta("", "abort"), DONE], "finish_reason is abort"),
        ([b"data: <html>\n\n"], "not in OpenAI's format: <html>"),
        ([event([1])], "not in OpenAI's format"),
        ([delta(5)], "not in OpenAI's format"),
        ((200, b"{}"), "sent application/json, not a stream"),
        (
            (502, b"<h1>Bad\ngateway</h1>" + b"!" * 100_000),
            "HTTP 502 from /v1/completions: <h1>Bad gateway</h1>!{,400}$",
        ),
    ],
    ids=range(7),
)
async def test_a_faulty_answer_is_an_error(answer, cause):
    with scripted(lambda _: answer) as server:
        async with aclosing(OpenAIClient(server.url, None)) as client:
            with pytest.raises(ServerError, match=cause):
                [piece async for piece in client.stream("completions", {})]


def test_a_closed_port_is_named_without_its_password():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound.getsockname()[1]}"
        done = run_client("chat", f"http://me:secret@{address}", "Hi")
    assert done.stderr == f"error: can't connect to http://{address}/v1: nothing listens there. Check --url\n"


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1", "http://127.0.0.1:port", "http://127.0.0.1:70000"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(ServerError, match="--url must"):
        OpenAIClient(url, None)
