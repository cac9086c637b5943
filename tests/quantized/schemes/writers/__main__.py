"""Takes a JSON list of jobs, so that the slow imports are paid for once."""

import gc
import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

import torch
from safetensors.torch import save_file

for writer, base, folder, options in json.loads(sys.argv[1]):
    torch.manual_seed(0)
    write = import_module(f"{__package__}.{writer}").write
    gc.freeze()  # the quantizers collect garbage after each module, which would take most of their time
    with torch.no_grad():
        decoded = write(Path(base), Path(folder), **options)
    decoded = {name: weight.float().contiguous().clone() for name, weight in decoded.items()}
    save_file(decoded, Path(folder, "decoded.tensors"))
    for file in Path(base).glob("tokenizer*"):
        shutil.copyfile(file, Path(folder, file.name))
