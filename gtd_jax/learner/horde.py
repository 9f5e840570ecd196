"""Many predictions learned from one stream (Sutton et al. 2011)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.learner.algorithm import Algorithm, LearnerState, cached
from gtd_jax.learner.params import Params
from gtd_jax.learner.replay import select_state
from gtd_jax.learner.transition import FEATURE_FIELDS, Transition
from gtd_jax.tracing.types import Numbers


class Horde(Algorithm):
    """An algorithm whose state has a leading axis of predictions."""


@cached
def gated(algorithm: Algorithm) -> Algorithm:
    """Makes an algorithm change only its traces on steps where `Transition.active` is False."""

    def update(params: Params, state: LearnerState, t: Transition) -> LearnerState:
        updated = algorithm.update(params, state, t)
        return (
            select_state(t.active, updated, state, but=algorithm.memory)
            if "active" in t.given
            else updated
        )

    return dataclasses.replace(algorithm, update=update)


@cached
def horde(algorithm: Algorithm) -> Algorithm:
    """Makes a learner of G general value functions at once, with shared hyper-parameters.

    `gtd.run` and `gtd.sweep` apply this themselves on a problem with many predictions.

    Args:
        algorithm: A linear learner without replay.

    Returns:
        An algorithm whose `init` takes weights of shape [G, n], and whose state has a leading axis
        of length G. In a transition, a field with an extra leading axis of length G has an entry
        for each prediction, and any other field is shared. `reward` is the cumulant.

    Raises:
        ValueError: If the algorithm is a horde already, or is `seeded`, as one with a network or
            replay is.

    Examples:
        >>> import gtd_jax as gtd, jax.numpy as jnp
        >>> learner, params = gtd.horde(gtd.td), gtd.td.params(alpha=0.5)
        >>> state = learner.init(params, jnp.zeros((3, 2)))
        >>> t = gtd.Transition(phi=[1, 0], reward=[1, 2, 3], discount=0.9, next_phi=[0, 1])
        >>> learner.update(params, state, t).theta.tolist()
        [[0.5, 0.0], [1.0, 0.0], [1.5, 0.0]]
    """
    if not isinstance(algorithm, Algorithm):
        raise ValueError(f"horde needs a gtd.Algorithm, got {algorithm!r}")
    if isinstance(algorithm, Horde):
        raise ValueError(f"{algorithm.name} is a horde already")
    if algorithm.seeded:
        raise ValueError(
            f"a horde does not apply to {algorithm.name}: it takes linear learners without replay. "
            "Sweep each prediction as a problem of its own"
        )

    def init(params: Params, initial_weights: Numbers) -> LearnerState:
        weights = jnp.asarray(initial_weights)
        inputs.shaped("initial_weights", weights, (None, None), advice=", a row per prediction")
        return jax.vmap(algorithm.init, (None, 0))(params, weights)

    def update(params: Params, state: LearnerState, t: Transition) -> LearnerState:
        per_prediction = {k: v for k, v in t.given.items() if np.ndim(v) > (k in FEATURE_FIELDS)}
        for name, value in per_prediction.items():
            inputs.shaped(name, value, (len(state.theta), ...), advice=" in this horde")

        def update_prediction(state: LearnerState, per_prediction: dict[str, Any]) -> LearnerState:
            return gated(algorithm).update(params, state, t.replace(**per_prediction))

        return jax.vmap(update_prediction)(state, per_prediction)

    fields = {field.name: getattr(algorithm, field.name) for field in dataclasses.fields(algorithm)}
    return dataclasses.replace(Horde(**fields), init=init, update=update, parts=None)
