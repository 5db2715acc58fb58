"""Imports go one way, and the packages that plan a job do not import torch."""

import ast
import re
import subprocess
import sys

import pytest

from kgen.tasks.registry import TASKS
from tests.support import ROOT

PACKAGE = ROOT / "kgen"
# Each layer may import those after it. Packages in one tuple may not import each other.
LAYERS = [
    ("__main__",), ("cli", "api"), ("compare", "curate", "train"), ("batch",), ("runtime",),
    ("storage",), ("tasks",), ("animate",), ("video",), ("generate",), ("models",),
    ("acceleration",), ("media",), ("recipes",), ("core",), ("errors",), ("__init__",),
]  # fmt: skip
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}
WITHOUT_TORCH = ("recipes", "media", "storage", "batch", "models/catalog")


def iter_imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def list_modules(name):
    path = PACKAGE / name
    files = list(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
    assert files
    return files


def test_every_subpackage_has_a_layer():
    packages = {
        path.relative_to(PACKAGE).with_suffix("").parts[0] for path in PACKAGE.rglob("*.py")
    }
    assert packages == RANKS.keys()


@pytest.mark.parametrize("layer", RANKS)
def test_imports_go_one_way(layer):
    banned = {"training", "benchmarks", "tests"} | ({"typer", "rich"} if layer != "cli" else set())
    for path in list_modules(layer):
        for library, *submodules in iter_imports(path):
            assert library not in banned, path
            if library == "kgen" and submodules[0] not in (layer, "__version__"):
                assert RANKS[submodules[0]] > RANKS[layer], f"{path} imports {submodules[0]}"


@pytest.mark.parametrize("package", WITHOUT_TORCH)
def test_planning_packages_do_not_import_torch(package):
    for path in list_modules(package):
        assert not {"torch", "diffusers", "transformers"} & {name[0] for name in iter_imports(path)}


def test_tasks_import_torch_only_to_render():
    code = "import sys, kgen.tasks.registry; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_runtime_refers_to_no_task_or_model_family():
    modules = {type(task).__module__ for task in TASKS.values()}
    jobs = {task.job_class.__name__ for task in TASKS.values()}
    for path in (*list_modules("batch"), *list_modules("runtime"), *list_modules("storage")):
        for name in iter_imports(path):
            assert ".".join(name[:3]) not in modules and name[-1] not in jobs, path
            assert name[:2] != ["kgen", "animate"], path
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                assert node.value not in TASKS, path
        code = re.sub(r"#.*", "", path.read_text("utf-8"))
        assert not re.search(r"(?i)sdxl|kandinsky|flux|z.image|\bwan\b|\.family\b", code), path
