"""What `tests/data/format_4_kinds.nc` and `format_4_state.nc` hold. Release 0.4.0 wrote them with

python -m tests.results.format_4_sources tests/data
"""

import sys
from pathlib import Path

import numpy as np

import gtd_jax as gtd
from gtd_jax import deep, networks, problems

SAWS = np.arange(200)[:, None] % [5, 8] / 8
MAZE = problems.t_maze(1)
SWEEPS = {
    "suite": (
        deep.stream_ac(networks.rtu(2)),
        {"maze": MAZE, "walk": problems.random_walk()},
        {"kappa": [2, 3]},
    ),
    "rollouts": (deep.ppo(networks.mlp([2]), envs=2), MAZE, {"rollout": 4, "minibatches": 2}),
    "recordings": (
        gtd.with_scaling(gtd.td),
        problems.from_stream(SAWS, SAWS, [0.5, 0.8], ends=np.arange(200) % 100 == 99),
        {"alpha": 0.1, "lam": 0.5},
    ),
    "hedged": (gtd.hedged_td, problems.baird(), {"alpha": 0.01}),
}
METRICS = {"rollouts": gtd.metrics.frozen_return(2)}
OPTIONS = {"seeds": 2, "steps": 20, "keep_state": True, "curve_points": 3, "progress": False}
ONE_RUN = {"problem": "walk", "kappa": 3, "seed": 1}

if __name__ == "__main__":
    results = {k: gtd.sweep(*call, metrics=METRICS.get(k), **OPTIONS) for k, call in SWEEPS.items()}
    results["ranking"] = gtd.rank(gtd.tdc, problems=["baird"], rivals=gtd.td, steps=100)
    gtd.save(results, Path(sys.argv[1], "format_4_kinds.nc"))
    state = gtd.state_of(results["suite"].sel(ONE_RUN), SWEEPS["suite"][0])
    gtd.save_state(state, Path(sys.argv[1], "format_4_state.nc"))
