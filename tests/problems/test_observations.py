"""What learners get of an observation: its dtype, its shape, and nothing after a termination."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import gtd_jax as gtd
from gtd_jax.learner.encoder import NetworkEncoder
from gtd_jax.problems import from_environment, from_log

STAGE = np.tile([0, 1], 10)


class TwoSteps:
    """Shows `show(stage)`, and `filler` once it is over."""

    num_actions = 2

    def __init__(self, show, filler=0):
        self.show, self.filler = show, filler

    def reset(self, key):
        return jnp.int32(0), self.show(jnp.int32(0))

    def step(self, key, stage, action):
        observation = self.show(stage + 1)
        observation = jnp.where(
            stage == 1, jnp.asarray(self.filler, observation.dtype), observation
        )
        return stage + 1, observation, 1.0 * action, stage == 1, False


def two_step_log(show, filler=0, **options):
    return from_log(
        observations=np.stack([show(stage) for stage in STAGE]),
        next_observations=[np.asarray(show(STAGE[1])), filler] * 10,
        actions=np.arange(20) // 2 % 2,
        rewards=STAGE,
        terminated=STAGE,
        behaviour_prob=0.5,
        discount=0.5,
        **options,
    )


def stream(problem):
    return gtd.experience(problem, jax.random.key(0), steps=4)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "shape"), [("uint8", (2, 3)), ("int32", (1,)), ("bool", (3,))])
@pytest.mark.parametrize("kind", ["environment", "log", "log with a NumPy target"])
def test_networks_get_whole_observations_raw_and_linear_learners_get_floats(kind, dtype, shape):
    def show(stage):
        return jnp.full(shape, stage, dtype)

    if kind == "environment":
        problem = from_environment(TwoSteps(show), discount=0.5)
    else:
        target = None if kind == "log" else lambda x: np.full(2, 0.5 + 0 * float(x.sum()))
        problem = two_step_log(show, -999.5, target=target, held_out=0)
    t = stream(problem.with_encoder(NetworkEncoder, by_action=kind != "log"))
    assert t.phi.dtype == t.next_phi.dtype == dtype
    np.testing.assert_array_equal(t.phi, [show(stage) for stage in STAGE[:4]])
    assert stream(problem).phi.dtype == np.float32


def test_a_logs_function_does_not_wrap_around_in_uint8():
    log = two_step_log(lambda stage: np.full(1, stage, np.uint8), features=lambda x: x - 1)
    assert stream(log).phi.ravel().tolist() == [-1, 0, -1, 0]


@pytest.mark.parametrize("kind", ["environment", "log", "NumPy"])
def test_two_axes_are_an_image_unless_there_is_a_row_per_action(kind):
    def problem_with(height):
        def features(x):
            return (np if kind == "NumPy" else jnp).full((height, 4), x / 2)

        if kind == "environment":
            return from_environment(TwoSteps(jnp.float32), discount=0.5, features=features)
        return two_step_log(np.float32, features=features, target=lambda x: [0.5, 0.5], held_out=0)

    assert problem_with(2).values == "action"
    assert stream(problem_with(3).with_encoder(NetworkEncoder, False)).phi.shape == (4, 3, 4)


def leaning(x):
    return jax.nn.softmax(jnp.stack([x[0], 0.0]))


@pytest.mark.slow
def test_nothing_after_an_environments_termination_is_seen():
    def experience(filler):
        env = TwoSteps(lambda stage: jnp.full(1, stage + 1.0), filler)
        problem = from_environment(
            env,
            discount=0.5,
            features=gtd.features.per_action(lambda x: x, 2),
            target=leaning,
            samples=100,
            rollouts_per_state=1,
        )
        return stream(problem), problem.errors

    jax.tree.map(np.testing.assert_array_equal, experience(np.nan), experience(-999))


@pytest.mark.slow
@pytest.mark.parametrize("filler", [[np.inf], [-999], [0.5], [1e300], "over", [1, 2], None])
@pytest.mark.parametrize("library", [np, jnp], ids=["NumPy", "JAX"])
def test_nothing_after_a_logs_termination_is_seen(filler, library):
    def summary(filler):
        log = two_step_log(np.atleast_1d, filler, features=lambda x: library.eye(2)[x[0]])
        return stream(log), log.errors, log.identity, log.record.sketch, log.identity

    jax.tree.map(np.testing.assert_array_equal, summary(filler), summary([1]))


def run(algorithm, problem):
    return gtd.run(algorithm, {"alpha": 0.1}, problem, jax.random.key(0), steps=6, metrics=[])


def made(kind, features, show=jnp.float32):
    if kind == "environment":
        return from_environment(TwoSteps(show), discount=0.5, features=features)
    return two_step_log(show, features=features, target=lambda x: [0.5, 0.5], held_out=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["environment", "log", "NumPy"])
def test_rows_for_actions_must_be_declared_to_whatever_could_read_an_image(kind):
    def rows(x):
        return (np.asarray(x) if kind == "NumPy" else x) + np.eye(2, 3)

    network = gtd.deep.td(gtd.networks.linear())
    unmarked, marked = made(kind, rows), made(kind, lambda x: gtd.PerAction(rows(x)))
    for algorithm in gtd.td, network:
        with pytest.raises(ValueError, match=r"gtd\.PerAction"):
            run(algorithm, unmarked)
    expected = run(dataclasses.replace(gtd.td, values="action"), unmarked).state.theta
    assert expected.any()
    np.testing.assert_allclose(run(network, marked).state.theta[:, 0], expected, rtol=1e-6)


def test_per_action_declares_its_rows():
    blocks = gtd.features.per_action(gtd.features.state_aggregation([0, 1]), 2)
    assert run(gtd.td, made("environment", gtd.features.dense(blocks))).state.theta.shape == (4,)
    with pytest.raises(ValueError, match="features for each action"):
        made("environment", gtd.features.per_action(jnp.atleast_1d, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "show"), [("environment", jnp.int32), ("log", np.int64), ("log", np.float32)]
)
def test_no_learner_is_linear_in_the_number_of_a_state(kind, show):
    for algorithm in gtd.td, gtd.deep.td(gtd.networks.linear()):
        with pytest.raises(ValueError, match="one whole number"):
            run(algorithm, made(kind, None, show))
    remedies = {2: gtd.features.state_aggregation(range(2)), 1: lambda x: jnp.ravel(1.0 * x)}
    for size, features in remedies.items():
        assert run(gtd.td, made(kind, features, show)).state.theta.shape == (size,)
    lookup = gtd.Network(lambda key, x, outputs: jnp.zeros(2), lambda w, x: w[x.astype(int)])
    assert run(gtd.deep.td(lookup), made(kind, None, show)).state.theta.any()


@pytest.mark.parametrize("stage", [0, 1])
def test_features_cannot_hide_an_observation_that_is_nan(stage):
    env = TwoSteps(lambda now: jnp.where(now == stage, jnp.nan, jnp.ones(1)))
    with pytest.raises(ValueError, match="NaN"):
        run(gtd.td, from_environment(env, discount=0.5, features=lambda x: x > 0))


class Named:
    num_actions = 1

    def __init__(self, first, later):
        self.first, self.later = first, later

    def reset(self, key):
        return 0, self.first({"b": 2.0, "a": 1.0})

    def step(self, key, state, action):
        return state, self.later({"a": 3.0, "b": 4.0}), 0.0, False, False


@pytest.mark.parametrize("mapping", [collections.OrderedDict, collections.UserDict])
def test_an_environments_parts_are_matched_by_name(mapping):
    for later in mapping, dict:
        t = stream(from_environment(Named(mapping, later), discount=0.5))
        assert t.phi[:2].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match=r"env\.step has the parts"):
        from_environment(Named(mapping, lambda parts: {"a": 3.0, "c": 4.0}), discount=0.5)


def test_a_logs_parts_are_matched_by_name():
    def log(observations, next_observations, **options):
        columns = {"actions": 0 * STAGE, "rewards": STAGE, "terminated": STAGE}
        columns |= {"observations": observations, "next_observations": next_observations}
        return from_log(**columns, discount=0.5, held_out=0, **options)

    rows = [collections.UserDict({1: 5.0, 0: stage}) for stage in STAGE]
    following = [collections.OrderedDict({0: 1, 1: 5.0})] * 20
    assert stream(log(rows, following)).phi[:2].tolist() == [[0, 5], [1, 5]]
    with pytest.raises(ValueError, match="same keys"):
        log([*rows[:-1], {0: 1, 1: 5.0, 2: 7.0}], following)
    table = pd.DataFrame({"x": STAGE, "v": 5.0})
    problem = log(table, table.assign(x=1)[["v", "x"]], starts=table[["v", "x"]][:1])
    assert problem.starts.tolist() == [[0, 5]]
