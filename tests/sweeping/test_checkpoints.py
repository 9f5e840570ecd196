import functools
import resource
import signal
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax.engine import chunks, driver
from gtd_jax.engine.backends import tiling
from tests.helpers import ROOT, sweep, user_algorithm, walk

# One run, too long to finish before the test has had its way with it.
LONG_RUN = """
import signal, sys, gtd_jax as gtd
from gtd_jax.engine import driver
driver._SAVE_SECONDS = 0  # a fast machine would finish before the first save
signal.signal(signal.SIGINT, signal.default_int_handler)
gtd.sweep(gtd.gq, gtd.problems.random_walk_with_actions("dependent"), {"alpha": 0.01}, seeds=1,
          steps=int(sys.argv[2]), checkpoint=sys.argv[1], progress=False)
"""
LONG = 150_000_000


def long_run(**options):
    return sweep(gtd.gq, walk("dependent"), {"alpha": 0.01}, seeds=1, steps=LONG, **options)


def small(folder, algorithm=gtd.gq, alpha=(0.1, 0.2, 5.0, 0.3), problem=None, **options):
    options = {"seeds": 6, "steps": 100, "weights": True} | options
    return sweep(algorithm, problem or walk(), {"alpha": alpha}, checkpoint=folder, **options)


@pytest.fixture
def started(monkeypatch):
    """The step from which each task of the test's sweeps sets out."""
    steps, run = [], chunks.Task.run
    monkeypatch.setattr(
        chunks.Task,
        "run",
        lambda task, at, *arguments: steps.append(at.steps) or run(task, at, *arguments),
    )
    monkeypatch.setattr(tiling, "CPU_BYTES", 1)  # the smallest tiles
    return steps


@pytest.fixture
def child(tmp_path):
    """A process in the midst of `long_run`, with some of it saved."""
    process = subprocess.Popen(
        [sys.executable, "-c", LONG_RUN, tmp_path, str(LONG)], cwd=ROOT, stderr=subprocess.DEVNULL
    )
    try:
        while not list(tmp_path.glob("*.piece")):
            assert process.poll() is None
            time.sleep(0.02)
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_a_killed_run_goes_on_to_the_same_numbers(child, tmp_path, started):
    child.send_signal(signal.SIGSTOP)
    with pytest.raises(ValueError, match="in use"):
        long_run(checkpoint=tmp_path)
    child.kill()
    assert child.wait() == -signal.SIGKILL
    resumed = long_run(checkpoint=tmp_path)
    assert 0 < started[0] < LONG
    xr.testing.assert_identical(resumed, long_run())


WITH_REPLAY = """
import gtd_jax as gtd
agent = gtd.deep.replay_qrc(gtd.networks.mlp([32, 32]))
result = gtd.sweep(agent, gtd.problems.random_walk(), {"alpha": 1e-4}, seeds=1, steps=300_000,
                   weights=True, checkpoint=folder, progress=False)
"""


@pytest.mark.release
def test_a_killed_run_with_replay_goes_on_to_the_same_numbers(tmp_path, started):
    process = subprocess.Popen([sys.executable, "-c", f"folder = {str(tmp_path)!r}{WITH_REPLAY}"])
    while not list(tmp_path.glob("*.piece")):
        assert process.poll() is None
        time.sleep(0.02)
    process.kill()
    process.wait()
    exec(WITH_REPLAY, resumed := {"folder": tmp_path})
    assert 0 < started[0] < 300_000
    exec(WITH_REPLAY, namespace := {"folder": None})
    xr.testing.assert_identical(resumed["result"], namespace["result"])


@pytest.mark.slow
def test_ctrl_c_stops_the_run_and_keeps_its_progress(child, tmp_path):
    child.send_signal(signal.SIGINT)
    assert child.wait(timeout=60) == -signal.SIGINT
    (piece,) = tmp_path.glob("*.piece")
    assert b"carry" in piece.read_bytes()


