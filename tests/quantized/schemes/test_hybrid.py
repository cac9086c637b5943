"""Models with recurrent layers in each scheme, against `transformers` on the weights that their writer decodes."""

import pytest
import torch

from asyncllm.models.decoder import Decoder
from asyncllm.models.loader import Loader
from asyncllm.models.spec import ModelSpec
from asyncllm.models.stored import FolderModel
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.reference.backend import ReferenceOps
from tests.oracle import WHOLE_ROWS, max_error, mean_error, random_prompt, run_together
from tests.quantized.schemes.cases import HYBRIDS
from tests.quantized.schemes.test_experts import with_decoded_weights

pytestmark = pytest.mark.timeout(600)  # the first test waits while all the checkpoints are written


@pytest.mark.parametrize("case", HYBRIDS)
def test_projections_stay_as_they_are_stored_and_agree_with_transformers(written, case, tmp_path):
    files, stored = written[case], FolderModel(written[case].folder)
    model = Decoder(ModelSpec(stored.read_config()), Loader(stored.open_weights(), ReferenceOps(torch.float32), 16))
    formats = [one.format for one in model.layers[0].mixer.projection.segments]
    assert "; ".join(str(getattr(one, "encoding", "floats")) for one in formats) == HYBRIDS[case].encodings
    if model.config.experts:
        experts = model.layers[-1].feed_forward
        assert all(isinstance(one.format, Packed) for one in (*experts.up.segments, *experts.down.segments))
    assert stored.read_quantization() == HYBRIDS[case].name
    reference, args = with_decoded_weights(files, tmp_path / "floats"), {"device": "cpu", "dtype": "float32"}
    exact, native = (
        run_together(files.folder, [random_prompt(0, 20)], args | {"backend": backend}, max_tokens=3, **WHOLE_ROWS)[0]
        for backend in ("reference", "auto")
    )
    assert max_error(reference, exact) < 2e-4
    assert mean_error(reference, native) < 0.08  # it rounds activations to 8 bits
