"""Many predictions learned from one stream (Sutton et al. 2011)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.learner.algorithm import Algorithm, LearnerState, cached
from gtd_jax.learner.functions import Predictor
from gtd_jax.learner.params import Params, build
from gtd_jax.learner.transition import FEATURE_FIELDS, Transition
from gtd_jax.tracing.types import Array, Numbers


class Horde(Algorithm):
    """An algorithm whose state has a leading axis of predictions."""

    def _wrap_functions(self) -> None:
        """Its members are gated one by one."""


def _per_prediction(params: Params, predictions: int) -> dict[str, Array]:
    """Picks the hyper-parameters that are arrays. Shared, they would spread over the features."""
    arrays = {
        name: jnp.asarray(value)
        for name, value in params._asdict().items()
        if isinstance(value, list | tuple) or np.ndim(value)
    }
    for name, array in arrays.items():
        if len(array) not in (1, predictions):
            raise ValueError(
                f"{name} has {len(array)} entries, but a horde reads them as one for each of its "
                f"{predictions} predictions. To give all of them this whole array, pass [{name}]"
            )
    return {k: jnp.broadcast_to(v, (predictions, *v.shape[1:])) for k, v in arrays.items()}


def _with(params: Params, own: dict[str, Array]) -> Params:
    return build(type(params), params._asdict() | own)


@cached
def horde(algorithm: Algorithm) -> Algorithm:
    """Makes a learner of G general value functions at once.

    `gtd.run` and `gtd.sweep` apply this themselves on a problem with many predictions.

    Args:
        algorithm: A linear learner without replay.

    Returns:
        An algorithm whose `init` takes weights of shape [G, n], and whose state has a leading axis
        of length G. In a transition, a field with an extra leading axis of length G has an entry
        for each prediction, and any other field is shared. `reward` is the cumulant. A
        hyper-parameter that is an array has an entry for each prediction along its first axis.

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

        def init_prediction(own: dict[str, Array], row: Array) -> LearnerState:
            return algorithm.init(_with(params, own), row)

        return jax.vmap(init_prediction)(_per_prediction(params, len(weights)), weights)

    def update(params: Params, state: LearnerState, t: Transition) -> LearnerState:
        per_prediction = {k: v for k, v in t.given.items() if np.ndim(v) > (k in FEATURE_FIELDS)}
        for name, value in per_prediction.items():
            inputs.shaped(name, value, (len(state.theta), ...), advice=" in this horde")

        def update_prediction(
            own: dict[str, Array], state: LearnerState, fields: dict[str, Array]
        ) -> LearnerState:
            return algorithm.update(_with(params, own), state, t.replace(**fields))

        own = _per_prediction(params, len(state.theta))
        return jax.vmap(update_prediction)(own, state, per_prediction)

    def predict(state: LearnerState, features: Array) -> Array:
        return jax.vmap(algorithm.predict, (0, None))(state, features)

    fields = {f.name: getattr(algorithm, f.name) for f in dataclasses.fields(algorithm) if f.init}
    own = Predictor(None, predict if algorithm.has_own_predict else None)
    return dataclasses.replace(Horde(**fields), init=init, update=update, predict=own, parts=None)
