"""Problems: environments with policies and features, and the errors of weights on them."""

from gtd_jax.problems.arrays import from_arrays
from gtd_jax.problems.baird import baird
from gtd_jax.problems.base import Problem
from gtd_jax.problems.chains import boyan_chain, collision, random_walk, random_walk_with_actions
from gtd_jax.problems.environment import from_environment, from_gymnax
from gtd_jax.problems.finite import FiniteProblem
from gtd_jax.problems.grid import Family
from gtd_jax.problems.gymnasium import from_gymnasium
from gtd_jax.problems.log_reading import from_log
from gtd_jax.problems.predictions import many_predictions
from gtd_jax.problems.random_mdp import random_mdp
from gtd_jax.problems.rooms import rooms
from gtd_jax.problems.simulated import Environment

__all__ = [
    "Environment",
    "Family",
    "FiniteProblem",
    "Problem",
    "baird",
    "boyan_chain",
    "collision",
    "from_arrays",
    "from_environment",
    "from_gymnasium",
    "from_gymnax",
    "from_log",
    "many_predictions",
    "random_mdp",
    "random_walk",
    "random_walk_with_actions",
    "rooms",
]
