"""Adds the README and the API reference to the site, and typesets its equations."""

import html
import inspect
import re
from pathlib import Path
from types import ModuleType

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import gtd_jax as gtd

ROOT = Path(__file__).parent.parent
EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    namespaces = {k: v for k in gtd.__all__ if isinstance(v := getattr(gtd, k), ModuleType)}
    pages = {
        "index.md": (ROOT / "README.md").read_text(encoding="utf-8").replace("](docs/", "]("),
        "changelog.md": (ROOT / "CHANGELOG.md")
        .read_text(encoding="utf-8")
        .replace("](docs/", "]("),
        "reference/gtd.md": _reference("gtd", gtd),
        **{f"reference/{k}.md": _reference(f"gtd.{k}", v) for k, v in namespaces.items()},
    }
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
    return files


def on_page_content(content: str, **_: object) -> str:
    """Browsers draw MathML themselves, so the site needs no script from elsewhere."""

    def typeset(found: re.Match[str]) -> str:
        return convert(html.unescape(found[2]), display="block" if found[1] == "div" else "inline")

    return EQUATION.sub(typeset, content)


def _reference(title: str, module: ModuleType) -> str:
    """Functions and classes from their source, and algorithms and the like as they were built."""
    definitions, objects = [], []
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.isclass(member) or inspect.isroutine(inspect.unwrap(member)):
            definitions.append(f"::: {member.__module__}.{member.__name__}")
        elif not isinstance(member, ModuleType | str):
            objects += [
                f"## `{name}`",
                member.__doc__,
                f"```text\n{member!r}\n```",
                *_equations(member),
            ]
    return "\n\n".join([f"# {title}", module.__doc__ or "", *definitions, *objects])


def _equations(member: object) -> list[str]:
    """Each direction and each step of a trace has its equation as its docstring."""
    functions = dict(getattr(getattr(member, "parts", None), "directions", {}))
    if isinstance(member, gtd.traces.Trace):
        functions["a step"] = member.step
    return [
        f"**{name.replace('theta', 'θ')}:** {text}"
        for name, function in functions.items()
        if (text := inspect.getdoc(function))
    ]
