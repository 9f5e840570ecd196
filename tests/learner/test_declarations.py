"""Ranges, integers, dtypes and directions are declared, and never guessed."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gtd_jax as gtd
from tests.helpers import near, one_state, random_stream, replay, run, sweep, user_algorithm


class Ring(NamedTuple):
    theta: jax.Array
    recent: jax.Array
    count: jax.Array


class Annotations(NamedTuple):
    alpha: Annotated[float, gtd.Hyper(at_least=0, at_most=2)]
    window: "int" = 3
    beta: float = 0.0


def add_recent_rewards(params, state, t):
    recent = state.recent.at[state.count % params.window].set(t.reward + params.beta)
    return Ring(state.theta + params.alpha * recent.sum(), recent, state.count + 1)


def ring(params):
    return gtd.Algorithm(
        "ring", params, lambda p, theta: Ring(theta, jnp.zeros(p.window), 0), add_recent_rewards
    )


DECLARED = gtd.hyperparameters(
    alpha=gtd.Hyper(at_least=0, at_most=2), window=gtd.Hyper(3, integer=True), beta=0.0
)


def test_integers_are_sizes_and_can_be_swept_and_a_name_implies_no_range():
    grid = {"alpha": [1, 0.5], "window": [3, 1], "beta": [0, -2]}
    result = sweep(ring(Annotations), one_state(), grid, seeds=1, steps=5, weights=True)
    expected = np.einsum("i,j,k", [1, 0.5], [1 + 2 + 3 + 3 + 3, 5], [1, -1])
    np.testing.assert_allclose(result.theta.squeeze(), expected)
    fresh = gtd.rerun(
        result.sel(window=1), ring(Annotations), one_state(), weights=True, progress=False
    )
    np.testing.assert_allclose(fresh.theta.squeeze(), expected[:, 1])


@pytest.mark.parametrize("params", [Annotations, DECLARED])
def test_declarations_are_enforced_and_pass_to_an_agent(params):
    for algorithm in (ring(params), gtd.agent(ring(params))):
        with pytest.raises(ValueError, match=r"alpha must lie in \[0, 2\]"):
            run(algorithm, {"alpha": 3}, one_state(), steps=1)
        with pytest.raises(ValueError, match=r"window is declared as an integer.*2\.5"):
            run(algorithm, {"alpha": 1, "window": 2.5}, one_state(), steps=1)


def test_an_undeclared_size_gets_advice():
    with pytest.raises(TypeError, match="integer=True"):
        run(
            ring(gtd.hyperparameters("alpha", window=3, beta=0)), {"alpha": 1}, one_state(), steps=1
        )


def test_a_new_default_keeps_the_declared_range():
    parts = gtd.td.parts.directions
    mine = gtd.from_parts(
        "mine", **parts, trace=gtd.traces.standard, hyper={"lam": 0.5, "alpha": 0.1}
    )
    assert mine.params() == (0.1, 0.5)
    with pytest.raises(ValueError, match=r"lam.*\[0, 1\]"):
        mine.params(lam=2)


def test_a_leaf_that_starts_as_an_int_keeps_the_floats_that_reach_it_later():
    def update(params, state, t):
        return gtd.State(state.theta + state.v, t.reward, state.w)

    delay = gtd.Algorithm(
        "delay", gtd.hyperparameters(), lambda p, theta: gtd.State(theta, 0, 0), update
    )
    assert run(delay, {}, one_state(0.25), steps=4).state.theta == 0.5


@pytest.mark.parametrize(
    "algorithm", [gtd.td, gtd.lstd, gtd.hybrid_gq], ids=lambda algorithm: algorithm.name
)
def test_a_bare_update_refuses_a_batch_as_long_as_the_features(algorithm):
    params = algorithm.params(**dict.fromkeys(algorithm.params._fields[:1], 0.1))
    batch = jax.tree.map(lambda column: column[:4], random_stream(n=4))
    with pytest.raises(ValueError, match="one transition"):
        algorithm.update(params, algorithm.init(params, np.zeros(4)), batch)
    with pytest.raises(ValueError, match="one transition"):
        gtd.td_error(np.zeros(4), batch)


@pytest.mark.parametrize(
    "optimizer", [optax.scale_by_adam, optax.scale, lambda rate: optax.sgd(0.1)]
)
def test_an_optimiser_must_descend_at_its_rate(optimizer):
    with pytest.raises(ValueError, match="does not descend"):
        gtd.with_optimizer(gtd.td, optimizer)


def test_an_optimiser_takes_arrays_by_value():
    def masked(rate, mask):
        return optax.chain(optax.sgd(rate), optax.stateless(lambda steps, _: steps * mask))

    mask = np.array([True, False, True, True])
    algorithm = gtd.with_optimizer(gtd.td, masked, mask=mask)
    assert gtd.with_optimizer(gtd.td, masked, mask=mask.copy()) is algorithm
    mask[0] = False
    assert gtd.with_optimizer(gtd.td, masked, mask=mask) is not algorithm
    theta = replay(algorithm, algorithm.params(alpha=0.1), np.zeros(4), random_stream()).theta
    assert (theta != 0).tolist() == [True, False, True, True]


def test_best_follows_the_declared_direction_and_refuses_none():
    def first(problem, theta):
        return theta[0]

    metrics = {"value": "value", "own": first, "up": gtd.Metric(first, better="higher")}
    result = sweep(
        user_algorithm(),
        one_state(),
        {"alpha": [0.01, 0.1, 90]},
        seeds=1,
        steps=20,
        metrics=metrics,
    )
    assert result.up_final[-1] == -np.inf
    assert gtd.stats.best(result, "up").alpha == 0.1
    for name in ("value", "own"):
        with pytest.raises(ValueError, match="no direction"):
            gtd.stats.best(result, name)
        assert gtd.stats.best(result, name, better="higher").alpha == 0.1
        assert gtd.stats.best(result, name, better="lower").alpha == 0.01
        (line,) = gtd.plot.learning_curves(result.sel(alpha=0.1), metric=name).lines
        assert line.get_ydata()[-1] == near(result.up_final[1, 0])
