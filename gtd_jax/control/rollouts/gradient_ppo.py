"""Gradient PPO (Elelimy et al. 2025): PPO's actor, with a gradient-TD critic.

In each minibatch of whole sequences, the critic's advantage A is computed again at the present
weights. A third network, with the weights w and the output h, estimates it.

    direction of θ:   mean((A − h)∇v(s) − h∇A)      GTD2 has only the second term
    direction of w:   mean((A − h)∇h) − reg · w     TDC and GTD2 have no penalty
"""

import dataclasses

from jax import lax

from gtd_jax.control.arguments import Spaces
from gtd_jax.control.rollouts.agent import Batch, Networks, count, shared_hyper
from gtd_jax.control.rollouts.ppo import ACTOR_HYPER, PPO
from gtd_jax.control.rollouts.returns import advantages
from gtd_jax.control.rollouts.rollout import mean
from gtd_jax.learner.params import Params, hyperparameters, non_negative
from gtd_jax.learner.vectors import Vector
from gtd_jax.tracing.types import Array, Scalar

_HYPER = {
    **shared_hyper(alpha=3e-3, rollout=256, minibatches=8, max_norm=0.5),
    **ACTOR_HYPER,
    "sequence": count(32),
    "eta": non_negative(1.0),
}
GRADIENT_PPO_PARAMS = {
    "tdrc": hyperparameters(**_HYPER, reg=non_negative(1.0)),
    "tdc": hyperparameters(**_HYPER),
    "gtd2": hyperparameters(**_HYPER),
}


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class GradientPPO(PPO):
    """What `gtd.deep.gradient_ppo` makes."""

    rule: str

    def outputs(self, spaces: Spaces) -> dict[str, int]:
        return super().outputs(spaces) | {"w": 1}

    def step_sizes(self, params: Params) -> dict[str, Scalar]:
        return super().step_sizes(params) | {"w": params.alpha * params.eta}

    def critic_loss(self, params: Params, weights: Networks, batch: Batch) -> Array:
        """Its gradients are minus the directions, so none is formed for a single transition."""
        steps, _ = batch
        values = self.state_values(weights["theta"], steps.phi)
        next_values = self.state_values(weights["theta"], steps.next_phi)
        advantage = advantages(steps, values, next_values, params.lam)
        h = self.state_values(weights["w"], steps.phi)
        error = lax.stop_gradient(advantage - h)

        terms = lax.stop_gradient(h) * advantage - error * h
        if self.rule != "gtd2":
            terms -= error * values
        loss = mean(terms, steps.active)
        if self.rule == "tdrc":
            w = Vector.of(weights["w"], self.network)
            loss += params.reg * (w @ w) / 2
        return loss