def test_only_missing_and_damaged_pieces_are_computed_again(tmp_path, started):
    first, pieces = small(tmp_path), sorted(tmp_path.glob("*.piece"))
    assert len(pieces) >= 6
    content = bytearray(pieces[0].read_bytes())
    content[len(content) // 2] ^= 1
    pieces[0].write_bytes(content)
    pieces[1].write_bytes(b"")
    pieces[2].write_bytes(pieces[3].read_bytes())
    pieces[4].unlink()
    started.clear()
    xr.testing.assert_identical(small(tmp_path), first)
    assert started.count(0) == 4


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path, started, monkeypatch):
    limits, finished = resource.getrlimit(resource.RLIMIT_FSIZE), driver.Finished

    def fill_the_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        return finished(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(driver, "Finished", fill_the_disk)
        try:
            with pytest.raises(OSError, match="too large"):
                small(tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list(tmp_path.glob("*.piece"))) == 1
    assert not list(tmp_path.glob(".*"))
    xr.testing.assert_identical(small(tmp_path), small(None))


def test_a_resume_keeps_its_tiles_on_another_number_of_cores(tmp_path, monkeypatch):
    first = small(tmp_path, steps=None, episodes=20)
    next(tmp_path.glob("*.piece")).unlink()
    monkeypatch.setattr("gtd_jax.engine.workers.cores", lambda: 5)
    xr.testing.assert_identical(small(tmp_path, steps=None, episodes=20), first)


@pytest.mark.parametrize(("moments", "backend"), [(jnp.float32, "native"), (jnp.bfloat16, "XLA")])
def test_an_interrupted_state_of_any_dtype_goes_on(moments, backend, tmp_path, monkeypatch):
    algorithm, run = gtd.with_optimizer(gtd.td, optax.adam, mu_dtype=moments), chunks.Task.run
    sweep = functools.partial(
        small, algorithm=algorithm, alpha=np.linspace(0.01, 0.1, 11), steps=99
    )

    def one_call_only(task, at, seconds, processor):
        return (
            run(task, at._replace(steps_per_call=40), 0.0, processor)
            if not at.steps
            else interrupt()
        )

    def interrupt():
        signal.default_int_handler(0, None)

    with monkeypatch.context() as patch:
        patch.setattr(chunks.Task, "run", one_call_only)
        patch.setattr(driver, "_SAVE_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            sweep(tmp_path)
    assert list(tmp_path.glob("*.piece"))
    xr.testing.assert_identical(resumed := sweep(tmp_path), sweep(None))
    assert resumed.backend.startswith(backend)


def clipped(limit, name="mine"):
    return user_algorithm(lambda delta: jnp.clip(delta, -limit, limit), name)


ORIGINAL = clipped(1000.0)


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"algorithm": clipped(1001.0)}, "update function"),
        ({"alpha": [0.1, 0.2]}, "hyper-parameter alpha"),
        ({"seeds": 7}, "seeds"),
        ({"steps": 101}, r"steps \(was 100, is 101\)"),
        ({"problem": walk(target=0.6)}, "problems"),
        ({"metrics": "neu"}, "metrics"),
    ],
)
def test_a_different_sweep_is_refused_with_the_difference(changes, difference, tmp_path):
    small(tmp_path, ORIGINAL)
    with pytest.raises(ValueError, match=f"differ in: .*{difference}"):
        small(tmp_path, **{"algorithm": ORIGINAL} | changes)


def test_the_same_computation_resumes_under_another_name(tmp_path, started):
    first = small(tmp_path, clipped(1000.0))
    started.clear()
    xr.testing.assert_equal(small(tmp_path, clipped(1000.0, "renamed")), first)
    assert not started


def test_an_edit_to_a_function_in_a_list_of_settings_is_refused(tmp_path):
    def direction(params, state, t, e):
        return params.squash(gtd.td_error(state.theta, t)) * e.vector

    rule = gtd.from_parts("squashed", theta=direction, hyper={"squash": jnp.tanh})

    def clipping(limit):
        settings = [{"alpha": 0.1, "squash": functools.partial(jnp.minimum, limit)}]
        return sweep(rule, walk(), settings, seeds=1, steps=20, checkpoint=tmp_path)

    xr.testing.assert_equal(clipping(1.0).rmspbe, clipping(1.0).rmspbe)
    with pytest.raises(ValueError, match="different sweep"):
        clipping(0.01)


def test_a_kept_state_comes_out_of_a_checkpoint_in_its_dtypes(tmp_path):
    learner = gtd.with_optimizer(gtd.td, optax.adam, mu_dtype=jnp.bfloat16)
    first, second = (small(tmp_path, learner, 0.1, keep_state=True) for _ in range(2))
    xr.testing.assert_identical(second.astype(float), first.astype(float))
    assert second.dtypes == first.dtypes


@pytest.mark.parametrize("name", ["sweep.json", "lock", "tile-000000.piece", "algorithms.json"])
@pytest.mark.parametrize("text", ['{"notes": "my study"}', '["td", "gq"]', "my notes"])
def test_no_file_of_the_users_is_written_over(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"would write over .*{name}"):
        small(tmp_path, [gtd.gq] if name == "algorithms.json" else gtd.gq)
    assert (tmp_path / name).read_text() == text


def test_the_pieces_still_count_once_a_damaged_manifest_is_moved_away(tmp_path, started):
    first = small(tmp_path)
    (tmp_path / "sweep.json").write_text('{"swe')
    with pytest.raises(ValueError, match="is damaged"):
        small(tmp_path)
    (tmp_path / "sweep.json").unlink()
    started.clear()
    xr.testing.assert_identical(small(tmp_path), first)
    assert not started
