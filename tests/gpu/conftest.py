import logging
import os

import pytest
import torch

from tests.gpu.progress import Progress
from tests.tiny_models import write_tiny_llama

pytest.register_assert_rewrite("tests.gpu.contract_kinds")


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="try the tests themselves, on a stand-in for a GPU")


@pytest.hookimpl(trylast=True)  # after the terminal's reporter is made
def pytest_configure(config):
    config.addinivalue_line("markers", "alone: no other process may use the GPU meanwhile")
    config.addinivalue_line("markers", "no_rehearsal: it means nothing without a real GPU")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Progress(config.pluginmanager.get_plugin("terminalreporter")))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "huge_pools" in item.fixturenames:
            item.add_marker(pytest.mark.alone)
    if config.getoption("--rehearse"):
        left_out = [item for item in items if item.get_closest_marker("no_rehearsal")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


def pytest_runtest_logfinish():
    """After a bad access, CUDA fails every call of the process. xdist starts a new one for the remaining tests."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(scope="session", autouse=True)
def is_rehearsal(request):
    with pytest.MonkeyPatch.context() as patch:
        if rehearse := request.config.getoption("--rehearse"):
            from tests.gpu.stand_in import install

            install(patch)
        else:
            torch.cuda.init()
        yield rehearse


@pytest.fixture(autouse=True)
def _fail_on_silent_fallback(caplog):
    """An engine goes on without a kernel or a draft model that fails, and its answers would then pass any test."""
    with caplog.at_level(logging.INFO, "asyncllm"):
        yield
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert not [one for one in messages if "failed its check" in one or "draft model has failed" in one]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A small Llama with the heads of a large one."""
    sizes = {"hidden_size": 512, "intermediate_size": 1280, "num_attention_heads": 8, "head_dim": 128}
    return str(write_tiny_llama(tmp_path_factory.mktemp("model"), num_hidden_layers=3, **sizes))


@pytest.fixture(scope="session")
def runtime():
    from asyncllm.ops.cuda.driver import DriverRuntime

    return DriverRuntime(torch.device("cuda", 0))


@pytest.fixture
def make_ops(runtime):
    from asyncllm.ops.cuda.backend import CudaOps

    made = []

    def make(dtype=torch.bfloat16, **options):
        made.append(CudaOps(runtime, dtype, **options))
        return made[-1]

    yield make
    for ops in made:
        ops.close()


@pytest.fixture
def huge_pools():
    if torch.cuda.mem_get_info()[0] < 9 << 30:
        pytest.skip("needs 9 GiB of free device memory")
