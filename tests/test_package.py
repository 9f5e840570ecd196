import ast
import subprocess
import sys
import zipfile

from tests.helpers import ROOT

# From the bottom up.
LAYERS = [
    {"checks", "tracing"},
    {"results", "stats", "plot"},
    {"learner", "algorithms"},
    {"errors"},
    {"problems", "metrics", "features"},
    {"agents", "policies"},
    {"running"},
    {"sweeping"},
    {"exact", "choosing"},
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
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        used = {name.split(".")[1] for name in imports(path) if name.startswith("gtd_jax.")}
        assert all(height[name] <= height[own] for name in used), path
        assert own not in LAYERS[4] or "algorithms" not in used, path
        assert own not in ON_RESULTS or "jax" not in {n.split(".")[0] for n in imports(path)}, path


def test_experiments_use_the_public_api_only():
    for path in (ROOT / "experiments").glob("*.py"):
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
