"""A run reports nothing that its name does not mean."""

import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from experiments.workloads import CartPole
from tests.helpers import run, sweep

FEW = {"discount": 0.9, "time_limit": 20, "rollouts_per_state": 1, "horizon": 5}
FEW |= {"target": lambda x: jnp.array([0.4, 0.6])}


def test_a_healthy_state_keeps_its_nan_and_goes_on_from_it():
    def update(params, state, t):
        delta = gtd.td_error(state.theta, t)
        errors = state.w.at[jnp.argmax(t.phi)].set(abs(delta))
        step = params.alpha * t.rho * delta / (1 + jnp.nanmean(errors))
        return gtd.State(state.theta + step * t.phi, errors)

    def init(params, theta):
        return gtd.State(theta, jnp.full(8, jnp.nan))

    call = (
        gtd.Algorithm("calm", gtd.hyperparameters("alpha"), init, update),
        gtd.problems.random_walk(),
    )
    first = sweep(*call, {"alpha": 0.1}, seeds=2, steps=20, keep_state=True)
    assert np.isnan(first["state.w"][:, -1]).all()
    assert (sweep(*call, {"alpha": 0.1}, seeds=2, steps=2000, state=first).rmspbe_final < 0.1).all()


@pytest.mark.parametrize(("alpha", "diverges"), [(0.01, False), (30, True)])
def test_a_mask_on_an_action_that_is_not_taken_neither_is_nor_hides_divergence(alpha, diverges):
    def values(weights, x):
        return jnp.where(jnp.array([True, False]), x @ weights, -1e30)

    network = gtd.Network(gtd.networks.linear().init, values)
    agent = gtd.agent(gtd.deep.td(network), gtd.policies.greedy)
    done = run(agent, {"alpha": alpha}, gtd.problems.random_walk(), steps=40)
    assert np.isfinite(done.state.theta).all()
    assert done.diverged == diverges


def test_an_agents_error_needs_a_policy_that_somebody_chose():
    def cliff(**policy):
        features = gtd.features.one_hot(48, 4)
        return gtd.problems.from_gymnasium(
            "CliffWalking-v1", discount=0.9, features=features, **policy
        )

    with pytest.raises(ValueError, match=r"given none\. Pass it target="):
        run(gtd.agents.q_learning, {"alpha": 0.1}, cliff(), steps=5, metrics="rmsve")
    chosen = cliff(target=np.full((48, 4), 0.25))
    assert (
        run(gtd.agents.q_learning, {"alpha": 0.1}, chosen, steps=5, metrics="rmsve").mean["rmsve"]
        > 0
    )


@pytest.mark.slow
def test_a_networks_rmspbe_is_estimated_only_from_enough_samples():
    learner, hyper = gtd.deep.td(gtd.networks.mlp([2], layer_norm=False)), {"alpha": 0.01}
    few, enough = (gtd.problems.from_environment(CartPole(), samples=n, **FEW) for n in (130, 260))
    with pytest.raises(ValueError, match=r"13 weights .* samples=260 or more"):
        run(learner, hyper, few, steps=2, metrics="rmspbe")
    assert run(learner, hyper, enough, steps=2, metrics="rmspbe").final["rmspbe"] > 0
