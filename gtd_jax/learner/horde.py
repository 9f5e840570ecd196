"""Many predictions learned from one stream (Sutton et al. 2011)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.learner.algorithm import Algorithm, LearnerState, cached
from gtd_jax.learner.functions import Predictor
from gtd_jax.learner.joint import joint
from gtd_jax.learner.params import Params, build
from gtd_jax.learner.transition import FEATURE_FIELDS, Transition
from gtd_jax.tracing.types import Array, Key, Numbers


class Horde(Algorithm):
    """An algorithm that learns many predictions: by a network with an output for each, or else with
    a leading axis in its state.
    """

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


def _own_fields(t: Transition, predictions: int) -> dict[str, Array]:
    """Picks the fields that have an entry for each prediction."""
    fields = {k: v for k, v in t.given.items() if np.ndim(v) > (k in FEATURE_FIELDS)}
    for name, value in fields.items():
        inputs.shaped(name, value, (predictions, ...), advice=" in this horde")
    return fields


def _with(params: Params, own: dict[str, Array]) -> Params:
    return build(type(params), params._asdict() | own)


@cached
def horde(algorithm: Algorithm) -> Algorithm:
    """Makes a learner of G general value functions at once.

    `gtd.run` and `gtd.sweep` apply this themselves on a problem with many predictions.

    Args:
        algorithm: A linear learner without replay, or a learner with a network.

    Returns:
        An algorithm whose `init` takes weights of shape [G, n], and whose state has a leading axis
        of length G. In a transition, a field with an extra leading axis of length G has an entry
        for each prediction, and any other field is shared. `reward` is the cumulant. A
        hyper-parameter that is an array has an entry for each prediction along its first axis.
        A network instead has one set of weights with G outputs, and one value of each
        hyper-parameter. Its transitions have G rewards or G discounts.

    Raises:
        ValueError: If the algorithm is a horde already, or is linear and has replay. If it has a
            network, and its steps for several predictions cannot be added up.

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
    fields = {f.name: getattr(algorithm, f.name) for f in dataclasses.fields(algorithm) if f.init}
    if algorithm.network:
        parts = joint(algorithm)
        return dataclasses.replace(
            Horde(**fields), init=parts.init, update=parts.update, parts=None
        )
    if algorithm.seeded and not (algorithm.parts and set(algorithm.parts.stages) == {"scaling"}):
        raise ValueError(
            f"a horde does not apply to {algorithm.name}: it takes linear learners without replay. "
            "Sweep each prediction as a problem of its own"
        )

    def init(
        params: Params,
        initial_weights: Numbers,
        *,
        key: Key | None = None,
        example: Transition | None = None,
    ) -> LearnerState:
        weights = jnp.asarray(initial_weights)
        inputs.shaped("initial_weights", weights, (None, None), advice=", a row per prediction")

        def init_prediction(
            own: dict[str, Array], row: Array, fields: dict[str, Array]
        ) -> LearnerState:
            seed = {"key": key, "example": example and example.replace(**fields)}
            return algorithm.init(_with(params, own), row, **(seed if algorithm.seeded else {}))

        fields = _own_fields(example, len(weights)) if example else {}
        return jax.vmap(init_prediction)(_per_prediction(params, len(weights)), weights, fields)

    def update(params: Params, state: LearnerState, t: Transition) -> LearnerState:
        def update_prediction(
            own: dict[str, Array], state: LearnerState, fields: dict[str, Array]
        ) -> LearnerState:
            return algorithm.update(_with(params, own), state, t.replace(**fields))

        own = _per_prediction(params, len(state.theta))
        return jax.vmap(update_prediction)(own, state, _own_fields(t, len(state.theta)))

    def predict(state: LearnerState, features: Array) -> Array:
        return jax.vmap(algorithm.predict, (0, None))(state, features)

    own = Predictor(None, predict if algorithm.has_own_predict else None)
    return dataclasses.replace(Horde(**fields), init=init, update=update, predict=own, parts=None)
