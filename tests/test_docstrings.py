"""Every public function and class is documented in one shape."""

import doctest
import importlib
import inspect
import pkgutil
import re

import pytest

import gtd_jax as gtd

NAMESPACES = [gtd, *(item for name in gtd.__all__ if inspect.ismodule(item := getattr(gtd, name)))]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in NAMESPACES
    for name in module.__all__
    if name != "__version__"
}
DEFINITIONS = {
    name: item
    for name, item in PUBLIC.items()
    if inspect.isclass(item) or inspect.isroutine(inspect.unwrap(item))
}
MODULES = [module.name for module in pkgutil.walk_packages(gtd.__path__, "gtd_jax.")]


def sections(item):
    parts = re.split(
        r"^(Args|Attributes|Returns|Raises|Examples):$", inspect.getdoc(item), flags=re.M
    )
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring_of_its_own(name):
    item = PUBLIC[name]
    text = vars(item).get("__doc__") if inspect.isclass(item) else item.__doc__
    assert text
    assert text != type(item).__doc__, "it shows the docstring of its class"
    assert not text.startswith(name.rpartition(".")[2] + "("), "it shows a made-up signature"


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_public_definition_gives_its_arguments_its_result_and_an_example(name):
    item = DEFINITIONS[name]
    found = sections(item)
    assert ">>>" in found.get("Examples", "")
    if inspect.isclass(item):
        assert found.keys() & {"Args", "Attributes"}
        return
    signature = inspect.signature(item)
    for parameter in signature.parameters:
        assert re.search(rf"^    \**{parameter}:", found.get("Args", ""), flags=re.M), parameter
    assert ("Returns" in found) == (signature.return_annotation not in (None, "None"))


@pytest.mark.parametrize(
    "module",
    [name for name in MODULES if ">>>" in inspect.getsource(importlib.import_module(name))],
)
@pytest.mark.slow
def test_the_examples_hold(module, tmp_path, monkeypatch):
    if "gymnax" in module:
        pytest.importorskip("gymnax")
    monkeypatch.chdir(tmp_path)
    outcome = doctest.testmod(importlib.import_module(module))
    assert outcome.attempted
    assert not outcome.failed
