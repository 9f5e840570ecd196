import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from jax import lax

import gtd_jax as gtd
from gtd_jax import problems
from gtd_jax.sweeping import workers
from gtd_jax.sweeping.cpu.lanes import map_lanes
from tests.helpers import (
    ALGORITHMS,
    UserState,
    mdp_arrays,
    near,
    some_params,
    sweep,
    user_algorithm,
    walk,
)

MATRIX = np.arange(12.0).reshape(3, 4)
FUNCTIONS = {
    "short dots": lambda a, b, c: (a @ b) * a + MATRIX.T @ (MATRIX @ b) + c,
    "long dot": lambda a, b, c: jnp.tile(a, 20) @ jnp.tile(b, 20),
    "matrices": lambda a, b, c: jnp.outer(a, b).T @ jnp.outer(b, a[:3]) + c,
    "batched dot": lambda a, b, c: jnp.einsum(
        "ij,kij->ki", a.reshape(2, 2), jnp.stack([a, b]).reshape(2, 2, 2)
    ),
    "double sum": lambda a, b, c: jnp.einsum("ij,ji", jnp.outer(a, b[:3]), MATRIX * c),
    "reductions": lambda a, b, c: (jnp.outer(a, b).sum(0), jnp.outer(a, b).max(), (a > b).any()),
    "elementwise": lambda a, b, c: (
        jnp.where(a > c, jnp.tanh(b), jnp.clip(a, -c, c) ** 2) / jnp.exp(c)
    ),
    "slices": lambda a, b, c: jnp.concatenate([a[::2], b[::-1], c[None]]),
    "indexing": lambda a, b, c: (
        b[jnp.argmax(a)],
        a.at[jnp.argmin(b)].add(c),
        a[jnp.array([2, 0])],
    ),
    "left to vmap": lambda a, b, c: (jnp.sort(a), jnp.cumsum(b), jnp.linalg.solve(jnp.diag(a), b)),
    "calls": lambda a, b, c: jax.nn.relu(jax.jit(jnp.linalg.norm)(a)) + jax.checkpoint(jnp.sin)(c),
    "branch": lambda a, b, c: lax.cond(c > 0, lambda: (a * c, c), lambda: (b, c)),
    "long dot in a branch": lambda a, b, c: lax.cond(
        c > 0, lambda: jnp.tile(MATRIX, 11) @ jnp.tile(a, 11), lambda: b[:3]
    ),
    "sparse": lambda a, b, c: (
        a
        + c
        * (gtd.Sparse(np.array([2, 0, 2]), b[:3], 4) @ a)
        * gtd.Sparse(jnp.argmax(b)[None], b[:1], 4)
    ),
    "loop": lambda a, b, c: lax.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, s[2], s[1] + a), (0, b, b)
    ),
    "ragged loop": lambda a, b, c: lax.while_loop(lambda x: x < 4, lambda x: x + 1 + a @ a, c),
    "scan": lambda a, b, c: lax.scan(lambda s, x: (s * x + c, s), 1.0, a),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.parametrize(
    ("batched", "lanes"),
    [
        ((True, True, True), 5),
        ((True, False, False), 5),
        ((False, True, False), 5),
        ((True, False, True), 1),
    ],
)
def test_lanes_agree_with_vmap(function, batched, lanes, x64):
    rng = np.random.default_rng(0)
    shapes = zip([(4,), (4,), ()], batched, strict=True)
    args = tuple(jnp.asarray(rng.normal(size=shape + (lanes,) * flag)) for shape, flag in shapes)
    ours = jax.jit(lambda true: map_lanes(function, args, batched, True, true))(True)
    theirs = jax.jit(jax.vmap(function, [-1 if flag else None for flag in batched], -1))(*args)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-12), ours, theirs)


def assert_sweep_equals_vmap(algorithm, problem, hyper, **options):
    result = sweep(algorithm, problem, hyper, weights=True, **options)
    plain = gtd.run_grid(algorithm, problem, hyper, **options)
    for name in plain.mean:
        np.testing.assert_allclose(result[f"{name}_mean"], plain.mean[name], rtol=1e-9)
        np.testing.assert_allclose(result[name], plain.metrics[name], rtol=1e-9)
    np.testing.assert_allclose(result.theta, plain.state.theta, atol=1e-9)
    return result


DISTINCT = {algorithm.update: algorithm for algorithm in ALGORITHMS.values()}.values()


