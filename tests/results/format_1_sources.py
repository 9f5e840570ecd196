"""What release 0.1.0 swept for `format_1_kinds.nc`, with seeds=3, steps=60 and curve_points=3."""

import jax.numpy as jnp
import numpy as np
import optax

import gtd_jax as gtd


class Line:
    num_actions = 2

    def reset(self, key):
        return 0.5, 0.5

    def step(self, key, x, action):
        x = x + jnp.where(action == 1, 0.25, -0.25)
        return x, x, x, (x <= 0) | (x >= 1), False


def sweeps():
    """By name: the algorithm, the problem, the hyper-parameters and further keywords."""
    stage, grid = np.tile([0.0, 1.0], 20), {"alpha": [0.1, 0.3]}
    waves = gtd.features.fourier([0], [2], order=1)
    log = gtd.problems.from_log(
        observations=stage,
        next_observations=stage + 1,
        actions=np.arange(40) // 3 % 2,
        rewards=np.sin(np.arange(40)),
        terminated=stage,
        behaviour_prob=np.full(40, 0.5),
        target=lambda x: jnp.array([0.25, 0.75]),
        features=waves,
        discount=0.5,
    )
    line = gtd.problems.from_environment(
        Line(), discount=0.5, features=waves, target=lambda x: jnp.array([0.25, 0.75]), samples=100
    )
    lake = gtd.problems.from_gymnasium(
        "FrozenLake-v1", discount=0.9, features=gtd.features.one_hot(16, 4)
    )
    momentum = gtd.with_optimizer(gtd.td, optax.sgd, momentum=0.5)
    return {
        "log": (gtd.lstd, log, {"ridge": [0.1, 1.0]}, {}),
        "environment": (gtd.gq_plus, line, grid, {"metrics": "rmsve"}),
        "agent": (gtd.agents.greedy_gq, lake, grid, {}),
        "family": (gtd.tdrc, gtd.problems.collision(), grid | {"lam": 0.5}, {}),
        "composed": (momentum, gtd.problems.boyan_chain(), grid, {}),
    }
