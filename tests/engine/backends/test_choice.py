"""Which back end runs, and what the caller hears of that."""

import enum
import functools
import re
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from experiments.workloads import CartPole
from gtd_jax.engine.backends import checking, devices, processors
from gtd_jax.engine.compiler.targets import cuda, host
from gtd_jax.tracing.host import host_device
from tests.engine.backends.test_cuda import interrupted
from tests.engine.test_engine import EXPECTED, counting, forget_programs, totals
from tests.helpers import sweep, walk

UNKNOWN = counting(
    lambda total: total + 0 * jax.lax.approx_max_k(total + jax.numpy.ones(2), 1)[0][0]
)
Status = enum.Enum("Status", "CUDA_SUCCESS CUDA_ERROR_NO_DEVICE")


def ran_on(batch=None, **options):
    found, backend = totals(batch or counting(), **options)
    np.testing.assert_array_equal(found, EXPECTED)
    return backend


def fell_back(batch=None):
    with pytest.warns(RuntimeWarning, match="this sweep runs on XLA"):
        return ran_on(batch)


@pytest.fixture
def _jax_on_a_gpu(monkeypatch):
    """JAX's CPU passes for one."""
    monkeypatch.setattr(processors, "kind", lambda device: "cuda")


def test_xla_can_be_asked_for(monkeypatch):
    assert ran_on(backend="xla") == 'XLA, because backend is "xla"'
    monkeypatch.setenv("GTD_JAX_CPU_TRICKS", "0")
    assert ran_on() == "XLA, because GTD_JAX_CPU_TRICKS is 0"
    assert ran_on(backend="cpu") == "native"


def test_what_is_no_back_end_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="one of 'auto', 'cpu', 'gpu', 'xla', got 'cuda'"):
        sweep(gtd.td, walk(), {"alpha": 0.1}, seeds=1, steps=5, backend="cuda")
    monkeypatch.setenv("GTD_JAX_CPU_TRICKS", "off")
    with pytest.raises(ValueError, match="0 or 1"):
        ran_on()


@pytest.mark.filterwarnings("error")
def test_an_unknown_primitive_runs_on_xla_and_is_named_in_one_warning():
    reason = "XLA, because the native back end does not know the primitive approx_top_k"
    assert fell_back(UNKNOWN) == reason == ran_on(UNKNOWN)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_a_named_processor_never_falls_back(backend, gpu):
    with pytest.raises(ValueError, match=f'backend="{backend}" cannot run.*approx_top_k'):
        ran_on(UNKNOWN, backend=backend)
    with jax.disable_jit(), pytest.raises(ValueError, match="jit is disabled"):
        ran_on(backend=backend)


def test_an_unknown_cpu_runs_on_xla(monkeypatch):
    monkeypatch.setattr(host, "target", host.target.__wrapped__)
    monkeypatch.setattr(host.llvm, "get_process_triple", lambda: "riscv64-unknown-linux-gnu")
    assert "x86-64 or AArch64" in fell_back()


@pytest.mark.usefixtures("_jax_on_a_gpu")
def test_a_default_gpu_runs_native_code_unless_the_cpu_is_named(gpu):
    assert ran_on(backend="cpu") == "native"
    assert not gpu.launches
    assert ran_on() == "native, on a GPU"
    assert gpu.launches
    assert fell_back(UNKNOWN).endswith("approx_top_k")


@pytest.mark.usefixtures("_jax_on_a_gpu")
def test_without_the_extra_a_gpu_uses_xla_and_says_once_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    batch = counting()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert "extra cuda is not installed" in ran_on(batch) == ran_on(batch)
    assert ['pip install ".[cuda]"' in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ValueError, match=r'pip install "\.\[cuda\]"'):
        ran_on(batch, backend="gpu")


def missing(*_):
    raise RuntimeError("libcuda.so.1 was not found")


@pytest.mark.usefixtures("_jax_on_a_gpu")
@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (missing, "libcuda.so.1 was not found"),
        (lambda _: (Status.CUDA_ERROR_NO_DEVICE,), "CUDA_ERROR_NO_DEVICE"),
        (lambda _: (Status.CUDA_SUCCESS,), "it is for CUDA 11, and must be for 12 or later"),
    ],
    ids=["missing", "no GPU", "old"],
)
def test_a_useless_driver_means_xla(start, cause, monkeypatch):
    driver = types.SimpleNamespace(
        cuInit=start, cuDriverGetVersion=lambda: (Status.CUDA_SUCCESS, 11_080)
    )
    monkeypatch.setitem(sys.modules, "cuda.bindings", types.SimpleNamespace(driver=driver))
    monkeypatch.setattr(cuda, "libdevice", lambda: None)
    assert fell_back() == f"XLA, because NVIDIA's driver cannot be used: {cause}"


