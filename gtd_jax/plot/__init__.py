"""Plots of results. Each plot draws on the matplotlib axes it is given, or on new ones."""

from gtd_jax.plot.curves import learning_curves, problem_axis, sensitivity
from gtd_jax.plot.legends import legend
from gtd_jax.plot.looks import look
from gtd_jax.plot.maps import heat_map, stability_map
from gtd_jax.plot.profiles import profile
from gtd_jax.plot.ranks import ranking
from gtd_jax.plot.streams import predictions
from gtd_jax.plot.vectors import trajectories

__all__ = [
    "heat_map",
    "learning_curves",
    "legend",
    "look",
    "predictions",
    "problem_axis",
    "profile",
    "ranking",
    "sensitivity",
    "stability_map",
    "trajectories",
]
