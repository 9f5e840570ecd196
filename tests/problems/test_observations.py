"""What learners get of an observation: its dtype, its shape, and nothing after a termination."""

import jax
import jax.numpy as jnp
import numpy as np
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


@pytest.mark.parametrize("filler", [[np.inf], [-999], [0.5], [1e300], "over", [1, 2], None])
@pytest.mark.parametrize("library", [np, jnp], ids=["NumPy", "JAX"])
def test_nothing_after_a_logs_termination_is_seen(filler, library):
    def summary(filler):
        log = two_step_log(np.atleast_1d, filler, features=lambda x: library.eye(2)[x[0]])
        return stream(log), log.errors, log.identity, log.record.sketch, log.identity

    jax.tree.map(np.testing.assert_array_equal, summary(filler), summary([1]))
