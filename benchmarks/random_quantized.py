"""Random weights with the encodings that quantized checkpoints give each module, so that no large file is needed."""

import re
from functools import cache

from asyncllm.checkpoints.safetensors import RandomWeights
from asyncllm.ops.formats.stored import QuantizedWeight
from asyncllm.ops.selftest.encodings import ENCODINGS, random_rows

DISTINCT_ROWS = 2048


def has_more_bits(layer, layers):
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def q4_k_m(module, layer, layers):
    """llama.cpp gives 6 bits to the head, and to V and the down projection in half of the layers."""
    if layer is None:
        return "q6_k" if module == "lm_head" else "q4_k"
    return "q6_k" if has_more_bits(layer, layers) and module.endswith(("v_proj", "down_proj")) else "q4_k"


# Each names the encoding of a module, which has no layer if it is the embedding or the head. None leaves it 16 bits.
RECIPES = {
    "q4_0": lambda module, layer, layers: "q6_k" if module == "lm_head" else "q4_0",
    "q4_k_m": q4_k_m,
    "awq": lambda module, layer, layers: None if layer is None else "awq",
    "nvfp4": lambda module, layer, layers: None if layer is None else "nvfp4",
}


class RandomQuantized(RandomWeights):
    def __init__(self, recipe, layers, device):
        super().__init__(0, device)
        self._recipe, self._layers, self._device = recipe, layers, device

    def quantized(self, module, outputs, inputs):
        layer = re.search(r"\.(\d+)\.", module)
        if (name := self._recipe(module, layer and int(layer[1]), self._layers)) is None:
            return None
        rows = _rows(name, inputs, self._device)
        return QuantizedWeight(
            ENCODINGS[name],
            lambda: (rows._replace(data=rows.data[: outputs - first]) for first in range(0, outputs, DISTINCT_ROWS)),
        )


@cache
def _rows(name, inputs, device):
    rows = random_rows(ENCODINGS[name], 0, DISTINCT_ROWS, inputs)
    return rows._replace(data=rows.data.to(device))
