import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest

from gtd_jax.sweeping import planning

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
