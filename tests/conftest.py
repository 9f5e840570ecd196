import gc
import os

import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest

import gtd_jax as gtd
from gtd_jax.engine.backends import choice, devices
from tests.engine.simulator import Simulator
from tests.helpers import GRID, HYPER, sweep

matplotlib.use("Agg")


def pytest_addoption(parser):
    parser.addoption("--quick-compiler", action="store_true", help="compile sooner, run slower")


def pytest_configure(config):
    """Tests spend most of their time tracing and compiling, and this halves it."""
    gc.set_threshold(100_000, 50, 100)
    if config.option.quick_compiler:
        flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
        flags += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
        os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags]).strip()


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
    made, plan = [], choice.plan
    monkeypatch.setattr(choice, "plan", lambda *args: made.append(plan(*args)) or made[-1])
    return made


@pytest.fixture(autouse=True)
def _no_fall_back_was_told():
    choice.told.clear()


@pytest.fixture
def gpu(monkeypatch):
    """A simulated one, on which sweeps with `backend="gpu"` run."""
    simulator = Simulator()
    monkeypatch.setattr(devices, "gpus", lambda *_: [simulator])
    return simulator


@pytest.fixture(scope="session")
def gq():
    return sweep(gtd.gq, GRID, HYPER, seeds=20, steps=300, curve_points=11)


@pytest.fixture(scope="session")
def td():
    return sweep(gtd.td, GRID, {"alpha": HYPER["alpha"]}, seeds=20, steps=300, curve_points=11)
