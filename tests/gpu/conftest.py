import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")
    torch.cuda.init()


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
