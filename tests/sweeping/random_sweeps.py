"""Generates updates, features and constants of many sizes, and holds `sweep` against `run`.

A fault in machine code could end the process, so this runs in a process of its own:
`python -m tests.sweeping.random_sweeps FIRST LAST` tries the cases with those seeds.
"""

import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import gtd_jax as gtd

SIZES = [1, 2, 7, 33, 200, 1025, 2501, 3000, 20_000]


def spot(x, table):
    """A place in the table that depends on x, but not on its last digits."""
    return (jnp.sign(x).astype(jnp.int32) + 1) * (len(table) // 3)


def at(array, index):
    return lax.dynamic_index_in_dim(jnp.asarray(array), index, keepdims=False)


# Each takes the TD error and a table of constants, and returns something of the error's size.
TWISTS = {
    "slice": lambda x, c: x + at(c, spot(x, c)),
    "index": lambda x, c: x + jnp.asarray(c)[spot(x, c)],
    "take": lambda x, c: x + jnp.asarray(c)[jnp.arange(3) + spot(x, c)].mean(),
    "jitted": lambda x, c: jax.jit(lambda x: x + at(c, spot(x, c)))(x),
    "jitted in a loop": lambda x, c: (
        x + lax.fori_loop(0, 2, jax.jit(lambda i, s: s + at(c, i)), 0.0)
    ),
    "folded": lambda x, c: x + at(jnp.append(jnp.zeros(len(c)), 0.1), spot(x, c)),
    "joined": lambda x, c: x + at(jnp.concatenate([c, c]), spot(x, c)),
    "set": lambda x, c: x + at(jnp.zeros(len(c)).at[0].set(0.1), spot(x, c)),
    "iota": lambda x, c: x + at(jnp.arange(len(c)) / len(c), spot(x, c)),
    "mean": lambda x, c: jnp.tanh(x + c).mean(),
    "max": lambda x, c: jnp.max(x * c) + x,
    "argmax": lambda x, c: x + jnp.argmax(jnp.sign(x) * c) / len(c),
    "dot": lambda x, c: x + jnp.sin(x * c) @ c / len(c),
    "dot in a branch": lambda x, c: lax.cond(x > 0, lambda: (x + c) @ c / len(c), lambda: x),
    "cumsum": lambda x, c: jnp.cumsum(x + c)[-1] / len(c),
    "scan": lambda x, c: lax.scan(lambda s, y: ((s + y + x) / 2, None), x, c[:3000])[0],
    "while": lambda x, c: lax.while_loop(lambda y: abs(y) > 1, lambda y: y / 2 + c[0], x),
    "switch": lambda x, c: lax.switch(spot(x, c), [lambda: x, lambda: x + at(c, 0)]),
    "pad": lambda x, c: jnp.pad(x + c, 2)[::-1][2],
    "random": lambda x, c: x + 0.1 * jax.random.normal(jax.random.key(1), c.shape)[-1],
    "unused": lambda x, c: jnp.stack([x, (x * c).sum()])[0],
}


class State(NamedTuple):
    theta: jax.Array
    memory: jax.Array


def rule(rng):
    twists = [(name, rng.choice(SIZES)) for name in rng.choice(list(TWISTS), rng.integers(1, 3))]
    tables = [np.asarray(rng.normal(size=n) / 10, rng.choice(["f4", "f8"])) for _, n in twists]
    remembered = rng.choice(SIZES[:-1])

    def update(params, state, t):
        delta = gtd.td_error(state.theta, t)
        for (name, _), table in zip(twists, tables, strict=True):
            delta = TWISTS[name](delta, table)
        delta = jnp.tanh(delta + state.memory[0])
        theta = state.theta + params.alpha * t.rho * delta * t.phi
        return State(theta, state.memory / 2 + delta / 10)

    def init(params, theta):
        return State(theta, jnp.zeros(remembered))

    return gtd.Algorithm("random", gtd.hyperparameters("alpha"), init, update), (twists, remembered)


def problem(rng, actions):
    kind, n, states = (
        rng.choice(["finite", "ring"]),
        rng.choice([1, 3, 33, 130]),
        rng.choice(SIZES[1:]),
    )
    if kind == "finite":
        return gtd.problems.random_mdp(0, features=n, action_values=actions), (kind, n)

    rewards, table = rng.normal(size=states), rng.normal(size=(states, n)) / n

    class Ring:
        num_actions = 2

        def reset(self, key):
            return (jax.random.randint(key, (), 0, states),) * 2

        def step(self, key, x, action):
            x = (x + 2 * action - 1) % states
            return x, x, at(rewards, x), x == 0, False

    sparse = bool(rng.integers(2))
    features = (
        gtd.features.state_aggregation(np.arange(states) % n) if sparse else lambda x: at(table, x)
    )
    features = gtd.features.per_action(features, 2) if actions else features
    ring = gtd.problems.from_environment(Ring(), discount=0.9, features=features, time_limit=9)
    return ring, (kind, n, states, sparse)


def check(seed):
    rng = np.random.default_rng(seed)
    control, (learner, about) = rng.uniform() < 0.3, rule(rng)
    algorithm = gtd.agent(learner, gtd.policies.softmax) if control else learner
    task, more = problem(rng, control)
    settings, seeds = [(1, 1), (1, 40), (5, 2), (50, 2)][rng.integers(4)]
    print(seed, about, more, control, settings, seeds, flush=True)
    alphas, run = np.linspace(0.01, 0.05, settings), {"steps": 12, "metrics": "value"}
    swept = gtd.sweep(
        algorithm, task, {"alpha": alphas}, seeds=seeds, weights=True, progress=False, **run
    )
    alone = gtd.run(algorithm, {"alpha": alphas[-1]}, task, jax.random.key(seeds - 1), **run)
    assert not alone.diverged
    np.testing.assert_allclose(swept.theta[-1, -1], alone.state.theta, atol=1e-5)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        check(seed)
    print("all agree")