@pytest.mark.parametrize("algorithm", DISTINCT, ids=lambda algorithm: algorithm.name)
def test_the_fast_path_equals_plain_vmap(algorithm, plans, x64):
    problem = problems.from_arrays(
        **mdp_arrays(action_values=algorithm.values == "action"), time_limit=7
    )
    hyper = some_params(algorithm)._asdict()
    hyper[algorithm.params._fields[0]] = [0.01, 0.02, 0.04, 0.08, 0.1]
    assert_sweep_equals_vmap(algorithm, problem, hyper, seeds=2, steps=60, curve_points=7)
    assert plans[0].lanes == 16


@pytest.mark.parametrize(
    ("settings", "seeds", "length", "layout"),
    [
        (1, 1, {"steps": 5000}, (1, False)),
        (2, 70, {"steps": 30}, (80, True)),
        (300, 3, {"steps": 30}, (112, False)),
        (5, 3, {"episodes": 150}, (16, False)),
        (1, 40, {"episodes": 5}, (1, False)),
    ],
)
def test_awkward_grids(settings, seeds, length, layout, plans, x64):
    grid = gtd.problem_grid(walk, features="dependent", behaviour=[0.3, 0.5, 0.6])
    hyper = {"alpha": np.linspace(0.05, 0.3, settings)}
    assert_sweep_equals_vmap(
        gtd.gq, grid, hyper, seeds=seeds, metrics=["rmsve", "neu", "value"], **length
    )
    assert (plans[0].lanes, plans[0].of_seeds) == layout


@pytest.mark.parametrize(
    "change",
    [
        lambda delta: jnp.sort(jnp.stack([delta, -0.5, 0.5]))[1],
        lambda delta: jnp.linalg.solve(jnp.eye(2) * (1 + delta**2), jnp.ones(2))[0] * delta,
        lambda delta: lax.cond(delta > 0, jnp.tanh, lambda x: x, delta),
        lambda delta: delta.astype(jnp.bfloat16).astype(delta.dtype),
        lambda delta: jnp.mean(delta * jnp.linspace(0, 2, 50_000)),
        lambda delta: delta + 0.01 * jax.random.normal(jax.random.key(0)),
        lambda delta: jax.pure_callback(
            np.sin, jax.ShapeDtypeStruct((), delta.dtype), delta, vmap_method="expand_dims"
        ),
    ],
    ids=["sort", "solve", "cond", "bfloat16", "long sum", "random", "callback"],
)
def test_any_update_runs_correctly(change):
    algorithm, hyper = user_algorithm(change), {"alpha": [0.05, 0.1, 0.2, 0.3]}
    result = sweep(algorithm, walk(), hyper, seeds=2, steps=20)
    plain = gtd.run_grid(algorithm, walk(), hyper, seeds=2, steps=20)
    np.testing.assert_allclose(result.rmspbe, plain.metrics["rmspbe"], rtol=1e-4)


