"""What `tests/data/format_2_states.nc` holds. Release 0.2.0 wrote it by running this file."""

import sys

import jax.numpy as jnp

import gtd_jax as gtd


def _init(key, x, outputs):
    return {"params": {"w": jnp.zeros((x.size, outputs))}, "batch_stats": {"mean": jnp.zeros(1)}}


def _apply(variables, x):
    return (x - variables["batch_stats"]["mean"]) @ variables["params"]["w"]


WALK = gtd.problems.random_walk("inverted")
SCALED = gtd.with_scaling(gtd.with_replay(gtd.deep.td(gtd.networks.mlp([4])), 40, 4))
SWEEPS = {
    "scaled_replay": (SCALED, WALK, {"alpha": [0.003, 0.01]}),
    "dqn": (
        gtd.deep.dqn(gtd.networks.linear()),
        gtd.problems.random_walk_with_actions(),
        {"alpha": 0.01, "buffer_size": 32},
    ),
    "batch_stats": (gtd.deep.td(gtd.Network(_init, _apply)), WALK, {"alpha": 0.05, "lam": 0.5}),
}
OPTIONS = {"seeds": 2, "keep_state": True, "curve_points": 3, "progress": False}

if __name__ == "__main__":
    results = {name: gtd.sweep(*call, steps=400, **OPTIONS) for name, call in SWEEPS.items()}
    gtd.save(results, sys.argv[1])
