"""Every kind of run gives the numbers that it gave before, also when it goes on or is evaluated.

`python -m tests.running.test_pinned` writes them anew, for a change that is meant to alter them.
"""

import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import agents, deep, networks, problems
from tests.helpers import DATA, mdp_arrays, reference, sweep, user_algorithm

NET = networks.mlp([4])


class Slope:
    """A point on a line, which a push moves."""

    def __init__(self, continuous=False):
        if continuous:
            self.action_space = gtd.Box([-1.0], [1.0])
        else:
            self.num_actions = 3

    def reset(self, key):
        x = jax.random.uniform(key, (2,), maxval=0.5)
        return x, x

    def step(self, key, x, action):
        x = x + jnp.array([0.125, 0.0625]) * (jnp.sum(action) - 0.5)
        return x, x, -x[1], x[0] > 0.75, False


def slope(**options):
    return problems.from_environment(Slope(), discount=0.9, time_limit=12, **options)


def masked():
    arrays = mdp_arrays(actions=3, action_values=True, time_limit=9)
    arrays["transitions"][0, 1] = 0
    arrays["behaviour"][0] = arrays["target"][0] = 0.5, 0, 0.5
    return problems.from_arrays(**arrays)


def log():
    t, ended = gtd.experience(problems.random_walk(), jax.random.key(0), steps=300)
    return problems.from_log(
        observations=t.phi,
        actions=t.rho > 1,
        rewards=t.reward,
        next_observations=t.next_phi,
        terminated=ended,
        behaviour_prob=t.behaviour_prob,
        target=lambda x: jnp.array([0.4, 0.6]),
        discount=0.9,
    )


def stream(discounts=0.5):
    rows = np.sin(np.arange(200)[:, None] / [3, 5, 7])
    return problems.from_stream(rows, rows[:, 0], discounts)


class Tables(NamedTuple):
    theta: jax.Array
    other: jax.Array


def double_q():
    def predict(state, x):
        return x @ (state.theta + state.other) / 2

    def update(params, state, t):
        best = jnp.argmax(t.next_phi @ state.theta)
        target = t.reward + t.discount * t.next_phi[best] @ state.other
        error = target - t.phi[t.action] @ state.theta
        return Tables(state.other, state.theta + params.alpha * error * t.phi[t.action])

    return gtd.Agent(
        "double_q",
        gtd.hyperparameters("alpha"),
        start=lambda params, key, x, actions: Tables(*jnp.zeros((2, x.shape[-1]))),
        act=lambda params, state, key, x: (
            jnp.argmax(predict(state, x) + jax.random.gumbel(key, (2,), jnp.float32)),
            state,
        ),
        update=update,
        predict=predict,
    )


def squaring():
    """A rule that needs dense features."""
    return gtd.from_parts(
        "squaring", theta=lambda p, s, t, e: gtd.td_error(s.theta, t) * t.rho * jnp.square(t.phi)
    )


TILES = gtd.features.tile_coding([-1, -1], [1, 1], tiles=3, tilings=2)
ACTOR = {"actor_alpha": 0.05}
LAM = {"lam": 0.5}
walk, choices = problems.random_walk, problems.random_walk_with_actions
# By name: the algorithm, the problem, its hyper-parameters but for α, and options of the sweep.
KINDS = {
    "linear": lambda: (gtd.tdc, walk(), LAM, {}),
    "by_episodes": lambda: (gtd.tdrc, walk(), LAM, {"steps": None, "episodes": 9}),
    "diverging": lambda: (gtd.td, problems.baird(), {"alpha": 0.9}, {}),
    "action_values": lambda: (gtd.hybrid_gq, choices(), {}, {}),
    "own_learner": lambda: (user_algorithm(), walk(), {}, {}),
    "inactive": lambda: (gtd.tdc, problems.from_arrays(**mdp_arrays(active=[1, 0, 1, 1])), LAM, {}),
    "horde": lambda: (gtd.tdc, stream([0.5, 0.8]), LAM, {}),
    "dense": lambda: (squaring(), slope(features=TILES), {}, {"metrics": "value"}),
    "log": lambda: (gtd.tdc, log(), {}, {}),
    "network": lambda: (gtd.with_scaling(deep.tdrc(NET), centre=False), stream(), LAM, {}),
    "replay": lambda: (gtd.with_replay(gtd.gq, 16, 4), choices(), {}, {}),
    "q_learning": lambda: (agents.q_learning, masked(), LAM, {}),
    "sarsa": lambda: (gtd.agent(gtd.sarsa), masked(), {}, {"steps": None, "episodes": 9}),
    "tiles": lambda: (agents.qrc, slope(features=gtd.features.per_action(TILES, 3)), {}, {}),
    "replay_agent": lambda: (gtd.agent(gtd.with_replay(gtd.td, 16, 4)), masked(), {}, {}),
    "qrc": lambda: (deep.qrc(NET), slope(), {"epsilon_steps": 90}, {}),
    "rows": lambda: (deep.q_lambda(NET), masked(), {"epsilon_steps": 90}, {}),
    "dqn": lambda: (deep.dqn(NET), slope(), {"buffer_size": 16, "batch_size": 4}, {}),
    "actor_critic": lambda: (agents.ac_lambda(networks.linear()), slope(), ACTOR | LAM, {}),
    "continuous": lambda: (
        deep.stream_ac(NET),
        problems.from_environment(Slope(continuous=True), discount=0.9, time_limit=12),
        {},
        {},
    ),
    "off_policy": lambda: (agents.ace(networks.linear()), walk(), ACTOR, {}),
    "own_agent": lambda: (double_q(), choices(), {}, {}),
}


def numbers(kind):
    algorithm, problem, hyper, options = KINDS[kind]()
    hyper = {"alpha": 0.05} | hyper
    options = {"seeds": 2, "steps": 60, "curve_points": 4, "keep_state": True} | options
    results = {"first": sweep(algorithm, problem, hyper, **options)}
    results["continued"] = sweep(algorithm, problem, hyper, state=results["first"], **options)
    if isinstance(algorithm, gtd.Agent):
        for greedy in True, False:
            results[f"greedy={greedy}"] = gtd.evaluate(
                algorithm, results["first"], problem, steps=40, greedy=greedy, progress=False
            )
    return {
        f"{stage} {name}": float(np.abs(np.clip(values.astype(float), -1e30, 1e30)).sum())
        for stage, result in results.items()
        for name, values in result.data_vars.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_run_keeps_its_numbers(kind, x64):
    # The environment computes in 32 bits, which another processor may round differently.
    assert numbers(kind) == pytest.approx(reference("pinned_runs")[kind], rel=1e-5)


if __name__ == "__main__":
    with jax.enable_x64(True):
        pinned = {kind: numbers(kind) for kind in KINDS}
    (DATA / "pinned_runs.json").write_text(json.dumps(pinned, indent=0) + "\n")
