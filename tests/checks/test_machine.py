import types

import jax
import numpy as np
import pytest
import scipy.sparse

import gtd_jax as gtd
from gtd_jax.checks import machine
from tests.helpers import mdp_arrays, run, sweep


@pytest.fixture
def container(tmp_path, monkeypatch):
    def make(membership, **files):
        for name, text in {"cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(64), raising=False)
    return make


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", {"memory.max": "100000000\n", "cpu.max": "250000 100000\n"}),
        (
            "0::/job/step\n",
            {"job/step/memory.max": "max", "job/memory.max": "100000000", "job/cpu.max": "3 1"},
        ),
        (
            "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n",
            {
                "memory/memory.limit_in_bytes": "100000000",
                "cpu/cpu.cfs_quota_us": "3",
                "cpu/cpu.cfs_period_us": "1",
            },
        ),
    ],
    ids=["version 2", "a parent's", "version 1"],
)
def test_a_containers_limits_count(container, membership, files):
    container(membership, **files)
    assert (machine.memory(), machine.cores()) == (1e8, 3)
    with pytest.raises(ValueError, match=r"may use 0\.1 GB.*Lower"):
        sweep(gtd.td, gtd.problems.baird(), {"alpha": 0.1}, seeds=10**5, steps=1000)


def test_no_limit(container):
    container("0::/\n", **{"memory.max": "max", "cpu.max": "max 100000"})
    assert machine.cores() == 64
    assert machine.memory() > 1e8


def wide():
    table = gtd.Sparse(np.arange(4)[:, None], np.ones((4, 1)), 10**6)
    return gtd.problems.from_arrays(**mdp_arrays(features=table))


@pytest.mark.parametrize(
    "call",
    [
        lambda: gtd.problems.random_mdp(states=10**6),
        lambda: gtd.problems.random_mdp(features=2 * 10**9, states=1000),
        lambda: gtd.problems.boyan_chain(10**6),
        lambda: gtd.problems.from_arrays(**mdp_arrays(transitions=[scipy.sparse.eye(10**6)] * 2)),
        lambda: run(gtd.lstd, {}, wide(), steps=1),
        lambda: gtd.run_grid(gtd.td, wide(), {"alpha": 0.1}, seeds=10**6, steps=1),
        lambda: gtd.experience(
            gtd.problems.random_mdp(features=1000), jax.random.key(0), steps=10**9
        ),
        lambda: gtd.exact.sweep(
            gtd.td, gtd.problems.baird(), {"alpha": np.arange(999)}, steps=10**9
        ),
    ],
)
def test_what_is_too_large_is_refused_with_what_to_lower(call):
    with pytest.raises(ValueError, match=r"GB of memory.*Lower"):
        call()


def test_the_memory_is_known_on_windows(monkeypatch):
    monkeypatch.setattr(machine, "sys", types.SimpleNamespace(platform="win32"))
    with pytest.raises(ValueError, match="GB of memory"):
        machine.fits_memory(1e15, "a petabyte", "Lower it")


def test_a_limit_on_the_address_space_counts(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda kind: (10**6, 10**6))
    assert machine.memory() == 10**6
