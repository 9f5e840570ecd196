"""The settings that a learner gets to choose from."""

from collections.abc import Mapping

import numpy as np
from scipy.stats import qmc

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.ranking import suite
from gtd_jax.sweeping.ranges import settings_at, varying


def settings_for(algorithm: Algorithm, hyper: Mapping[str, object]) -> list[dict[str, object]]:
    """The same number for every learner, spread evenly over whichever ranges it has.

    They are Hammersley's points, so each has a value of the first range to itself.
    """
    space = {
        name: values for name, values in {**suite.SPACE, **hyper}.items() if name in algorithm.hyper
    }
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
