"""The equations, a short file per family. Nothing here knows of batching or environments."""

from gtd_jax.algorithms import (
    damped,
    differential,
    factored,
    gradient,
    hedged,
    hybrid,
    least_squares,
    residual,
    td,
    true_online,
)
from gtd_jax.learner.algorithm import declare_built_in

for _module in (
    damped,
    differential,
    factored,
    gradient,
    hedged,
    hybrid,
    least_squares,
    residual,
    td,
    true_online,
):
    declare_built_in(vars(_module).values())
