"""pyproject.toml names whatever the product imports, and nothing else."""

import ast
import sys
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.isolation import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Only these parts may import what an extra brings.
EXTRAS = {
    "ops/cuda/": "cuda",
    "asyncllm/ranks/on_ray.py": "ray",
    "asyncllm/ranks/ray_": "ray",
    "asyncllm/replicas/": "ray",
    "asyncllm/server/otel/": "otel",
    "connectors/contract.py": "test",
}
# Found by name: the files of the server's /docs page.
NEVER_IMPORTED = {"fastapi-offline"}


def names(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements}


def imports():
    """Each file of the product, with each outside module that it imports, and the distributions that have that."""
    providers = metadata.packages_distributions()
    for folder in ("asyncllm", "connectors", "kvcache", "mocks", "ops"):
        for file in (ROOT / folder).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(file.read_text())))
            modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
            modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
            for top in {module.partition(".")[0] for module in modules} - {"asyncllm", *sys.stdlib_module_names}:
                yield file.relative_to(ROOT).as_posix(), top, names(providers.get(top, [top]))


def test_every_import_is_declared_and_every_dependency_imported():
    required, used, undeclared = names(PROJECT["dependencies"]), set(), []
    for file, module, providers in imports():
        extras = [PROJECT["optional-dependencies"][extra] for part, extra in EXTRAS.items() if file.startswith(part)]
        used |= providers
        if not providers & required.union(*map(names, extras)):
            undeclared.append(f"{file}: {module}")
    assert undeclared == []
    assert required - used <= NEVER_IMPORTED
