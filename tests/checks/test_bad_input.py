import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import problems
from gtd_jax.engine import driver
from tests.helpers import UserState, mdp_arrays, sweep, user_algorithm, walk

NAN = float("nan")
# The behaviour's episodes end, but the target never takes the action that ends them.
ENDING = np.broadcast_to(np.array([False, True])[:, None], (4, 2, 4))
NO_VALUES = problems.from_arrays(**mdp_arrays(discount=1, terminal=ENDING, target=[0] * 4))
FORGETS_RHO = dataclasses.replace(
    user_algorithm(),
    name="forgetful",
    update=jax.jit(
        lambda p, s, t: s._replace(theta=s.theta + p.alpha * gtd.td_error(s.theta, t) * t.phi)
    ),
)
NEEDS_BEHAVIOUR = dataclasses.replace(
    user_algorithm(), update=lambda p, s, t: s._replace(w=t.rho * t.next_phi_behaviour + s.w)
)
CHANGES_SHAPE = dataclasses.replace(
    user_algorithm(), update=lambda p, s, t: UserState(s.theta, s.w[0])
)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hyper": {"alpha": 0.1, "etta": 1}}, "unknown hyper-parameter 'etta'"),
        ({"hyper": {"eta": 1}}, "missing hyper-parameter 'alpha'"),
        ({"algorithm": gtd.td, "hyper": {"alpha": 0.1, "eta": 1}}, "'eta': td takes"),
        ({"hyper": {"alpha": []}}, "alpha.*empty"),
        ({"hyper": {"alpha": [0.1, 0.2, 0.1]}}, "alpha.*repeated value 0.1"),
        ({"hyper": {"alpha": [0.1, NAN]}}, "alpha.*NaN"),
        ({"hyper": {"alpha": NAN}}, "alpha.*NaN"),
        ({"hyper": {"alpha": np.inf}}, "alpha.*finite"),
        ({"hyper": {"alpha": [0.1, -0.25]}}, "alpha.*negative.*-0.25"),
        ({"hyper": {"alpha": "0.1"}}, "alpha must be numbers"),
        ({"hyper": {"alpha": None}}, "alpha needs a value"),
        ({"hyper": {"alpha": np.ones((2, 2))}}, "alpha.*gtd.fixed"),
        ({"hyper": {"alpha": 0.1, "lam": 1.5}}, r"lam.*\[0, 1\].*1.5"),
        ({"hyper": {"alpha": 0.1, "lam": [None, 0.5]}}, "lam holds None"),
        ({"metrics": ["rmspe"]}, "unknown metric 'rmspe'"),
        ({"metrics": ["neu", "neu"]}, "repeated.*neu"),
        ({"metrics": [lambda problem, theta: theta[None]]}, "a scalar or a vector"),
        ({"metrics": "episode_return"}, "for agents"),
        ({"seeds": 0}, "seeds=0"),
        ({"seeds": [1, 2, 1]}, "seeds.*repeated"),
        ({"seeds": [0.5]}, "seeds must be whole"),
        ({"seeds": [-1]}, "seeds must be whole"),
        ({"steps": 0}, "steps=0"),
        ({"steps": 2.5}, "steps=2.5"),
        ({"steps": None}, "steps or episodes"),
        ({"episodes": 5}, "steps or episodes"),
        ({"curve_points": -1}, "curve_points=-1"),
        ({"curve_points": "some"}, "curve_points='some'"),
        ({"steps": 10**9, "seeds": 10**4, "curve_points": "all"}, r"GB of memory.*curve_points"),
        (
            {"problem_or_grid": problems.baird(), "steps": None, "episodes": 3},
            "episodes=3.*never end",
        ),
        ({"problem_or_grid": NO_VALUES, "metrics": "rmsve"}, "true values do not exist"),
        ({"problem_or_grid": walk}, "expected a problem"),
        ({"algorithm": "gq"}, "gtd.Algorithm"),
        ({"algorithm": gtd.etd}, "etd does not apply"),
        (
            {"algorithm": gtd.hybrid_gq, "problem_or_grid": problems.baird()},
            "hybrid_gq does not apply",
        ),
        ({"algorithm": gtd.horde(gtd.td)}, "many predictions"),
        ({"algorithm": FORGETS_RHO, "problem_or_grid": problems.baird()}, "forgetful.*off-policy"),
        (
            {"algorithm": NEEDS_BEHAVIOUR, "problem_or_grid": problems.baird()},
            "mine.*next_phi_behaviour",
        ),
        ({"algorithm": CHANGES_SHAPE}, "must return a state like"),
        (
            {"problem_or_grid": gtd.problem_grid(lambda seed: walk(), seed=[1])},
            "'seed' would name two",
        ),
        ({"executor": "dask"}, "concurrent.futures.Executor"),
    ],
)
def test_sweep_refuses_before_any_work(changes, message, monkeypatch):
    monkeypatch.setattr(driver, "_prepared", None)
    good = {
        "algorithm": gtd.gq,
        "problem_or_grid": walk(),
        "hyper": {"alpha": 0.1},
        "seeds": 2,
        "steps": 10,
    }
    with pytest.raises(ValueError, match=message):
        sweep(**good | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"discount": 1.25}, "discount.*1.25"),
        ({"transitions": np.full((4, 2, 4), 0.3)}, r"transitions\[0, 0\] sums to 1.2"),
        ({"transitions": np.full((4, 2, 3), 1 / 3)}, "transitions has shape"),
        ({"behaviour": [[1.5, -0.5]] * 4}, "behaviour.*negative"),
        ({"behaviour": [[1, 0]] * 4}, "target policy takes action 1 in state 0"),
        ({"target": [[0.5, 0.4]] * 4}, "target.*sum to 1"),
        ({"rewards": np.full((4, 2, 4), NAN)}, "rewards.*NaN"),
        ({"rewards": np.zeros(4)}, "rewards has shape"),
        ({"features": np.ones((3, 2))}, "features has shape"),
        ({"features": [[1, 2], [1], [1], [1]]}, "features must be numbers"),
        ({"start": [1, 1, 0, 0]}, "start.*sum to 1"),
        ({"terminal": [3]}, "terminal must be a mask"),
        ({"terminal": [1, 0, 0, 0]}, "start must be 0 in terminal"),
        ({"initial_weights": [1, 2]}, "initial_weights has shape"),
    ],
)
def test_from_arrays_refuses(changes, message):
    with pytest.raises(ValueError, match=message):
        problems.from_arrays(**mdp_arrays(**changes))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: walk("invertd"), "'invertd'.*'inverted'"),
        (lambda: walk(behaviour=50), "behaviour.*50"),
        (lambda: gtd.horde(3), "horde needs a gtd.Algorithm"),
        (lambda: problems.from_environment(None, discount=1, horizon=None), "horizon must be"),
        (lambda: gtd.problem_grid(walk, targt=[0.1]), "targt"),
        (lambda: gtd.gq.params(alpha=-1), "alpha"),
        (lambda: gtd.gq.params(alfa=1), "alfa"),
        (lambda: gtd.metrics.rmspbe(walk(), np.ones(3)), "theta has shape"),
        (lambda: NO_VALUES.true_values, "do not exist"),
        (lambda: gtd.run(gtd.td, {"alpha": 0.1}, walk(), 0, steps=5), "jax.random.key"),
        (
            lambda: gtd.run(
                gtd.td, {"alpha": 0.1}, problems.collision(), jax.random.key(0), steps=5
            ),
            "member",
        ),
        (lambda: gtd.Algorithm("mine", dict, print, print), "NamedTuple"),
    ],
)
def test_other_calls_refuse(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_algorithm_may_ignore_the_policy_on_policy_or_by_choice():
    opted_out = dataclasses.replace(FORGETS_RHO, ignores_policy=True)
    for algorithm, target in [(FORGETS_RHO, 0.5), (opted_out, 0.9)]:
        run = gtd.run(
            algorithm,
            {"alpha": 0.1},
            problems.random_walk(target=target),
            jax.random.key(0),
            steps=50,
        )
        assert run.state.theta.any()


def test_every_way_to_write_an_axis_means_the_same():
    def result(eta, seeds, alpha=(0.1, 0.3), steps=20):
        return sweep(gtd.gq, walk(), {"alpha": alpha, "eta": eta}, seeds=seeds, steps=steps)

    expected = result([1.0, 2.0], 2)
    for form in (tuple, np.array, jnp.array, np.float32, lambda x: range(x[0], x[-1] + 1)):
        xr.testing.assert_equal(result(form([1, 2]), form([0, 1])), expected)
    xr.testing.assert_equal(result([1, 2], np.int64(2), jnp.array([0.1, 0.3]), 2e1), expected)
