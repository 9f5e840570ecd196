"""The first five rules for results. The sixth has test_bad_input.py."""

import jax
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import problems
from gtd_jax.engine.backends import tiling
from tests.helpers import mdp_arrays, near, sweep, user_algorithm, walk

KEY = jax.random.key(0)
SAMPLED = {
    "walk": lambda: walk("dependent", 0.3, 0.8, 0.9),
    "boyan": problems.boyan_chain,
    "baird": problems.baird,
    "collision": lambda: problems.collision(1),
    "time limit": lambda: problems.from_arrays(**mdp_arrays(1, start=[1, 0, 0, 0]), time_limit=2),
    "random": lambda: problems.random_mdp(2, branching=3, actions=3, action_values=True),
}


@pytest.mark.release
@pytest.mark.parametrize("make", SAMPLED.values(), ids=SAMPLED)
def test_the_sampler_agrees_with_the_exact_model(make, x64):
    problem, steps = make(), 300_000
    t, _ = gtd.experience(problem, KEY, steps=steps)
    table = problem.features.reshape(problem.visitation.size, -1)
    same = (table[:, None] == table).all(axis=-1)  # some states share their features
    frequencies = (np.asarray(t.phi)[:, None] == table).all(axis=-1).mean(axis=0)
    np.testing.assert_allclose(frequencies, same @ problem.visitation.ravel(), atol=0.005)

    theta = np.random.default_rng(0).normal(size=table.shape[1])
    delta = t.reward + t.discount * (t.next_phi @ theta) - t.phi @ theta
    updates = ((t.rho * delta)[:, None] * t.phi).reshape(100, -1, len(theta)).mean(axis=1)
    error = 4 * np.linalg.norm(updates.std(axis=0)) / 10
    assert (
        abs(np.linalg.norm(updates.mean(axis=0)) - gtd.metrics.neu(problem, theta) ** 0.5) < error
    )


def test_sarsa_sees_the_action_that_is_taken_next():
    t, ended = gtd.experience(walk(), KEY, steps=200)
    going_on = ~np.asarray(ended)[:-1]
    np.testing.assert_array_equal(t.next_phi_sampled[:-1][going_on], t.phi[1:][going_on])


def test_a_cell_depends_on_nothing_but_its_seed_and_problem(monkeypatch):
    def grid(**axes):
        return gtd.problem_grid(walk, features="dependent", **axes)

    hyper = {"alpha": [0.05, 0.1, 0.2], "eta": [0.5, 2]}
    full_sweep = sweep(gtd.gq, grid(target=[0.2, 0.7]), hyper, seeds=6, steps=700)
    monkeypatch.setattr(tiling, "CPU_BYTES", 1)
    reordered = {"eta": [2, 0.5], "alpha": [0.2, 0.05]}
    part = sweep(gtd.gq, grid(target=[0.7, 0.4]), reordered, seeds=[5, 2], steps=700)
    assert part.rmspbe.dims == ("target", "eta", "alpha", "seed", "step")
    assert part.seed.values.tolist() == [5, 2]
    part = part.sel(target=[0.7]).transpose(*full_sweep.rmspbe.dims)
    xr.testing.assert_allclose(part, full_sweep.reindex_like(part), rtol=1e-4)

    run = gtd.run(
        gtd.gq,
        {"alpha": 0.2, "eta": 2},
        walk("dependent", target=0.7),
        jax.random.key(5),
        steps=700,
    )
    cell = full_sweep.sel(target=0.7, alpha=0.2, eta=2, seed=5)
    np.testing.assert_allclose(
        cell.rmspbe[1:], run.metrics["rmspbe"][cell.step.values[1:] - 1], rtol=1e-4
    )
    assert cell.rmspbe_mean == near(run.metrics["rmspbe"].mean(), rel=1e-5)


def test_a_family_pairs_its_members_with_seeds():
    hyper = {"alpha": [0.01, 0.02], "lam": [0.0, 0.5]}
    result = sweep(gtd.td, problems.collision(), hyper, seeds=[4, 9, 1], steps=200, metrics="rmsve")
    run = gtd.run(
        gtd.td,
        {"alpha": 0.02, "lam": 0.5},
        problems.collision(9),
        jax.random.key(9),
        steps=200,
        metrics="rmsve",
    )
    assert result.rmsve_mean.sel(alpha=0.02, lam=0.5, seed=9) == near(run.mean["rmsve"], rel=1e-5)


def test_experience_is_the_same_in_both_precisions_and_at_any_length():
    problem = problems.random_mdp(0, branching=5)
    single, _ = gtd.experience(problem, jax.random.key(2**32 - 1), steps=5000)
    with jax.enable_x64(True):
        double, _ = gtd.experience(problem, jax.random.key(2**32 - 1), steps=6000)
        result = sweep(gtd.td, problem, {"alpha": 0.1}, seeds=1, steps=10)
    assert (single.phi.dtype, double.phi.dtype, result.rmspbe.dtype) == (
        np.float32,
        np.float64,
        np.float64,
    )
    np.testing.assert_array_equal(single.reward, np.asarray(double.reward, np.float32)[:5000])


