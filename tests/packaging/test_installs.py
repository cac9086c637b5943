"""Each way to install, outside the checkout, and with no package at hand but the declared dependencies."""

import os
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.isolation import ROOT, borrowing_python, copy_checkout, environment
from tests.promises.test_dependencies import PROJECT
from tests.tiny_models import REAL_MODEL

pytestmark = pytest.mark.timeout(900)  # a busy machine takes minutes to build the kernels

LIBRARY = "asyncllm/ops/cpu/libasyncllm_cpu.so"
LINKED_FOLDERS = ("connectors", "kvcache", "mocks", "ops")
APP = """
import sys

import connectors, kvcache, mocks, ops
from asyncllm import AsyncLLM
from asyncllm.mocks import MockLmcacheServer
from asyncllm.server import create_app

assert {module.OWNER for module in (connectors, kvcache, mocks, ops)} == {"the app"}
with MockLmcacheServer(scheme="lmcache") as mock:
    llm = AsyncLLM(sys.argv[1], kv_store=mock.url, device="cpu")
    create_app(llm)
    llm.shutdown()
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("asyncllm")), sep="\\n")
print(*{line.split(maxsplit=5)[5] for line in open("/proc/self/maps") if "libasyncllm" in line}, sep="", end="")
"""


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def dependencies():
    """What `pip install` would bring, as it is installed here."""
    found, wanted = {}, [Requirement(line) for line in PROJECT["dependencies"]]
    while wanted:
        requirement = wanted.pop()
        for extra in ("", *requirement.extras):
            if (key := (canonicalize_name(requirement.name), extra)) not in found:
                found[key] = metadata.distribution(requirement.name)
                needs = map(Requirement, found[key].requires or ())
                wanted += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return found.values()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a commit."""
    folder = copy_checkout(tmp_path_factory.mktemp("repository"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """`build` makes the sdist, and the wheel from that."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture
def app(tmp_path):
    """The folder of a program whose modules are named as our folders are."""
    (folder := tmp_path / "app").mkdir()
    for name in LINKED_FOLDERS:
        (folder / f"{name}.py").write_text('OWNER = "the app"\n')
    (folder / "main.py").write_text(APP)
    return folder


@pytest.fixture
def install_and_run(app, tmp_path, tiny_model):
    """Gives the demo's output, and whether the kernels' library was loaded."""

    def install_and_run(*arguments, **variables):
        python = borrowing_python(tmp_path / "venv", dependencies())
        pip = [sys.executable, "-m", "pip", "--python", python]
        run(*pip, "install", "--no-cache-dir", "--no-deps", *arguments, cwd=app, **variables)
        assert "asyncllm" not in subprocess.run([*pip, "check"], capture_output=True, text=True).stdout

        loaded = run(python, "main.py", tiny_model, cwd=app).stdout.splitlines()
        assert [file for file in loaded if not Path(file).resolve().is_relative_to(tmp_path / "venv")] == []
        assert "serve" in run(python.with_name("asyncllm"), "--help", cwd=app).stdout
        demo = run(python, "-m", "asyncllm", "demo", "--model", tiny_model, cwd=app, CUDA_VISIBLE_DEVICES="")
        return demo.stdout + demo.stderr, loaded[-1].endswith(LIBRARY)

    return install_and_run


def test_the_wheel_has_every_file_of_the_package_and_one_top_level_name(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    shipped = {name for name in names if not name.startswith(f"asyncllm-{PROJECT['version']}.dist-info/")}
    tracked = run("git", "ls-files", "asyncllm", *LINKED_FOLDERS, cwd=repository).stdout.splitlines()
    files = {"asyncllm/" + name.removeprefix("asyncllm/") for name in tracked if (repository / name).is_file()}
    assert shipped == files | {LIBRARY, "asyncllm/capi/libasyncllm.so"}
    read_at_run_time = (
        "py.typed",
        "server/page/index.html",
        "ops/cuda/kernels/lora.cu",
        "ops/cpu/src/abi.h",
        "ops/cpu/src/build.cmake",
    )
    assert {f"asyncllm/{name}" for name in read_at_run_time} <= shipped


def test_the_wheel(wheel, install_and_run, tmp_path, tiny_model):
    output, is_native = install_and_run(wheel)
    assert is_native
    flags = run(tmp_path / "venv/bin/asyncllm", "c-flags", cwd=tmp_path).stdout.split()
    assert all(str(tmp_path / "venv") in flag for flag in flags[:-1])
    (tmp_path / "chat.c").write_text((ROOT / "examples/chat.c").read_text().replace(REAL_MODEL, tiny_model))
    run("cc", "chat.c", *flags, "-o", "chat", cwd=tmp_path)
    assert "chat.completion.chunk" in run("./chat", cwd=tmp_path, CUDA_VISIBLE_DEVICES="").stdout
    assert "Same bits (token ids and logprobs): yes" in output
    assert "NOT BUILT" not in output


def test_a_git_url(repository, install_and_run):
    """Unless a launcher has kept the wheel's objects, it is unoptimized, for time."""
    build_type = "Release" if "CMAKE_CXX_COMPILER_LAUNCHER" in os.environ else "None"
    output, is_native = install_and_run(f"git+{repository.as_uri()}", SKBUILD_CMAKE_BUILD_TYPE=build_type)
    assert is_native
    assert "Same bits (token ids and logprobs): yes" in output


def test_without_a_compiler_the_reference_serves_and_says_so(repository, install_and_run, tmp_path):
    output, is_native = install_and_run(repository, CXX=str(tmp_path / "no-compiler"))
    assert not is_native
    assert "KERNELS ARE NOT BUILT: running on the reference back end" in output
