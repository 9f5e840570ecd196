import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest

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