def test_divergence_is_sticky_has_the_worst_score_and_stays_in_its_run():
    alphas = [0.001, 0.05, 1e30]
    result = sweep(
        gtd.td,
        problems.baird(),
        {"alpha": alphas},
        seeds=3,
        steps=1500,
        weights=True,
        metrics=["rmspbe", "neu"],
    )
    assert result.diverged.values.tolist() == [[False] * 3, [True] * 3, [True] * 3]
    assert not any(variable.isnull().any() for variable in result.data_vars.values())
    slow = result.sel(alpha=0.05)
    assert np.isfinite(slow.theta).all(), "it passed the limit without overflowing"
    assert np.isposinf([slow.rmspbe_mean, slow.rmspbe_final, slow.neu_mean]).all()
    assert (np.diff(np.isinf(slow.rmspbe).astype(int)) >= 0).all()
    assert 1e5 < slow.rmspbe.where(np.isfinite(slow.rmspbe)).max() <= 1e6 * 8.2215
    alone = sweep(gtd.td, problems.baird(), {"alpha": 0.001}, seeds=3, steps=1500)
    np.testing.assert_allclose(result.rmspbe.sel(alpha=0.001), alone.rmspbe, rtol=1e-5)


def test_a_run_that_comes_back_has_still_diverged():
    spike = gtd.from_parts(
        "spike", theta=lambda p, s, t, e: jax.numpy.where(s.theta < 1e3, 1e8, -s.theta)
    )
    run = gtd.run(spike, {"alpha": 1.0}, walk(), KEY, steps=4)
    assert run.diverged
    np.testing.assert_array_equal(run.state.theta, 0)
    np.testing.assert_array_equal(run.metrics["rmspbe"], np.inf)


def test_a_users_metric_diverges_with_the_run():
    def size(problem, theta):
        return theta @ theta

    result = sweep(
        gtd.td, problems.baird(), {"alpha": [0.001, 0.05]}, seeds=2, steps=1500, metrics=[size]
    )
    assert np.isinf(result.size_mean).values.tolist() == [[False, False], [True, True]]


def test_large_rewards_are_not_divergence():
    arrays = mdp_arrays()
    problem = problems.from_arrays(**arrays | {"rewards": arrays["rewards"] * 1e9})
    assert not gtd.run(gtd.tdc, {"alpha": 0.05}, problem, KEY, steps=300).diverged


def test_truncation_bootstraps_from_the_real_next_state():
    ring, ones = np.roll(np.eye(5), 1, axis=1)[:, None], np.ones((5, 1))
    problem = problems.from_arrays(
        ring, ring, 0.9, ones, ones, np.eye(5), np.eye(5)[0], time_limit=3
    )
    t, ended = gtd.experience(problem, KEY, steps=6)
    assert t.phi.argmax(axis=1).tolist() == [0, 1, 2, 0, 1, 2]
    assert t.next_phi.argmax(axis=1).tolist() == [1, 2, 3, 1, 2, 3]
    assert t.truncated.tolist() == ended.tolist() == [False, False, True] * 2
    np.testing.assert_allclose(t.discount, 0.9)


def test_a_discount_of_zero_ends_no_episode():
    t, ended = gtd.experience(problems.from_arrays(**mdp_arrays(discount=0)), KEY, steps=50)
    assert not t.discount.any()
    assert not ended.any()


def test_features_rounded_to_float32_stay_dependent(x64):
    arrays = mdp_arrays(states=6)
    arrays["features"][:, 2] = arrays["features"][:, :2] @ [0.3, 0.9]
    exact = problems.from_arrays(**arrays)
    rounded = problems.from_arrays(**arrays | {"features": arrays["features"].astype(np.float32)})
    assert gtd.metrics.rmspbe(rounded, np.ones(3)) == near(
        gtd.metrics.rmspbe(exact, np.ones(3)), rel=1e-5
    )


def test_a_users_products_get_full_precision():
    def grid():
        return gtd.run_grid(user_algorithm(), walk(), {"alpha": [0.1, 0.2]}, seeds=2, steps=5).mean

    products = [
        line for line in jax.jit(grid).lower().as_text().splitlines() if "dot_general" in line
    ]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_the_mean_of_ten_million_steps_is_accurate_in_float32():
    result = sweep(gtd.td, walk(), {"alpha": 0.0}, seeds=1, steps=10**7, curve_points=0)
    assert result.rmspbe_mean.item() == near(result.rmspbe_final.item(), rel=1e-6)
