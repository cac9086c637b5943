"""Chromium and promtool, as found or installed by their scripts, and an app for the browser to visit."""

import asyncio
import shutil
import socket
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import uvicorn
from playwright.async_api import async_playwright

from tests.servers import not_installed

ROOT = Path(__file__).parents[1]
_LOOPBACK_ONLY = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]


def promtool(*words, text=None):
    """Its exit status, and all that it printed."""
    path = shutil.which("promtool") or shutil.which(ROOT / ".venv-promtool/bin/promtool")
    if path is None:
        not_installed("promtool", "install-promtool.sh")
    done = subprocess.run([path, *words], input=text, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


@asynccontextmanager
async def chromium():
    if (path := shutil.which("chromium")) is None:
        not_installed("chromium", "install-chromium.sh")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=path, args=_LOOPBACK_ONLY) as browser,
    ):
        yield browser


@asynccontextmanager
async def listening(app):
    """Gives its URL."""
    server = uvicorn.Server(
        uvicorn.Config(app, lifespan="off", ws="none", log_config=None, timeout_graceful_shutdown=1)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running
