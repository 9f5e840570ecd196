"""mypy catches mistakes in a user's script, and raises no alarm on the manual's code."""

import re

import pytest
from mypy import api

from tests.helpers import ROOT
from tests.test_docs import PAGES, blocks

pytestmark = pytest.mark.slow

START = """import gtd_jax as gtd
walk, hyper = gtd.problems.random_walk(), {"alpha": [0.1, 0.2], "eta": 1}
result = gtd.sweep(gtd.tdc, walk, hyper, seeds=2, steps=9)
t = gtd.Transition(phi=[1, 0], reward=1, discount=0.9, next_phi=[0, 1])
"""
MISTAKES = [
    "gtd.sweep(walk, gtd.tdc, hyper, seeds=2, steps=9)",
    "gtd.sweep(gtd.tdc, hyper, walk, seeds=2, steps=9)",
    "gtd.sweep(gtd.tdc, 'random_walk', hyper, seeds=2, steps=9)",
    "gtd.sweep(gtd.tdc, gtd.problems.random_walk, hyper, seeds=2, steps=9)",
    "gtd.sweep(gtd.tdc, walk, 0.1, seeds=2, steps=9)",
    "gtd.sweep(gtd.tdc, walk, hyper, seeds='2', steps=9)",
    "gtd.sweep(gtd.tdc, walk, hyper, seeds=2, steps=9, curve_points='some')",
    "gtd.swep(gtd.tdc, walk, hyper, seeds=2, steps=9)",
    "gtd.save('td.nc', result)",
    "gtd.rerun(result, gtd.tdc, walk, stepz=5)",
    "gtd.agent(gtd.td, 'greedy')",
    "gtd.agent(gtd.td, target='greedy')",
    "gtd.regularize('tdc')",
    "gtd.problems.from_gymnasium('FrozenLake-v1', discount=0.9, target='greedy')",
    "gtd.problems.from_gymnax('CartPole-v1', discount=0.9, features=abs, target='greedy')",
    "gtd.Transition(phi=[1], reward=1, discount=0.9, next_phi=[0], roh=2)",
    "gtd.Transition(phi=[1], reward=1, discount=0.9)",
    "t.replace(rewards=1)",
    "t.next_ph",
    "gtd.plot.sensitivity(gtd.tdc)",
]


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """By script, the lines that mypy objects to."""
    folder = tmp_path_factory.mktemp("scripts")
    scripts = {"mistakes": START + "\n".join(MISTAKES)}
    scripts |= {f"page_{page.stem}": "\n".join(blocks(page)) for page in PAGES}
    for name, code in scripts.items():
        (folder / f"{name}.py").write_text(code, encoding="utf-8")
    (folder / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\ncache_dir = {folder}/cache\nfollow_imports = silent\n"
        "ignore_missing_imports = True\ncheck_untyped_defs = True\n"
    )
    output, trouble, _ = api.run([f"--config-file={folder}/mypy.ini", str(folder)])
    assert not trouble
    return re.findall(r"(\w+)\.py:(\d+): error: (.*)", output)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_caught(mistake, errors):
    line = START.count("\n") + 1 + MISTAKES.index(mistake)
    assert ("mistakes", str(line)) in {error[:2] for error in errors}


def test_there_is_no_false_alarm(errors):
    alarms = [
        error for error in errors if error[0] != "mistakes" or int(error[1]) <= START.count("\n")
    ]
    assert not alarms, "\n".join(map(" ".join, alarms))
