"""`with_averaging`, and the weighted mean of iterates that it keeps."""

from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp

from gtd_jax.learner.algorithm import Algorithm, LearnerState, cached
from gtd_jax.learner.carries import having_seen
from gtd_jax.learner.combinators import AVERAGED
from gtd_jax.learner.functions import Predictor
from gtd_jax.learner.horde import Horde
from gtd_jax.learner.params import Params
from gtd_jax.learner.recurrence import RecurrentCarry, forgetting
from gtd_jax.learner.state import State
from gtd_jax.learner.trainable import trainable, with_trainable, zeros_like_weights
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing import flags
from gtd_jax.tracing.types import Array, Tree

T = TypeVar("T")


def no_steps(weights: Tree) -> Array:
    """A count of 0. It is a float, so in float32 it stops at 2²⁴, before 1 − β would round to 1."""
    return jnp.zeros((), jnp.result_type(jnp.float32, *jax.tree.leaves(weights)))


def share_of_latest(count: Array) -> Array:
    """β = 4/(t + 4), which weights the iterates by about t³."""
    return 4 / (count + 4)


def lag_after(lag: T, old: T, new: T, beta: Array) -> T:
    """θ̄ += β(θ − θ̄), written for the lag θ̄ − θ, since float32 would lose so small a change to θ̄."""

    def of_leaf(lag: Array, old: Array, new: Array) -> Array:
        return ((1 - beta) * (lag - (new - old))).astype(lag.dtype)

    return jax.tree.map(of_leaf, lag, old, new)


class AveragedState(NamedTuple):
    """The state of a rule with averaging.

    Attributes:
        theta: The mean of the rule's weights.
        inner: The rule's own state.
        lag: The mean minus the rule's weights.
        steps: How many steps the mean is over.
        carry: What a recurrent network with the mean weights remembers of the episode.
    """

    theta: Tree
    inner: LearnerState
    lag: Tree
    steps: Array
    carry: dict[str, RecurrentCarry] | None = None

    # A run looks for these two in any state. Each is absent wherever the rule's is.
    @property
    def scaling(self) -> Tree:
        return cast(State, self.inner).scaling

    @property
    def average_reward(self) -> Array:
        return self.inner.average_reward  # type: ignore[attr-defined]


class _Averaged(Algorithm):
    @property
    def keeps_carries(self) -> bool:
        return True


@cached
def with_averaging(algorithm: Algorithm) -> Algorithm:
    """Reports a weighted mean of a rule's weights, which has less noise (Polyak and Ruppert).

    The rule learns as ever, in `state.inner`. After step t, counted from 0, `state.theta` moves
    the share 4/(t + 4) of the way to the rule's weights. That mean lags ever further behind values
    that change, so it is for a fixed prediction problem.

    Args:
        algorithm: Any learner, linear or with a network. Apply the other combinators first, except
            for `horde`.

    Returns:
        An algorithm with the same hyper-parameters, and "averaged_" before its name. No agent takes
        it as its learner or critic.

    Raises:
        ValueError: If the algorithm is an agent or a horde, or has a `predict` of its own.

    Examples:
        >>> import gtd_jax as gtd
        >>> averaged = gtd.with_averaging(gtd.td)
        >>> params = averaged.params(alpha=1.0)
        >>> state = averaged.init(params, [0.0])
        >>> for reward in 5.0, 0.0:
        ...     t = gtd.Transition(phi=[1.0], reward=reward, discount=0.0, next_phi=[0.0])
        ...     state = averaged.update(params, state, t)
        >>> state.inner.theta.tolist(), round(state.theta.item(), 3)
        ([0.0], 1.0)
    """
    _check(algorithm)
    network = algorithm.network

    def init(params: Params, initial_weights: Tree, **seed: Tree) -> AveragedState:
        inner = algorithm.init(params, initial_weights, **seed)
        lag = zeros_like_weights(inner.theta, network)
        carry = {"theta": inner.carry["theta"]} if network and network.recurrence else None
        return AveragedState(inner.theta, inner, lag, no_steps(lag), carry)

    @flags.with_plain_arithmetic
    def update(params: Params, state: AveragedState, t: Transition) -> AveragedState:
        inner = algorithm.update(params, state.inner, t)
        old, new = (trainable(learner.theta, network) for learner in (state.inner, inner))
        lag = lag_after(state.lag, old, new, share_of_latest(state.steps))
        theta = with_trainable(inner.theta, jax.tree.map(jnp.add, new, lag))
        carry = None
        if state.carry:
            seen = having_seen(network, cast(State, state), t.with_joined_features().phi)
            carry = forgetting(seen.carry, t.ended)
        return AveragedState(theta, inner, lag, state.steps + 1, carry)

    return _Averaged(
        f"averaged_{algorithm.name}",
        algorithm.params,
        init,
        update,
        values=algorithm.values,
        label=f"Averaged {algorithm.label}",
        ignores_policy=algorithm.ignores_policy,
        memory=tuple(f"inner.{field}" for field in algorithm.memory),
        family=algorithm.family,
        variant=algorithm.variant + AVERAGED,
        doc=f"{algorithm.label}, with the mean of its weights for its values.",
        network=network,
        seeded=algorithm.seeded,
        differential=algorithm.differential,
        prediction_only=True,
    )


def _check(algorithm: Algorithm) -> None:
    if not isinstance(algorithm, Algorithm):
        raise ValueError(f"with_averaging needs a gtd.Algorithm, got {algorithm!r}")
    refusal = f"with_averaging does not apply to {algorithm.name}"
    if not isinstance(algorithm.predict, Predictor):  # which every learner has
        raise ValueError(f"{refusal}: it is an agent, whose values change with its policy")
    if isinstance(algorithm, Horde):
        raise ValueError(f"{refusal}: it is a horde. Write gtd.horde(gtd.with_averaging(rule))")
    if algorithm.has_own_predict:
        raise ValueError(
            f"{refusal}: it has a predict of its own, which may read weights that would not be "
            "averaged. Keep the mean in the rule's own state"
        )