@pytest.mark.parametrize("length", [{"steps": 1501}, {"episodes": 40}])
def test_the_accelerator_layout_agrees(length, plans, monkeypatch):
    arguments = gtd.tdc, problems.collision(), {"alpha": [0.01, 0.03], "lam": [0.2, 0.9]}
    expected = sweep(*arguments, seeds=3, **length)
    monkeypatch.setattr(workers, "platform", lambda: "gpu")
    xr.testing.assert_allclose(sweep(*arguments, seeds=3, **length), expected, rtol=1e-4)
    assert [(bool(plan.lanes), plan.whole_blocks) for plan in plans] == [
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize("length", [{"steps": 300}, {"episodes": 20}])
def test_agents_on_the_fast_path_equal_plain_vmap(length, plans, x64):
    code = gtd.features.per_action(gtd.features.tile_coding([0], [3], tiles=5, tilings=4), 2)
    problem = problems.from_arrays(
        **mdp_arrays(features=gtd.features.table(code, np.arange(4))), time_limit=9
    )
    agent = gtd.agent(gtd.tdrc, gtd.policies.softmax)
    assert_sweep_equals_vmap(agent, problem, {"alpha": [0.02, 0.05]}, seeds=3, **length)
    assert plans[0].lanes == 1


def test_episodes_are_measured_at_their_ends():
    params, key = gtd.gq.params(alpha=0.2), jax.random.key(1)
    ends = np.flatnonzero(gtd.experience(walk(), key, steps=1000)[1])[:50]
    by_steps = gtd.run(gtd.gq, params, walk(), key, steps=int(ends[-1]) + 1)
    by_episodes = gtd.run(gtd.gq, params, walk(), key, episodes=50)
    np.testing.assert_allclose(
        by_episodes.metrics["rmspbe"], by_steps.metrics["rmspbe"][ends], atol=1e-6
    )
    np.testing.assert_allclose(by_episodes.state.theta, by_steps.state.theta, atol=1e-6)
    assert by_episodes.mean["rmspbe"] == near(by_episodes.metrics["rmspbe"].mean(), rel=1e-5)


@pytest.mark.parametrize("length", [{"steps": 80}, {"episodes": 8}])
def test_run_works_under_jit_vmap_and_grad(length, x64):
    def error(params, problem, key):
        return gtd.run(gtd.gq, params, problem, key, **length).metrics["rmspbe"].mean()

    keys, problem = jax.random.split(jax.random.key(0), 2), walk("dependent", target=0.2)
    both = jax.jit(jax.vmap(jax.value_and_grad(error), (None, None, 0)))
    _, gradient = both(gtd.gq.params(alpha=0.1), problem, keys)
    higher, lower = (both(gtd.gq.params(alpha=0.1 + h), problem, keys)[0] for h in (1e-6, -1e-6))
    np.testing.assert_allclose(gradient.alpha, (higher - lower) / 2e-6, rtol=1e-6)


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


def test_new_values_do_not_recompile(caplog):
    def run(alphas, targets, seeds):
        grid = gtd.problem_grid(walk, target=targets)
        sweep(gtd.recompute_td_error(gtd.gq2), grid, {"alpha": alphas}, seeds=seeds, steps=33)

    logging.getLogger("jax").addHandler(caplog.handler)
    jax.config.update("jax_log_compiles", True)
    try:
        run([0.1, 0.2], [0.1, 0.2], [0, 1])
        assert "Compiling" in caplog.text
        caplog.clear()
        run([1, 2], [0.5, 1.0], [7, 3])
        assert "Compiling" not in caplog.text
    finally:
        jax.config.update("jax_log_compiles", False)
        logging.getLogger("jax").removeHandler(caplog.handler)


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
    one = sweep(algorithm, walk(), {"scale": gtd.fixed(scales["uneven"])}, seeds=2, steps=20)
    td = sweep(gtd.td, walk(), {"alpha": 0.1}, seeds=2, steps=20)
    np.testing.assert_allclose(
        labelled.rmspbe.sel(problem="walk"), [td.rmspbe, one.rmspbe], rtol=1e-5
    )
    assert gtd.run(algorithm, Params(0.1), walk(), jax.random.key(0), steps=4).state.w == 2


def test_a_million_runs_go_in_tiles(plans):
    result = sweep(
        gtd.td, walk(), {"alpha": np.linspace(0, 1, 1000)}, seeds=1000, steps=5, curve_points=0
    )
    assert np.prod(plans[0].shape) < 100_000
    corner = gtd.run(gtd.td, {"alpha": 1.0}, walk(), jax.random.key(999), steps=5)
    assert result.rmspbe_mean[-1, -1] == near(corner.mean["rmspbe"], rel=1e-5)


def test_progress_is_shown(capsys):
    gtd.sweep(gtd.td, walk(), {"alpha": 0.1}, seeds=1, steps=12)
    assert "TD" in capsys.readouterr().err


def test_a_changed_global_is_not_answered_by_the_old_program():
    notebook = {"gain": 1.0, "scale": 1.0}
    algorithm = user_algorithm(lambda delta: notebook["gain"] * delta)

    def size(problem, theta):
        return notebook["scale"] * theta.sum()

    def final():
        arguments = algorithm, walk(), {"alpha": 0.1}
        return sweep(*arguments, seeds=1, steps=30, metrics=size).size_final.item()

    assert final() != 5
    notebook["gain"] = 0.0
    assert final() == 5
    notebook["scale"] = 2.0
    assert final() == 10


def test_a_gradient_reaches_what_an_update_closes_over():
    def error(gain):
        algorithm = user_algorithm(lambda delta: gain * delta)
        return gtd.run(algorithm, {"alpha": 0.1}, walk(), jax.random.key(0), steps=30).mean[
            "rmspbe"
        ]

    assert jax.grad(error)(1.0) == near((error(1.01) - error(0.99)) / 0.02, rel=0.01)
