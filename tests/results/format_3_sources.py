"""What `tests/data/format_3.nc` holds. Release 0.3.0 wrote it by running this file."""

import sys

import numpy as np

import gtd_jax as gtd

SAWS = np.arange(200)[:, None] % [5, 8] / 8
RATIO = gtd.Metric(lambda params, state, t: t.rho, of_transition=True)
SWEEPS = {
    "damped": (gtd.damped_td, gtd.problems.baird(), {"alpha": [0.003, 0.01]}),
    "stream": (
        gtd.td,
        gtd.problems.from_stream(SAWS, SAWS, [0.5, 0.8]),
        {"alpha": 0.1, "lam": 0.5},
    ),
    "agent": (gtd.agents.q_learning, gtd.problems.random_walk_with_actions(), {"alpha": 0.1}),
    "actor": (
        gtd.actor_critic(gtd.tdc, gtd.networks.linear(), off_policy=True),
        gtd.problems.random_mdp(),
        {"alpha": 0.1, "actor_alpha": 0.01},
    ),
}
METRICS = {"damped": {"rmspbe": "rmspbe", "ratio": RATIO}}
OPTIONS = {"seeds": 2, "steps": 80, "keep_state": True, "curve_points": 3, "progress": False}

if __name__ == "__main__":
    results = {k: gtd.sweep(*call, metrics=METRICS.get(k), **OPTIONS) for k, call in SWEEPS.items()}
    results["ranking"] = gtd.rank(gtd.tdc, problems=["baird"], rivals=gtd.td, steps=100)
    gtd.save(results, sys.argv[1])
