"""A learner's first state."""

import jax
import jax.numpy as jnp

from gtd_jax.learner.algorithm import Algorithm, LearnerState
from gtd_jax.learner.horde import Horde
from gtd_jax.learner.joint import first_prediction
from gtd_jax.learner.network import Network, outputs_for
from gtd_jax.learner.params import Params
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Key, Tree, Weights


def first_state(
    learner: Algorithm,
    params: Params,
    key: Key,
    example: Transition | None,
    initial_weights: Weights | None,
    theta: Tree = None,
) -> LearnerState:
    """Returns a learner's state before any update.

    Args:
        learner: Any learner.
        params: Its hyper-parameters.
        key: Draws a network's weights, and gives the learner a key if it is `seeded`.
        example: A transition like those to come. Only a `seeded` learner needs one.
        initial_weights: Those of linear features. A network reads them only with `from_linear`.
        theta: The learner's weights. They take the place of drawn or initial ones.
    """
    network = learner.network
    if theta is None and not (network and learner.seeded):
        theta = jnp.asarray(initial_weights)
    if not learner.seeded:
        return learner.init(params, theta)
    assert example is not None
    for_network, for_learner = jax.random.split(key)
    if network:
        single = first_prediction(example) if isinstance(learner, Horde) else example
        if theta is None and initial_weights is not None:
            theta = _from_linear(network, jnp.asarray(initial_weights), outputs_for(single))
        theta = (
            network.draw(for_network, single.phi, outputs_for(single)) if theta is None else theta
        )
        network.check(theta, single)
    return learner.init(params, theta, key=for_learner, example=example)


def _from_linear(network: Network, weights: Weights, outputs: int) -> Tree:
    """The network that starts at linear weights, or None. A horde's have a row for each output."""
    if not (start := network.from_linear):
        return None
    if weights.ndim == 1:
        return start(weights, outputs)
    return jax.tree.map(
        lambda *parts: jnp.concatenate(parts, -1), *(start(row, 1) for row in weights)
    )
