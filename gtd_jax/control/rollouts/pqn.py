"""PQN (Gallici et al. 2025): Q-learning from rollouts, with no replay and no target network.

It acts ε-greedily. Peng's return G is fixed before the first pass, and each step lowers

    ½ mean((q(s, a) − G)²)
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from gtd_jax.control.arguments import Spaces
from gtd_jax.control.rollouts.agent import Batch, Networks, RolloutAgent, shared_hyper
from gtd_jax.control.rollouts.returns import peng_returns
from gtd_jax.control.rollouts.rollout import at_each_step, mean
from gtd_jax.control.state import AgentState
from gtd_jax.control.value_agent import greedy_action
from gtd_jax.learner.algorithm import DoesNotApply
from gtd_jax.learner.network import unmasked
from gtd_jax.learner.params import Params, hyperparameters
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.transition import Transition
from gtd_jax.policies import decaying_epsilon_greedy as exploring
from gtd_jax.problems.sampling import draw_from
from gtd_jax.tracing.types import Array, Key, Scalar

if TYPE_CHECKING:
    import optax

PQN_PARAMS = hyperparameters(
    **shared_hyper(alpha=1e-3, rollout=64, minibatches=16, max_norm=10.0), **exploring.hyper
)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class PQN(RolloutAgent):
    """What `gtd.deep.pqn` makes."""

    def outputs(self, spaces: Spaces) -> dict[str, int]:
        if isinstance(spaces.actions, Box):
            raise DoesNotApply(
                f"{self.name} chooses among action values, so it does not apply to the continuous "
                f"actions {spaces.actions!r}. Use gtd.deep.ppo"
            )
        if spaces.shape and spaces.shape[:-1] == (spaces.actions,):
            raise DoesNotApply(
                f"{self.name} has an output for each action, so it takes no row of features for "
                f"each, as an observation of shape {spaces.shape} seems to be. Give it the state's "
                "features, or write image[..., None] for an image"
            )
        return {"theta": spaces.actions}

    def optimizer(self, rate: Callable[[Array], Scalar]) -> "optax.GradientTransformation":
        import optax  # slow to import

        return optax.radam(rate)

    def step_sizes(self, params: Params) -> dict[str, Scalar]:
        return {"theta": params.alpha}

    def choose(
        self, params: Params, state: AgentState, key: Key, x: Array, available: Array | None
    ) -> tuple[Array, Array]:
        assert exploring.schedule
        values = self.network.values(state.theta, x)
        now = params._replace(**exploring.schedule(params, state.steps))
        chances = exploring.among(now, values, unmasked(values, available))
        action = draw_from(chances, jax.random.bits(key, (), jnp.uint32))
        return action, greedy_action(values, key, available)

    def fixed(
        self, params: Params, spaces: Spaces, weights: Networks, steps: Transition
    ) -> tuple[Array, ...]:
        def next_best(t: Transition) -> Array:
            values = self.network.values(weights["theta"], t.next_phi)
            return jnp.where(unmasked(values, t.next_available), values, -jnp.inf).max()

        return (peng_returns(steps, at_each_step(next_best, steps), params.lam),)

    def loss(self, params: Params, spaces: Spaces, weights: Networks, minibatch: Batch) -> Array:
        steps, (returns,) = minibatch
        values = at_each_step(lambda t: self.network.value(weights["theta"], t), steps)
        return mean(jnp.where(steps.active, values - returns, 0) ** 2, steps.active) / 2
