import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import problems
from gtd_jax.engine.compiler import lowering
from tests.helpers import (
    UserState,
    near,
    sweep,
    walk,
)


def test_run_grid_takes_traced_values():
    grid = gtd.problem_grid(problems.random_mdp, branching=[1, 3])

    @jax.jit
    def errors(alphas):
        return gtd.run_grid(
            gtd.tdc, grid, {"eta": [1, 2], "alpha": alphas}, seeds=3, steps=20
        ).mean["rmspbe"]

    expected = sweep(gtd.tdc, grid, {"eta": [1, 2], "alpha": [0.1, 0.2, 0.3]}, seeds=3, steps=20)
    np.testing.assert_allclose(errors(jnp.array([0.1, 0.2, 0.3])), expected.rmspbe_mean, rtol=1e-4)


def test_sweep_takes_mixed_shapes_and_run_grid_does_not():
    grid = gtd.problem_grid(walk, features=["inverted", "dependent", "tabular"])
    result = sweep(gtd.td, grid, {"alpha": 0.1}, seeds=2, steps=10)
    np.testing.assert_allclose(
        result.rmspbe.sel(step=0, seed=0), [0.235702, 0.190810, 0.166667], atol=1e-6
    )
    with pytest.raises(ValueError, match="one shape"):
        gtd.run_grid(gtd.td, grid, {"alpha": 0.1}, seeds=2, steps=10)


def test_new_values_do_not_recompile(monkeypatch):
    def run(alphas, targets, seeds):
        grid = gtd.problem_grid(walk, target=targets)
        sweep(gtd.recompute_td_error(gtd.gq2), grid, {"alpha": alphas}, seeds=seeds, steps=33)

    run([0.1, 0.2], [0.1, 0.2], [0, 1])
    monkeypatch.setattr(lowering, "loaded", lambda *_, **__: pytest.fail("it compiled"))
    run([1, 2], [0.5, 1.0], [7, 3])
    with pytest.raises(pytest.fail.Exception, match="it compiled"):
        run(np.linspace(0.1, 1, 40), [0.5, 1.0], [7, 3])


@pytest.mark.parametrize(
    ("points", "steps"), [(5, [0, 3, 6, 9, 12]), ("all", range(13)), (100, range(13))]
)
def test_curve_points(points, steps):
    result = sweep(gtd.td, walk(), {"alpha": 0.1}, seeds=1, steps=12, curve_points=points)
    assert result.step.values.tolist() == list(steps)
    assert result.rmspbe[0, -1] == result.rmspbe_final[0]


def test_labelled_values_fixed_arrays_and_loose_state():
    class Params(NamedTuple):
        scale: jax.Array
        mode: str = "plain"

    def update(params, state, t):
        assert params.mode == "plain"
        return UserState(
            state.theta + params.scale * gtd.td_error(state.theta, t) * t.phi, state.w + 0.5
        )

    algorithm = gtd.Algorithm("scaled", Params, lambda params, theta: UserState(theta, 0), update)
    scales = {"even": np.full(10, 0.1), "uneven": np.linspace(0, 0.2, 10)}
    labelled = sweep(algorithm, {"walk": walk()}, {"scale": scales}, seeds=2, steps=20)
    single = sweep(algorithm, walk(), {"scale": gtd.fixed(scales["uneven"])}, seeds=2, steps=20)
    td = sweep(gtd.td, walk(), {"alpha": 0.1}, seeds=2, steps=20)
    np.testing.assert_allclose(
        labelled.rmspbe.sel(problem="walk"), [td.rmspbe, single.rmspbe], rtol=1e-5
    )
    assert gtd.run(algorithm, Params(0.1), walk(), jax.random.key(0), steps=4).state.w == 2


def test_a_million_runs_go_in_tiles(plans):
    result = sweep(
        gtd.td, walk(), {"alpha": np.linspace(0, 1, 1000)}, seeds=1000, steps=5, curve_points=0
    )
    assert np.prod(plans[0].shape) < 100_000
    corner = gtd.run(gtd.td, {"alpha": 1.0}, walk(), jax.random.key(999), steps=5)
    assert result.rmspbe_mean[-1, -1] == near(corner.mean["rmspbe"], rel=1e-5)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_shown_in_a_terminal_and_not_in_a_log(terminal, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    gtd.sweep(gtd.td, walk(), {"alpha": 0.1}, seeds=1, steps=12)
    assert ("TD" in capsys.readouterr().err) == terminal
