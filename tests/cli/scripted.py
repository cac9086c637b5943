"""For the commands that are clients: our real server, and a scripted one for what ours never does."""

import json
import os
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.cli.conftest import command
from tests.servers import ChildServer, free_ports

KEY = "sesame"
DONE = b"data: [DONE]\n\n"
HANG = object()  # in a script: send nothing more, until the client leaves
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}


def client_command(name, url, *arguments):
    return command(name, "--url", url, *arguments, without=("torch", "numpy", "fastapi"))


def run_client(name, url, *arguments, stdin=b"", **environment):
    done = subprocess.run(
        client_command(name, url, *arguments),
        input=stdin,
        env=ENVIRONMENT | environment,
        capture_output=True,
        timeout=120,
    )
    return subprocess.CompletedProcess(done.args, done.returncode, done.stdout.decode(), done.stderr.decode())


@contextmanager
def real_server(model, *flags):
    (port,) = free_ports(1)
    with ChildServer(command("serve", model, "--port", port, "--api-key", KEY, *flags), [port]):
        yield f"http://127.0.0.1:{port}"


def event(data):
    return b"data: " + json.dumps(data).encode() + b"\n\n"


def delta(content=None, finish_reason=None, **fields):
    return event({"choices": [{"delta": {"content": content, **fields}, "finish_reason": finish_reason}]})


def usage(prompt_tokens, completion_tokens):
    return event({"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, "application/json", [json.dumps({"data": [{"id": self.server.model}]}).encode()])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        answer = self.server.script(body)
        if isinstance(answer, tuple):
            self._send(answer[0], "application/json", [answer[1]])
        else:
            self._send(200, "text/event-stream", answer)

    def _send(self, status, kind, parts):
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            for part in parts:
                if part is HANG:
                    self.server.hanging.set()
                    self.rfile.read()
                    self.server.abandoned.set()
                else:
                    self.wfile.write(part)

    def log_message(self, *_):
        pass


@contextmanager
def scripted(script, model="scripted"):
    """`script` turns a request's body into a list of a stream's parts, or into a tuple of status and body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.script, server.model, server.bodies = script, model, []
        server.hanging, server.abandoned = threading.Event(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
