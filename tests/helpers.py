import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd

ROOT = Path(__file__).parent.parent
DATA = Path(__file__).parent / "data"
ALGORITHMS = {k: v for k in gtd.__all__ if isinstance(v := vars(gtd).get(k), gtd.Algorithm)}

sweep = functools.partial(gtd.sweep, progress=False)
walk = gtd.problems.random_walk_with_actions
GRID = gtd.problem_grid(walk, features="dependent", target=[0.1, 0.5, 0.9])
HYPER = {"alpha": [0.01, 0.1, 0.3, 8.0], "eta": [0.1, 1, 4]}


def reference(name):
    return json.loads((DATA / f"{name}.json").read_text())


def named(name):
    algorithm = getattr(gtd, name.rstrip("+"))
    return gtd.recompute_td_error(algorithm) if name.endswith("+") else algorithm


def some_params(algorithm, **overrides):
    wanted = {"alpha": 0.05, "eta": 0.7, "lam": 0.6, "zeta": 0.6} | overrides
    return algorithm.params(**{k: v for k, v in wanted.items() if k in algorithm.params._fields})


def replay(algorithm, params, theta, stream):
    """The state after a stack of transitions."""

    def step(state, t):
        return algorithm.update(params, state, t), None

    return jax.lax.scan(step, algorithm.init(params, theta), stream)[0]


def random_stream(steps=40, n=4, seed=0, values="state"):
    """Off-policy, with a varying ratio and discount, two terminations and two truncations."""
    rng = np.random.default_rng(seed)
    mu, pi = rng.uniform(0.3, 0.9, (2, steps))
    discount, truncated = rng.uniform(0.5, 1, steps), np.zeros(steps, bool)
    discount[[steps // 5, 3 * steps // 5]], truncated[[2 * steps // 5, 4 * steps // 5]] = 0, True
    phi, next_phi, behaviour, sampled = rng.normal(size=(4, steps, n)) / 2
    return gtd.Transition(
        phi=phi,
        reward=rng.normal(size=steps),
        discount=discount,
        next_phi=next_phi,
        next_phi_behaviour=behaviour,
        next_phi_sampled=sampled,
        target_prob=pi,
        behaviour_prob=mu,
        truncated=truncated,
        **{"rho" if values == "state" else "trace_rho": pi / mu},
    )


def rows(stream):
    return [jax.tree.map(lambda x, i=i: x[i], stream) for i in range(len(stream.reward))]


class UserParams(NamedTuple):
    alpha: float
    eta: float = 1.0


class UserState(NamedTuple):
    theta: jax.Array
    w: jax.Array


def user_algorithm(change=lambda delta: delta, name="mine"):
    """TDC as a user would write it, with `change` applied to the TD error."""

    def update(params, state, t):
        delta = change(
            t.reward + t.discount * jnp.dot(t.next_phi, state.theta) - t.phi @ state.theta
        )
        guess = t.phi @ state.w
        theta = state.theta + params.alpha * t.rho * (
            delta * t.phi - t.discount * guess * t.next_phi
        )
        return UserState(
            theta, state.w + params.alpha * params.eta * (t.rho * delta - guess) * t.phi
        )

    def init(params, theta):
        return UserState(theta, jnp.zeros_like(theta))

    return gtd.Algorithm(name=name, params=UserParams, init=init, update=update)


def mdp_arrays(seed=0, states=4, actions=2, n=3, action_values=False, **changes):
    """The arguments of `from_arrays` for a dense random MDP."""
    rng = np.random.default_rng(seed)
    return {
        "transitions": rng.dirichlet(np.ones(states), (states, actions)),
        "rewards": rng.normal(size=(states, actions, states)),
        "discount": 0.8,
        "behaviour": rng.dirichlet(np.full(actions, 8), states),
        "target": rng.dirichlet(np.full(actions, 2), states),
        "features": rng.normal(size=(states, actions, n) if action_values else (states, n)) / 2,
        "start": rng.dirichlet(np.ones(states)),
    } | changes


def near(expected, **tolerance):
    """`pytest.approx`, which cannot take a JAX array itself."""
    return pytest.approx(float(expected), **tolerance)


def one_state(reward=1.0, discount=0.9, **options):
    """One state and one action, for ever."""
    return gtd.problems.from_arrays(
        np.ones((1, 1, 1)), reward, discount, [0], [0], [[1.0]], 0, **options
    )


def run(algorithm, hyper, problem, seed=0, **options):
    return gtd.run(algorithm, hyper, problem, jax.random.key(seed), **options)


def python(*arguments, **environment):
    """The output of another process, which must succeed."""
    command, variables = [sys.executable, *arguments], os.environ | environment
    done = subprocess.run(
        command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


needs_gymnax = pytest.mark.skipif(not importlib.util.find_spec("gymnax"), reason="needs gymnax")
needs_cuda_extra = pytest.mark.skipif(
    sys.platform == "darwin", reason="NVIDIA has no wheels for it"
)
