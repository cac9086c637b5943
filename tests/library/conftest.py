import pytest

from asyncllm.checkpoints.folder import find_folder
from tests.encoders import write_encoder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ONLY_TOKENIZERS = ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]


@pytest.fixture(scope="session")
def real_folders():
    """They are fetched here, so that no test is blamed for the hub client's sockets."""
    names = [MINILM, MULTILINGUAL, CROSS_ENCODER, *ONLY_TOKENIZERS]
    return {name: find_folder(name, weights=name not in ONLY_TOKENIZERS) for name in names}


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("reranker"), labels=["relevant"])
