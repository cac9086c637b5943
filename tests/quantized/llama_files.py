"""Makes GGUF files with llama.cpp's own converter and quantizer, which scripts/install-llama.sh installs."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

PEER = Path(__file__).parents[2] / ".venv-llama"
CONVERTER = PEER / "source/vendor/llama.cpp/convert_hf_to_gguf.py"


@contextmanager
def converter():
    """Gives a function of a folder in `transformers`' format, the file to write, F32, F16 or BF16, and other flags."""
    command = [sys.executable, Path(__file__).with_name("llama_convert.py"), CONVERTER]
    quiet = os.environ | {"TQDM_DISABLE": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=quiet) as process:

        def convert(folder, target, kind, *flags):
            line = [folder, "--outfile", target, "--outtype", kind.lower(), *flags]
            print(json.dumps(line, default=str), file=process.stdin, flush=True)
            if failure := json.loads(process.stdout.readline() or '"It has exited."'):
                raise RuntimeError(f"llama.cpp's converter failed:\n{failure}")
            return target

        yield convert


def quantize(*jobs):
    """Each job is a GGUF file, the file to write, and a recipe such as Q4_K_M. F32 decodes a quantized file."""
    _run(PEER / "bin/python", Path(__file__).with_name("llama_quantize.py"), *(part for job in jobs for part in job))


def cached_gguf(name, folder, recipe):
    """The file of the real model `name`, whose checkpoint is in `folder`. It is made on first use, and then kept."""
    path = PEER / "models" / f"{Path(name).name}-{recipe}.gguf"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(".partial")
        if recipe in ("F32", "F16", "BF16"):
            with converter() as convert:
                convert(folder, partial, recipe)
        else:
            quantize((cached_gguf(name, folder, "F16"), partial, recipe))
        partial.rename(path)
    return path


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"llama.cpp failed:\n{done.stderr[-3000:]}")
