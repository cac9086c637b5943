"""Makes GGUF files with llama.cpp's own converter and quantizer, which scripts/install-llama.sh installs."""

import json
import subprocess
import sys
from pathlib import Path

PEER = Path(__file__).parents[2] / ".venv-llama"
CONVERTER = PEER / "source/vendor/llama.cpp/convert_hf_to_gguf.py"

# The converter takes seconds to import, so one process runs it for every job.
_RUN_EACH = """
import json, os, runpy, sys
converter, jobs = sys.argv[1:]
sys.path.insert(0, os.path.dirname(converter))
for arguments in json.loads(jobs):
    sys.argv = [converter, *arguments]
    runpy.run_path(converter, run_name="__main__")
"""


def convert(*jobs):
    """Each job is a folder in `transformers`' format, the file to write, F32, F16 or BF16, and any other flags."""
    lines = [[folder, "--outfile", target, "--outtype", kind.lower(), *flags] for folder, target, kind, *flags in jobs]
    _run(sys.executable, "-c", _RUN_EACH, CONVERTER, json.dumps(lines, default=str))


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
            convert((folder, partial, recipe))
        else:
            quantize((cached_gguf(name, folder, "F16"), partial, recipe))
        partial.rename(path)
    return path


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"llama.cpp failed:\n{done.stderr[-3000:]}")
