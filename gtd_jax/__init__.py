"""Gradient temporal-difference learning in JAX."""

import importlib
from typing import TYPE_CHECKING

from gtd_jax import agents, deep, features, metrics, networks, policies, problems
from gtd_jax.agents import agent
from gtd_jax.algorithms import traces
from gtd_jax.algorithms.damped import damped_td
from gtd_jax.algorithms.differential import differential_gq, differential_td
from gtd_jax.algorithms.factored import double_factored_gq, factored_gq
from gtd_jax.algorithms.gradient import (
    bs_gtd,
    bs_gtd2,
    gq,
    gq2,
    gq_neu,
    gq_plus,
    gtd,
    gtd2,
    proximal_gtd2,
    tdc,
    tdrc,
)
from gtd_jax.algorithms.hedged import hedged_td
from gtd_jax.algorithms.hybrid import ab, faded_gq_plus, htd, hybrid_gq, sthtd_mp, tdgq
from gtd_jax.algorithms.least_squares import fpkf, kalman_td, lspe, lstd
from gtd_jax.algorithms.residual import brm, brm_double
from gtd_jax.algorithms.td import abtd, etd, expected_sarsa, sarsa, td, tree_backup, vtrace
from gtd_jax.algorithms.true_online import true_online_tdc
from gtd_jax.checks.axes import fixed
from gtd_jax.control.actor_critic import actor_critic
from gtd_jax.control.agent import Agent
from gtd_jax.control.state import AgentState
from gtd_jax.learner.algorithm import Algorithm, td_error
from gtd_jax.learner.averaging import with_averaging
from gtd_jax.learner.building import from_parts
from gtd_jax.learner.combinators import recompute_td_error, regularize, with_trace
from gtd_jax.learner.horde import horde
from gtd_jax.learner.network import Network
from gtd_jax.learner.observations import PerAction
from gtd_jax.learner.optimizers import with_optimizer
from gtd_jax.learner.params import Hyper, hyperparameters
from gtd_jax.learner.replay import with_replay
from gtd_jax.learner.scaling import with_scaling
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.sparse import Sparse
from gtd_jax.learner.state import State
from gtd_jax.learner.step_bound import with_step_bound
from gtd_jax.learner.transition import Transition
from gtd_jax.learner.with_network import with_network
from gtd_jax.metrics import Metric
from gtd_jax.problems.grid import problem_grid
from gtd_jax.results.version import __version__
from gtd_jax.running.single import experience, run
from gtd_jax.sweeping.ranges import log_uniform, random_settings, uniform

if TYPE_CHECKING:
    from gtd_jax import exact, plot, stats
    from gtd_jax.ranking.standings import rank
    from gtd_jax.results.merging import merge
    from gtd_jax.results.storage import load, save
    from gtd_jax.selection.evaluating import evaluate
    from gtd_jax.selection.rerunning import rerun
    from gtd_jax.selection.tuning import tune
    from gtd_jax.sweeping.cell_state import params_of, state_of
    from gtd_jax.sweeping.grid_sweep import sweep
    from gtd_jax.sweeping.one_call import run_grid
    from gtd_jax.sweeping.saved_states import load_state, save_state
    from gtd_jax.sweeping.unfinished import load_checkpoint

__all__ = [
    "Agent",
    "AgentState",
    "Algorithm",
    "Box",
    "Hyper",
    "Metric",
    "Network",
    "PerAction",
    "Sparse",
    "State",
    "Transition",
    "__version__",
    "ab",
    "abtd",
    "actor_critic",
    "agent",
    "agents",
    "brm",
    "brm_double",
    "bs_gtd",
    "bs_gtd2",
    "damped_td",
    "deep",
    "differential_gq",
    "differential_td",
    "double_factored_gq",
    "etd",
    "evaluate",
    "exact",
    "expected_sarsa",
    "experience",
    "factored_gq",
    "faded_gq_plus",
    "features",
    "fixed",
    "fpkf",
    "from_parts",
    "gq",
    "gq2",
    "gq_neu",
    "gq_plus",
    "gtd",
    "gtd2",
    "hedged_td",
    "horde",
    "htd",
    "hybrid_gq",
    "hyperparameters",
    "kalman_td",
    "load",
    "load_checkpoint",
    "load_state",
    "log_uniform",
    "lspe",
    "lstd",
    "merge",
    "metrics",
    "networks",
    "params_of",
    "plot",
    "policies",
    "problem_grid",
    "problems",
    "proximal_gtd2",
    "random_settings",
    "rank",
    "recompute_td_error",
    "regularize",
    "rerun",
    "run",
    "run_grid",
    "sarsa",
    "save",
    "save_state",
    "state_of",
    "stats",
    "sthtd_mp",
    "sweep",
    "td",
    "td_error",
    "tdc",
    "tdgq",
    "tdrc",
    "traces",
    "tree_backup",
    "true_online_tdc",
    "tune",
    "uniform",
    "vtrace",
    "with_averaging",
    "with_network",
    "with_optimizer",
    "with_replay",
    "with_scaling",
    "with_step_bound",
    "with_trace",
]

# These bring xarray, matplotlib, scipy or optax with them, so they load on first use.
_LAZY_MODULES = ("exact", "plot", "stats")
_LAZY_FUNCTIONS = {
    "evaluate": "selection.evaluating",
    "load": "results.storage",
    "load_checkpoint": "sweeping.unfinished",
    "load_state": "sweeping.saved_states",
    "merge": "results.merging",
    "params_of": "sweeping.cell_state",
    "rank": "ranking.standings",
    "rerun": "selection.rerunning",
    "run_grid": "sweeping.one_call",
    "save": "results.storage",
    "save_state": "sweeping.saved_states",
    "state_of": "sweeping.cell_state",
    "sweep": "sweeping.grid_sweep",
    "tune": "selection.tuning",
}


if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"gtd_jax.{name}")
        if name in _LAZY_FUNCTIONS:
            return getattr(importlib.import_module(f"gtd_jax.{_LAZY_FUNCTIONS[name]}"), name)
        raise AttributeError(f"module 'gtd_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
