"""The peers of the CPU benchmark, llama.cpp and OpenVINO GenAI. Each runs in a child process, from its own files."""

import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.child import ROOT, answering
from tests.quantized.llama_files import PEER as LLAMA_CPP
from tests.quantized.llama_files import cached_gguf

OPENVINO = ROOT / ".venv-openvino"
ENVIRONMENTS = {"llama": LLAMA_CPP, "openvino": OPENVINO}
# The most that other programs may use during a fair run. A peer's threads wait for each other, so they all stall when
# one loses its core.
QUIET_CORES = 0.05


class Peer(NamedTuple):
    program: str
    weights: str
    choices: dict  # the values to try for each setting, starting with the likeliest to be best

    def choices_for(self, load):
        """Batch sizes that hold all of the workload's prompts do the same, so only the first of them is kept."""
        sizes = {}
        for size in self.choices["batch_tokens"]:
            sizes.setdefault(min(size, load.streams * load.prompt_tokens), size)
        return self.choices | {"batch_tokens": tuple(sizes.values())}

    def path(self, model, folder):
        return (gguf_file if self.program == "llama" else openvino_export)(model, folder, self.weights)

    def weight_bytes(self, model, folder):
        path = self.path(model, folder)
        return (path / "openvino_model.bin" if path.is_dir() else path).stat().st_size


_LLAMA_CHOICES = {"flash_attention": (1, 0), "batch_tokens": (512, 128)}
_OPENVINO_CHOICES = {"batch_tokens": (512, 256, 4096)}
PEERS = {
    **{f"llama.cpp-{each}": Peer("llama", each, _LLAMA_CHOICES) for each in ("F16", "Q8_0", "Q4_K_M", "Q4_0")},
    # OpenVINO computes in bfloat16 where the CPU can, which is less precise than our 16-bit variant.
    "OpenVINO-fp16": Peer("openvino", "fp16", _OPENVINO_CHOICES),
    "OpenVINO-fp16-f32": Peer("openvino", "fp16", _OPENVINO_CHOICES | {"arithmetic": ("f32",), "kv": ("f16",)}),
    # Its kernels for 8-bit weights differ with the type of the activations, so either type may be the faster.
    "OpenVINO-int8": Peer("openvino", "int8", _OPENVINO_CHOICES | {"arithmetic": ("default", "f32")}),
}


def _python_of(program):
    if not ENVIRONMENTS[program].exists():
        sys.exit(f"A peer is not installed: run scripts/install-{program}.sh")
    return ENVIRONMENTS[program] / "bin/python"


def gguf_file(model, folder, recipe):
    """The path of the model's GGUF file, which llama.cpp makes from `folder` on first use. With none, `model` is it."""
    _python_of("llama")
    return cached_gguf(model, folder, recipe) if folder else Path(model).absolute()


def openvino_export(model, folder, weights):
    """The folder of the model in OpenVINO's format, which its exporter makes from `folder` on first use."""
    path = OPENVINO / "models" / f"{Path(model).name}-{weights}"
    if not path.exists():
        partial = path.with_name(f"{path.name}-partial")
        shutil.rmtree(partial, ignore_errors=True)
        exporter = [_python_of("openvino"), "-m", "optimum.commands.optimum_cli", "export", "openvino"]
        flags = ["--model", folder, "--task", "text-generation-with-past", "--weight-format", weights]
        if (done := subprocess.run([*exporter, *flags, partial], capture_output=True, text=True)).returncode:
            sys.exit(f"OpenVINO's exporter failed:\n{done.stderr[-3000:]}")
        partial.rename(path)
    return path


def _started(program):
    command = [_python_of(program), "-m", f"benchmarks.{program}_peer"]
    return answering(command, GLIBC_TUNABLES="glibc.malloc.hugetlb=1")  # asyncllm uses huge pages too


@contextmanager
def running(peer, model, folder):
    """Yields a function of a workload and settings. It returns the `seconds`, and OpenVINO's `precision`."""
    path = str(peer.path(model, folder))
    with _started(peer.program) as ask:
        yield lambda load, settings: ask(["time", path, load, settings])


def search(run, choices):
    """Varies one setting at a time, and keeps each change that is faster. Returns all the runs, the fastest first."""
    first = {name: values[0] for name, values in choices.items()}
    runs = [run(first) | {"settings": first}]
    for name, values in choices.items():
        for value in values[1:]:
            settings = runs[0]["settings"] | {name: value}
            runs = sorted([*runs, run(settings) | {"settings": settings}], key=lambda each: each["seconds"])
    return runs


def llama_cpp_logprobs(gguf, texts):
    """For each list of token ids, the logprob of every token but the first."""
    with _started("llama") as ask:
        return [ask(["score", str(gguf), tokens]) for tokens in texts]
