import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest

import gtd_jax as gtd
from gtd_jax.sweeping import planning
from tests.helpers import GRID, HYPER, sweep

matplotlib.use("Agg")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Thousands of live kernels would exhaust the memory maps that a process may have."""
    yield
    jax.clear_caches()


@pytest.fixture
def plans(monkeypatch):
    """The plans of the sweeps that the test runs."""
    made, plan = [], planning.plan
    monkeypatch.setattr(planning, "plan", lambda *args: made.append(plan(*args)) or made[-1])
    return made


@pytest.fixture(scope="session")
def gq():
    return sweep(gtd.gq, GRID, HYPER, seeds=20, steps=300, curve_points=11)


@pytest.fixture(scope="session")
def td():
    return sweep(gtd.td, GRID, {"alpha": HYPER["alpha"]}, seeds=20, steps=300, curve_points=11)
