import ast
import graphlib
import os
import subprocess
import sys
import zipfile

import gtd_jax as gtd
from tests.helpers import ROOT

# From the bottom up.
LAYERS = [
    {"checks", "tracing", "numerics"},
    {"engine"},
    {"results", "stats", "plot"},
    {"learner"},
    {"algorithms", "errors"},
    {"problems", "metrics", "features", "networks"},
    {"policies"},
    {"control"},
    {"agents", "deep"},
    {"running"},
    {"sweeping"},
    {"exact", "selection"},
    {"ranking"},
]
ON_RESULTS = {"stats", "plot", "results"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_the_layers():
    height = {name: number for number, names in enumerate(LAYERS) for name in names}
    for path in set((ROOT / "gtd_jax").rglob("*.py")) - {ROOT / "gtd_jax" / "__init__.py"}:
        folder = path.relative_to(ROOT).parts[1].removesuffix(".py")
        used = {name.split(".")[1] for name in imports(path) if name.startswith("gtd_jax.")}
        assert all(height[name] <= height[folder] for name in used), path
        assert folder not in LAYERS[5] or "algorithms" not in used, path
        assert folder not in ON_RESULTS or "jax" not in {n.split(".")[0] for n in imports(path)}, (
            path
        )


def test_no_modules_import_each_other_in_a_circle_even_for_types():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in (ROOT / "gtd_jax").rglob("[!_]*.py")
    }
    graph = {
        module: {part for name in imports(path) for part in (name, name.rpartition(".")[0])}
        & paths.keys()
        for module, path in paths.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)


def test_only_public_namespaces_are_loose_and_tests_mirror_the_folders():
    package = ROOT / "gtd_jax"
    assert {path.stem for path in package.glob("[!_]*.py")} <= set(gtd.__all__)
    for path in package.rglob("*/__init__.py"):
        assert list((ROOT / "tests" / path.parent.relative_to(package)).glob("test_*.py")), path


def test_experiments_use_the_public_api_only():
    for path in set((ROOT / "experiments").glob("*.py")) - {ROOT / "experiments/gpu_compile.py"}:
        assert all(name.count(".") < 2 for name in imports(path) if name.startswith("gtd_jax")), (
            path
        )


def test_the_wheel_holds_the_whole_package(tmp_path):
    command = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target=wheel",
        f"--directory={tmp_path}",
    ]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
    source = {path.relative_to(ROOT).as_posix() for path in (ROOT / "gtd_jax").rglob("*.py")}
    assert {name for name in names if name.startswith("gtd_jax/")} == source | {"gtd_jax/py.typed"}
    assert any(name.endswith("LICENSE") for name in names)


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    code = """
import os, sys, jax
before = dict(os.environ), dict(jax.config.values)
import gtd_jax
assert not {"xarray", "matplotlib", "optax", "gymnasium"} & set(sys.modules)
gtd_jax.sweep, gtd_jax.exact, gtd_jax.plot
assert before[0] == dict(os.environ) and before[1].items() <= jax.config.values.items()
"""
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ)
