"""PPO (Schulman et al. 2017), with separate networks for the actor and the critic.

A is the advantage, v₀ the value and π₀ the probability from before the first pass. Â is A
standardised within the minibatch, and ρ = π(a|s)/π₀.

    the actor raises    mean(min(ρÂ, clip(ρ, 1 − ε, 1 + ε)Â) + τH)
    the critic lowers   ¼ mean(max((v − v₀ − A)², (clip(v − v₀, −c, c) − A)²))
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax.numpy as jnp

from gtd_jax.control.arguments import Spaces, checked_mask
from gtd_jax.control.distributions import Gaussian, Softmax, distribution, output_count
from gtd_jax.control.rollouts.agent import Batch, Networks, RolloutAgent, shared_hyper
from gtd_jax.control.rollouts.returns import advantages
from gtd_jax.control.rollouts.rollout import at_each_step, mean
from gtd_jax.control.state import AgentState
from gtd_jax.learner.params import Hyper, Params, hyperparameters, non_negative
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing import flags
from gtd_jax.tracing.differentiation import root
from gtd_jax.tracing.types import Array, Key, Numbers, Scalar, Tree

if TYPE_CHECKING:
    import optax

ACTOR_HYPER = {
    "actor_alpha": non_negative(3e-4),
    "clip": Hyper(0.2, above=0, finite=False),
    "entropy": non_negative(0.0),
}
PPO_PARAMS = hyperparameters(
    **shared_hyper(alpha=3e-4, rollout=256, minibatches=32, max_norm=0.5),
    **ACTOR_HYPER,
    value_clip=Hyper(0.2, above=0, finite=False),
)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class PPO(RolloutAgent):
    """What `gtd.deep.ppo` makes."""

    def outputs(self, spaces: Spaces) -> dict[str, int]:
        return {"theta": 1, "actor": output_count(spaces.actions)}

    def optimizer(self, rate: Callable[[Array], Scalar]) -> "optax.GradientTransformation":
        import optax  # slow to import

        return optax.adam(rate, eps=1e-5)

    def step_sizes(self, params: Params) -> dict[str, Scalar]:
        return {"theta": params.alpha, "actor": params.actor_alpha}

    def choose(
        self, params: Params, state: AgentState, key: Key, x: Array, available: Array | None
    ) -> tuple[Array, Array]:
        policy = self._policy(state.setup.spaces, state.actor, x, available)
        return policy.sample(key), policy.mode()

    def fixed(
        self, params: Params, spaces: Spaces, weights: Networks, steps: Transition
    ) -> tuple[Array, ...]:
        values = self.state_values(weights["theta"], steps.phi)
        next_values = self.state_values(weights["theta"], steps.next_phi)
        log_probs, _ = self._log_probs_and_entropies(spaces, weights["actor"], steps)
        return advantages(steps, values, next_values, params.lam), values, log_probs

    def loss(self, params: Params, spaces: Spaces, weights: Networks, minibatch: Batch) -> Array:
        objective = self.actor_objective(params, spaces, weights["actor"], minibatch)
        return self.critic_loss(params, weights, minibatch) - objective

    def actor_objective(self, params: Params, spaces: Spaces, actor: Tree, batch: Batch) -> Array:
        steps, (advantage, _, first_log_probs) = batch
        centred = advantage - mean(advantage, steps.active)
        standardised = centred / (root(mean(centred**2, steps.active)) + 1e-8)
        log_probs, entropies = self._log_probs_and_entropies(spaces, actor, steps)
        ratio = jnp.exp(jnp.where(steps.active, log_probs - first_log_probs, 0))
        clipped = jnp.clip(ratio, 1 - params.clip, 1 + params.clip)
        gain = jnp.minimum(ratio * standardised, clipped * standardised)
        return mean(gain + params.entropy * entropies, steps.active)

    def critic_loss(self, params: Params, weights: Networks, batch: Batch) -> Array:
        steps, (advantage, first_values, _) = batch
        change = self.state_values(weights["theta"], steps.phi) - first_values
        clipped = jnp.clip(change, -params.value_clip, params.value_clip)
        error = jnp.maximum((change - advantage) ** 2, (clipped - advantage) ** 2)
        return mean(error, steps.active) / 4

    @flags.with_plain_arithmetic
    def policy(
        self, state: AgentState, observation: Tree, available: Numbers | None = None
    ) -> Softmax | Gaussian:
        """Returns the distribution over actions at one observation, as an actor-critic's does."""
        x = self.input_at(state, observation)
        spaces = state.setup.spaces
        mask = checked_mask("available", available, output_count(spaces.actions))
        return self._policy(spaces, state.actor, x, mask)

    def _policy(
        self, spaces: Spaces, actor: Tree, x: Array, available: Array | None
    ) -> Softmax | Gaussian:
        return distribution(self.network.values(actor, x), spaces.actions, available)

    def _log_probs_and_entropies(
        self, spaces: Spaces, actor: Tree, steps: Transition
    ) -> tuple[Array, Array]:
        def at(t: Transition) -> tuple[Array, Array]:
            policy = self._policy(spaces, actor, t.phi, t.available)
            return policy.log_prob(t.need("action")), policy.entropy()

        return at_each_step(at, steps)
