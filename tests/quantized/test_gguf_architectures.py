"""The families of tests/architectures, through llama.cpp's own converter and quantizer, against `transformers`."""

from functools import cache

import pytest

from tests.architectures.harness import MAX_ERROR, engine_args, error_against_transformers, write_case
from tests.oracle import run_together, scored_tokens
from tests.quantized.gguf_cases import CASES, write_tokenizer
from tests.quantized.llama_files import quantize

REFERENCE = {"backend": "reference", "dtype": "float32"}


@pytest.fixture(scope="module")
def converted(tmp_path_factory, convert):
    """Gives a case as `write_case` does, with its GGUF file in place of the folder."""

    @cache
    def written(name):
        case = write_case(tmp_path_factory.mktemp("model"), CASES[name])
        write_tokenizer(case.folder)
        return case

    @cache
    def converted(name, kind="F32", *flags):
        case = written(name)
        return case._replace(folder=convert(case.folder, case.folder / f"{kind}{''.join(flags)}.gguf", kind, *flags))

    return converted


def prompt_logprobs(case, file, **others):
    (output,) = run_together(file, [case.prompt], engine_args(case, **others), max_tokens=1, prompt_logprobs=0)
    return [logprob for _, logprob in scored_tokens(output)[:-1]]


@pytest.mark.parametrize("name", CASES)
def test_a_converted_model_gives_the_logprobs_of_the_original(converted, name):
    assert error_against_transformers(converted(name)) < MAX_ERROR


@pytest.mark.parametrize(("name", "flag"), [("mixtral", "--fuse-qkv"), ("gpt_oss", "--fuse-qkv")])
def test_the_converter_may_fuse_projections(converted, name, flag):
    assert error_against_transformers(converted(name, "F32", flag)) < MAX_ERROR


def test_a_quantized_model_gives_the_logprobs_of_what_llama_cpp_decodes(converted, tmp_path):
    case, file, decoded = converted("qwen3_moe"), tmp_path / "q.gguf", tmp_path / "d.gguf"
    quantize((case.folder, file, "Q4_K_M"), (file, decoded, "F32"))
    assert prompt_logprobs(case, file, **REFERENCE) == pytest.approx(prompt_logprobs(case, decoded), abs=MAX_ERROR)
