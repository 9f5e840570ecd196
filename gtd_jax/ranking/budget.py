"""The settings that a learner gets to choose from."""

from collections.abc import Mapping

import numpy as np
from scipy.stats import qmc

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.ranking import suite
from gtd_jax.sweeping.ranges import settings_at, varying


def settings_for(
    algorithm: Algorithm, hyper: Mapping[str, object], lam: float | None = None
) -> list[dict[str, object]]:
    """Spreads the suite's budget of settings evenly over the ranges that a learner has.

    Every learner gets the same number, before duplicates are dropped. The settings are Hammersley
    points, so no two share a value of the first range. `hyper` overrides the `lam` of a family.
    """
    given = {**suite.SPACE, **({} if lam is None else {"lam": lam}), **hyper}
    space = {name: values for name, values in given.items() if name in algorithm.hyper}
    for name, declared in algorithm.hyper.items():
        if declared.required and name not in space:
            raise ValueError(
                f"{algorithm.name} has no default for {name}, and the suite has no range for it. "
                f"Pass one, as in hyper={{{name!r}: gtd.log_uniform(0.01, 1)}}, or a value"
            )
    halton = qmc.Halton(max(0, len(varying(space)) - 1), scramble=False)
    points = np.column_stack([np.linspace(0, 1, suite.BUDGET), halton.random(suite.BUDGET)])
    settings = settings_at(space, points[:, : len(varying(space))])
    return list({repr(setting): setting for setting in settings}.values())
