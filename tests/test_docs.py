import functools
import importlib
import importlib.util
import inspect
import re

import nbformat
import pytest
from nbclient import NotebookClient

import gtd_jax as gtd
from tests.helpers import ROOT, python
from tests.test_docstrings import NAMESPACES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    found = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    absent = [name for name in ("gymnax", "flax") if not importlib.util.find_spec(name)]
    return [code for code in found if not any(name in code for name in absent)]


def test_the_readmes_first_example_learns(capsys):
    namespace = {}
    exec(blocks(PAGES[0])[0], namespace)
    problem = namespace["problem"]
    assert float(capsys.readouterr().out) < gtd.metrics.rmsve(problem, problem.initial_weights) / 4


def test_the_quick_start_makes_its_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks(PAGES[0])[1], {})
    assert (tmp_path / "sensitivity.png").stat().st_size > 10_000


@pytest.mark.release
def test_the_readme_ranks_its_rule(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gtd, "rank", functools.partial(gtd.rank, rivals=gtd.td), raising=False)
    monkeypatch.setattr("gtd_jax.ranking.suite.BUDGET", 16)
    monkeypatch.setattr("gtd_jax.ranking.instability._FEWEST_STEPS", 1000)
    exec(blocks(PAGES[0])[2], {"gtd": gtd})
    assert "| tiny\\_mdps |" in capsys.readouterr().out
    assert (tmp_path / "ranking.png").stat().st_size > 10_000


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES[1:] if blocks(p)], ids=lambda page: page.name)
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in blocks(page):
        exec(code, namespace)
    assert namespace["gtd"] is gtd


def test_links_lead_somewhere():
    for page in [PAGES[0], *(ROOT / "docs").rglob("*.md")]:
        for target in re.findall(r"\]\(([\w./]+\.\w+)\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_each_file_says_its_job():
    for path in (ROOT / "gtd_jax").rglob("*.py"):
        assert path.read_text(encoding="utf-8").startswith('"""'), path


@pytest.mark.slow
def test_the_site_builds_strictly_with_its_reference_and_needs_no_network(tmp_path):
    python("-m", "mkdocs", "build", "--strict", "--site-dir", str(tmp_path))
    pages = {
        path.relative_to(tmp_path).as_posix(): path.read_text("utf-8")
        for path in tmp_path.rglob("*.html")
    }
    assert "<mfrac>" in pages["introduction.html"]
    assert "arithmatex" not in pages["introduction.html"]
    assert "smallest_stable_eta" in (tmp_path / "search" / "search_index.json").read_text("utf-8")
    for namespace in NAMESPACES:
        page = pages[f"reference/{namespace.__name__.split('.')[-1].removesuffix('_jax')}.html"]
        for name in set(namespace.__all__) - {"__version__"}:
            assert re.search(rf'id="([\w.]+\.)?{name}"', page) or inspect.ismodule(
                getattr(namespace, name)
            ), name
    assert not any(
        re.search(r'<(script|link|img)[^>]+(src|href)="(https?:)?//', own) for own in pages.values()
    )


@pytest.mark.release
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_notebooks_run_and_are_stored_with_their_figures(path, tmp_path):
    def figures(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        assert not [output for output in outputs if output.get("name") == "stderr"]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    notebook = nbformat.read(path, as_version=4)
    stored = figures(notebook)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert figures(notebook) == stored > 0
