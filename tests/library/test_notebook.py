"""A script in vLLM's style, on real weights: by itself, and in a Jupyter kernel."""

import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client import KernelManager

from tests.isolation import ROOT

SCRIPT = ROOT / "examples/offline.py"
pytestmark = pytest.mark.usefixtures("real_model", "real_folders")


def check_answers(printed):
    lines = printed.splitlines()
    assert ("Paris" in lines[0], "Rome" in lines[2]) == (True, True), printed
    assert lines[-2:] == ["384 dimensions", "Best: The Louvre is a museum in Paris."]


def test_as_a_script():
    done = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, check=True)
    check_answers(done.stdout)
    assert "2/2" in done.stderr


def use_a_kernel(tmp_path):
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"), connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel()
    client = manager.client()

    def run(code, on_bar=lambda: None):
        printed = []

        def take(message):
            if message["msg_type"] == "stream":
                printed.append(message["content"]["text"]) if message["content"]["name"] == "stdout" else on_bar()

        return client.execute_interactive(code, output_hook=take, timeout=200)["content"], "".join(printed)

    try:
        client.start_channels()
        client.wait_for_ready(60)
        check_answers(run(SCRIPT.read_text())[1])
        interrupts = [manager.interrupt_kernel]
        endless = "llm.generate(['a'] * 64, SamplingParams(max_tokens=8000, ignore_eos=True))"
        assert run(endless, lambda: interrupts and interrupts.pop()())[0]["ename"] == "KeyboardInterrupt"
        assert "Paris" in run("print(llm.generate('The capital of France is', params)[0].outputs[0].text)")[1]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_in_a_jupyter_kernel_which_survives_an_interrupt(tmp_path):
    """Jupyter's client keeps a thread and an event loop for good, so it gets a process of its own."""
    subprocess.run([sys.executable, "-m", __name__, tmp_path], cwd=ROOT, check=True)


if __name__ == "__main__":
    use_a_kernel(Path(sys.argv[1]))
