"""Problems: environments with policies and features, and the errors of weights on them."""

from gtd_jax.problems.benchmarks.baird import baird
from gtd_jax.problems.benchmarks.chains import (
    boyan_chain,
    collision,
    random_walk,
    random_walk_with_actions,
)
from gtd_jax.problems.benchmarks.differential import differential_counterexample
from gtd_jax.problems.benchmarks.memory import t_maze, trace_conditioning
from gtd_jax.problems.benchmarks.off_pac import off_pac_counterexample
from gtd_jax.problems.benchmarks.random_mdp import random_mdp
from gtd_jax.problems.benchmarks.rooms import rooms
from gtd_jax.problems.benchmarks.spiral import spiral
from gtd_jax.problems.finite.arrays import from_arrays
from gtd_jax.problems.finite.gymnasium import from_gymnasium
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.finite.predictions import many_predictions
from gtd_jax.problems.grid import Family
from gtd_jax.problems.logged.reading import from_log
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.simulated.environment import from_environment
from gtd_jax.problems.simulated.gymnax import from_gymnax
from gtd_jax.problems.simulated.simulator import Environment
from gtd_jax.problems.streams.reading import from_stream
from gtd_jax.problems.streams.stream import Stream

__all__ = [
    "Environment",
    "Family",
    "FiniteProblem",
    "Problem",
    "Stream",
    "baird",
    "boyan_chain",
    "collision",
    "differential_counterexample",
    "from_arrays",
    "from_environment",
    "from_gymnasium",
    "from_gymnax",
    "from_log",
    "from_stream",
    "many_predictions",
    "off_pac_counterexample",
    "random_mdp",
    "random_walk",
    "random_walk_with_actions",
    "rooms",
    "spiral",
    "t_maze",
    "trace_conditioning",
]
