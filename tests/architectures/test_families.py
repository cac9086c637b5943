"""What every case in `cases/` must pass."""

import pytest

from tests.architectures.cases import CASES
from tests.architectures.harness import MAX_ERROR, assert_the_same_bits, error_against_transformers

pytestmark = pytest.mark.parametrize("name", CASES)


def test_logprobs_agree_with_transformers(written, name):
    assert error_against_transformers(written(name)) < MAX_ERROR


def test_the_reference_back_end_agrees_too(written, name):
    assert error_against_transformers(written(name), backend="reference") < MAX_ERROR


async def test_the_same_bits_however_it_is_run(written, name, tmp_path, certain_hits):
    await assert_the_same_bits(written(name), tmp_path)