@pytest.mark.usefixtures("_jax_on_a_gpu")
@pytest.mark.parametrize("call", ["load", "launch"])
def test_code_that_the_driver_rejects_means_xla_and_a_warning(call, gpu, monkeypatch):
    def reject(*_):
        raise devices.DriverError("CUDA_ERROR_INVALID_PTX")

    monkeypatch.setattr(gpu, call, reject)
    batch = counting()
    with pytest.warns(RuntimeWarning, match="failed with .*INVALID_PTX"):
        assert "INVALID_PTX" in ran_on(batch)
    with pytest.raises(ValueError, match="INVALID_PTX"):
        ran_on(batch, backend="gpu")


def test_the_check_needs_no_cpu_among_jaxs_platforms(gpu, monkeypatch):
    def only_the_default(backend=None):
        if backend:
            raise RuntimeError(f"Unknown backend {backend}")
        return jax.devices()

    monkeypatch.setattr(jax, "local_devices", only_the_default)
    host_device.cache_clear()
    try:
        assert ran_on(backend="gpu") == "native, on a GPU"
        assert host_device() not in jax.devices()
    finally:
        host_device.cache_clear()


@pytest.mark.slow
def test_rerun_and_evaluate_take_a_back_end():
    agent, problem = gtd.agents.q_learning, walk()
    trained = sweep(agent, problem, {"alpha": 0.1}, seeds=1, steps=20, keep_state=True)
    options = {"progress": False, "backend": "xla"}
    assert gtd.rerun(trained, agent, problem, **options).backend.startswith("XLA")
    assert gtd.evaluate(agent, trained, problem, steps=5, **options).backend.startswith("XLA")


@pytest.mark.parametrize(
    ("backend", "difference"),
    [("xla", r"back end \(was native, is XLA\)"), ("gpu", r"platform \(was cpu, is gpu\)")],
)
def test_a_checkpoint_goes_on_only_where_it_rounds_alike(backend, difference, gpu, tmp_path):
    arguments, options = (gtd.td, walk(), {"alpha": 0.1}), {"seeds": 1, "steps": 5}
    first = sweep(*arguments, **options, checkpoint=tmp_path)
    xr.testing.assert_identical(
        sweep(*arguments, **options, checkpoint=tmp_path, backend="cpu"), first
    )
    with pytest.raises(ValueError, match=difference):
        sweep(*arguments, **options, checkpoint=tmp_path, backend=backend)


@pytest.mark.slow
def test_a_resumed_or_merged_result_names_every_back_end(gpu, tmp_path, monkeypatch):
    call = functools.partial(sweep, gtd.td, walk(), {"alpha": 0.1}, steps=30)
    parts = [call(seeds=[k], backend=name) for k, name in enumerate(["cpu", "gpu", "xla"])]
    assert gtd.merge(parts).backend == 'XLA, because backend is "xla"; native; native, on a GPU'

    interrupted(tmp_path, monkeypatch, functools.partial(call, seeds=1))
    assert gtd.load_checkpoint(tmp_path).backend == "native"
    monkeypatch.setattr(checking, "fits_memory", lambda tile: False)
    forget_programs()
    with pytest.warns(RuntimeWarning):
        resumed = call(seeds=1, checkpoint=tmp_path)
    assert re.fullmatch("XLA, because .*; native", resumed.backend)


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"steps": 60}, {"episodes": 5}])
def test_on_xla_too_an_agent_does_not_depend_on_its_grid(length, tmp_path, monkeypatch):
    problem = gtd.problems.from_environment(CartPole(), discount=0.99, time_limit=20)
    agent, options = gtd.deep.qrc(gtd.networks.mlp([16])), {"weights": True, "backend": "xla"}
    call = functools.partial(sweep, agent, problem, **options, **length)
    whole = functools.partial(call, {"alpha": [1e-3, 3e-3, 1e-2], "lam": [0.5, 0.8]}, seeds=5)
    interrupted(tmp_path, monkeypatch, whole)
    alone = call({"alpha": [1e-2], "lam": [0.8]}, seeds=[3])
    xr.testing.assert_equal(
        whole(checkpoint=tmp_path).sel(alpha=[1e-2], lam=[0.8], seed=[3]), alone
    )


def test_a_factorisation_that_xla_does_faster_goes_there_unless_it_is_rare_or_the_caller_insists():
    def largest(problem, theta):
        return jnp.linalg.eigvalsh(jnp.eye(9) * theta[0] + 1)[-1]

    def backend(**options):
        return sweep(
            gtd.td, walk(), {"alpha": 0.1}, seeds=1, steps=3, metrics=largest, **options
        ).backend

    with pytest.warns(RuntimeWarning, match="every step takes eigh of a matrix above 8 × 8"):
        assert backend().startswith("XLA")
    assert backend(errors_at="curve_points") == backend(backend="cpu") == "native"
