"""What memory there is, and how much of it the KV pool takes."""

import resource
import subprocess
import sys

import pytest

from asyncllm import AsyncLLM
from asyncllm.engine import build_worker
from asyncllm.models.config import ModelConfig
from asyncllm.models.decoder import Decoder
from asyncllm.models.spec import ModelSpec
from asyncllm.ops import backend
from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.host import Memory, host_memory
from asyncllm.types.errors import StartupError
from asyncllm.worker import memory
from tests.tiny_models import write_tiny_llama

GIB = 2**30
MACHINE = {
    "proc/meminfo": f"MemTotal:  {64 * 2**20} kB\nMemFree: 5 kB\nMemAvailable:  {40 * 2**20} kB",
    "proc/self/status": f"Name:\tpython\nVmSize:\t {3 * 2**20} kB\nVmData:\t {2 * 2**20} kB",
}


def v2(group, limit, used, cached=0, name="max"):
    files = {name: limit, "current": used, "stat": f"anon 1\nactive_file {cached // 2}\ninactive_file {cached // 2}"}
    return {f"sys/fs/cgroup/{group}/memory.{file}": text for file, text in files.items()}


def v1(group, limit, used, cached=0):
    stat = f"inactive_file 0\ntotal_active_file {cached // 2}\ntotal_inactive_file {cached // 2}"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"sys/fs/cgroup/memory/{group}/memory.{file}": text for file, text in files.items()}


def write_root(root, files):
    for path, text in (MACHINE | files).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(("sequences", "context"), [(1, 64), (4, 64), (256, 20)])
def test_the_profiling_step_fits_any_limits(tiny_model, monkeypatch, sequences, context):
    monkeypatch.setattr(memory, "count_blocks", lambda settings, ops, layout, before, peak: peak().available)
    monkeypatch.setattr(CpuOps, "memory", lambda ops, release_cached=True: Memory(GIB, GIB if release_cached else 7))
    llm = AsyncLLM(tiny_model, device="cpu", max_num_seqs=sequences, max_model_len=context)
    llm.shutdown()
    assert llm._core.scheduler.blocks.num_blocks == 7


@pytest.mark.parametrize(
    ("membership", "files", "gibs"),
    [
        ("0::/a/b", v2("a/b", "max", GIB), (64, 40)),
        ("0::/a/b", v2("a/b", 18 * GIB, 17 * GIB, cached=2 * GIB), (18, 3)),
        ("0::/a/b", v2("a/b", 8 * GIB, GIB) | v2("a", 20 * GIB, 18 * GIB), (8, 2)),
        ("0::/a/b", v2("a", 6 * GIB, 7 * GIB, name="high"), (6, 0)),
        ("0::/a/b", v2("a/other", GIB, 0), (64, 40)),
        ("0::/", v2(".", 4 * GIB, GIB), (4, 3)),
        ("5:cpu:/\n4:memory:/a/b\n0::/", v1("a/b", 2**63 - 4096, GIB) | v1("a", 9 * GIB, 8 * GIB, 4 * GIB), (9, 5)),
        ("4:memory:/docker/id", v1(".", 4 * GIB, GIB), (4, 3)),
    ],
)
def test_the_tightest_cgroup_counts_and_its_page_cache_does_not(tmp_path, membership, files, gibs):
    assert host_memory(write_root(tmp_path, files | {"proc/self/cgroup": membership})) == tuple(n * GIB for n in gibs)


@pytest.mark.parametrize(("kind", "left"), [(resource.RLIMIT_AS, 2), (resource.RLIMIT_DATA, 3)])
def test_an_rlimit_counts(tmp_path, monkeypatch, kind, left):
    monkeypatch.setattr(resource, "getrlimit", lambda one: (5 * GIB if one == kind else resource.RLIM_INFINITY,) * 2)
    assert host_memory(write_root(tmp_path, {})) == (5 * GIB, left * GIB)


def test_engines_that_share_a_machine_divide_its_memory(tmp_path, monkeypatch):
    root = write_root(tmp_path, {})
    total = host_memory(root).total
    (root / "proc/self/status").write_text(f"RssAnon: {2**20} kB")
    monkeypatch.setenv("ASYNCLLM_NUM_ENGINES", "8")
    assert host_memory(root) == (total // 8, total // 8 - GIB)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives the pool's size, where `before` bytes are available until the weights are loaded, and then `after`."""

    def start(total, before, after, **engine_args):
        def load_model(*arguments):
            monkeypatch.setattr(backend, "host_memory", lambda: Memory(total, after))
            return Decoder(*arguments)

        monkeypatch.setattr(backend, "host_memory", lambda: Memory(total, before))
        monkeypatch.setattr(build_worker, "Decoder", load_model)
        llm = AsyncLLM(str(folder), device="cpu", **engine_args)
        layout = llm._core._executor.runner.kv.layout
        llm.shutdown()
        return llm._core.scheduler.blocks.num_blocks * layout.block_size * layout.token_bytes

    folder = write_tiny_llama(tmp_path)
    return start


@pytest.mark.parametrize(("total", "left", "pool"), [(64, 40, 4), (8, 7, 2), (18, 3, 1.75), (18, 1, 0.25)])
def test_the_pool_is_sized_from_what_the_weights_leave(start, total, left, pool):
    assert start(total * GIB, total * GIB, left * GIB) == pool * GIB


def test_a_pool_that_was_asked_for_must_fit_beside_the_weights(start):
    with pytest.raises(StartupError, match=r"4\.0 GiB, as there are only 3\.0 beside the weights"):
        start(18 * GIB, 18 * GIB, 3 * GIB, kv_cache_memory_bytes=4 * GIB)


def test_weights_that_cannot_fit_are_refused_by_their_size_in_memory(start, tmp_path):
    elements = ModelSpec(ModelConfig.read(tmp_path)).matrix_elements
    for engine_args, size in [({}, 2), ({"quantization": "int8"}, 34 / 32), ({"backend": "reference"}, 4)]:
        assert start(GIB, int(size * elements) + 1, GIB, **engine_args)
        with pytest.raises(StartupError, match=r"the weights need.*--quantization int8"):
            start(GIB, int(size * elements) - 1, GIB, **engine_args)


UNDER_ULIMIT = """
import os, resource, sys, psutil
from asyncllm import AsyncLLM, StartupError

AsyncLLM(sys.argv[1], device="cpu", num_gpu_blocks_override=1).shutdown()  # so that all is imported
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, resource.RLIM_INFINITY))
slots = {"enable_lora": True, "max_loras": 1024, "max_lora_rank": 256}
for threads, engine_args in [(1, {}), (1, {"max_num_batched_tokens": 2**20}), (1, slots), (500, {})]:
    os.environ["ASYNCLLM_NUM_THREADS"] = str(threads)
    try:
        AsyncLLM(sys.argv[1], device="cpu", **engine_args).shutdown()
        print("started")
    except StartupError as error:
        print(error)
"""


def test_under_ulimit_v_the_pool_shrinks_and_a_failed_allocation_is_one_line(tiny_model):
    done = subprocess.run([sys.executable, "-c", UNDER_ULIMIT, tiny_model], capture_output=True, text=True)
    assert done.stderr == ""
    started, *refusals = done.stdout.splitlines()
    assert (started, len(refusals)) == ("started", 3)
    assert all(line.startswith("too little memory") and "ulimit -v" in line for line in refusals)
