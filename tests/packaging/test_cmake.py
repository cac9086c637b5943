import shutil
import subprocess

from asyncllm.ops.cpu.abi import SOURCES
from asyncllm.ops.cpu.library import source_digest
from tests.isolation import ROOT
from tests.ops.test_abi import append_a_line


def test_cmake_digests_the_sources_again_when_one_changes(tmp_path):
    sources, build = shutil.copytree(SOURCES, tmp_path / "ops/cpu/src"), tmp_path / "build"
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    shutil.copytree(ROOT / "asyncllm/capi", tmp_path / "asyncllm/capi")
    subprocess.run(["cmake", "-S", tmp_path, "-B", build, "-G", "Unix Makefiles"], check=True, capture_output=True)
    append_a_line(sources / "rowwise.h")
    subprocess.run(["make", "-C", build, "cmake_check_build_system"], check=True, capture_output=True)
    assert source_digest(sources) in (build / "CMakeFiles/asyncllm_cpu.dir/flags.make").read_text()
