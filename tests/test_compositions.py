"""What must hold for every composition of a rule with the combinators, on every kind of problem.

`python -m tests.test_compositions FIRST LAST` tries the compositions with those seeds. From
seed 200 on, they include recurrent networks and the agents that learn from rollouts.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from jax.flatten_util import ravel_pytree

import gtd_jax as gtd
from gtd_jax import deep, problems
from gtd_jax.learner.encoder import NetworkEncoder
from tests.helpers import mdp_arrays, run, sweep

STEPS, SEED = 25, 3
SIGHTS = np.cos(np.arange(12, dtype=np.float32)).reshape(4, 3)
NETWORK = gtd.networks.mlp([3], activation=jnp.tanh, layer_norm=False)
NAIVE = gtd.from_parts("naive", theta=lambda p, state, t, e: gtd.td_error(state.theta, t) * t.phi)
RULES = [
    gtd.td,
    gtd.tdrc,
    gtd.gq_plus,
    gtd.gtd2,
    gtd.etd,
    gtd.hybrid_gq,
    gtd.sarsa,
    gtd.tdgq,
    NAIVE,
]
DEEP_RULES = [deep.td, deep.tdrc, deep.maei_tdc]
RECURRENT = [
    gtd.networks.rtu(2),
    gtd.networks.lru(2),
    gtd.networks.gru(2, window=3),
    gtd.networks.frame_stack(2),
]
FROM_ROLLOUTS = [deep.ppo, deep.gradient_ppo, deep.pqn]


@dataclasses.dataclass(frozen=True)
class Ring:
    """Four places, the last of which ends the episode and shows `filler`."""

    unit: float
    pay: float
    filler: float
    num_actions = 2

    def observe(self, env_state):
        return jnp.where(env_state == 3, self.filler, self.unit * jnp.asarray(SIGHTS)[env_state])

    def reset(self, key):
        env_state = jax.random.randint(key, (), 0, 2)
        return env_state, self.observe(env_state)

    def step(self, key, env_state, action):
        env_state = jnp.maximum(env_state + 2 * action - 1, 0)
        return (
            env_state,
            self.observe(env_state),
            self.pay * (env_state - 1.5),
            env_state == 3,
            False,
        )


@dataclasses.dataclass(frozen=True)
class Composition:
    rule: gtd.Algorithm
    wrappers: tuple
    traced: bool
    acts: bool
    kind: str
    by_action: bool
    has_actor: bool
    x64: bool
    network: gtd.Network = NETWORK
    scales: bool = False
    counts: dict = dataclasses.field(default_factory=dict)

    @classmethod
    def drawn(cls, seed):
        random = np.random.RandomState(seed)
        network = NETWORK
        if seed >= 200 and random.uniform() < 0.7:
            network = RECURRENT[random.randint(len(RECURRENT))]
        if seed >= 200 and random.uniform() < 0.35:
            return cls.from_rollouts(random, network if random.uniform() < 0.1 else NETWORK)
        chances = (0.3, 1, 0.1) if network.recurrence else (0.3, 0.6, 0.35)
        acts, has_network, has_replay = random.uniform(size=3) < chances
        rule, wrappers = RULES[random.randint(len(RULES))], []
        if has_network and random.uniform() < 0.5:
            # Maei's rules refuse a recurrent network as they are made.
            makers = DEEP_RULES[:2] if network.recurrence else DEEP_RULES
            rule = makers[random.randint(len(makers))](network)
        elif has_network:
            wrappers += [lambda inner: gtd.with_network(inner, network)]
        wrappers += [lambda inner: gtd.with_replay(inner, 7, 3)] * int(has_replay)
        wrappers += [lambda inner: gtd.with_optimizer(inner, optax.adam)] * random.randint(2)
        wrappers = [wrappers[i] for i in random.permutation(len(wrappers))]
        wrappers += [gtd.with_scaling] * int(has_network and random.uniform() < 0.7)
        kinds = ["finite", "environment"] + ["log", "stream"] * (not acts)
        kind = random.choice(kinds + ["horde"] * (not (acts or has_network or has_replay)))
        by_action = rule.values == "action" or (rule.values == "both" and random.uniform() < 0.4)
        traced = not has_replay and "lam" in rule.hyper and random.uniform() < 0.5
        has_actor, x64 = random.uniform(size=2) < (0.4 * acts, 0.7)
        by_action |= acts and not (has_network or has_actor)
        choices = traced, acts, kind, by_action, has_actor, bool(x64)
        return cls(rule, tuple(wrappers), *choices, network, gtd.with_scaling in wrappers)

    @classmethod
    def from_rollouts(cls, random, network):
        make = FROM_ROLLOUTS[random.randint(len(FROM_ROLLOUTS))]
        several, scales, scheduled, by_action, x64 = (
            random.uniform(size=5) < (0.7, 0.7, 0.5, 0.1, 0.7)
        ).tolist()
        options = {"envs": 5 if several else None}
        options |= {"scale_observations": scales, "scale_rewards": scales}
        options |= {"schedule": optax.linear_schedule(1, 0, 30) if scheduled else None}
        counts = {"rollout": 2 if several else 10, "minibatches": 5, "epochs": 2}
        counts |= {"sequence": 2} if make is deep.gradient_ppo else {}
        kind = random.choice(["finite", "environment", "log", "stream"], p=[0.4, 0.4, 0.1, 0.1])
        wrappers = (lambda _: make(network, **options),)
        choices = True, False, kind, by_action, False, x64
        return cls(make(NETWORK), wrappers, *choices, network, scales, counts)

    def algorithm(self, wrapped=True):
        algorithm = self.rule
        for wrap in self.wrappers if wrapped or self.counts else ():
            algorithm = wrap(algorithm)
        if self.has_actor:
            return gtd.actor_critic(algorithm, self.network)
        return gtd.agent(algorithm) if self.acts else algorithm

    @property
    def hyper(self):
        hyper = {"alpha": 0.01} | ({"lam": 0.5} if self.traced else {}) | self.counts
        return hyper | ({"actor_alpha": 0.01} if self.has_actor else {})

    @property
    def tolerance(self):
        return 1e-9 if self.x64 else 1e-5

    def problem(self, unit=1.0, pay=1.0, filler=0.0):
        if self.kind == "stream":
            rows = np.cos(np.arange(180.0)).reshape(60, 3)
            return problems.from_stream(unit * rows, pay * rows[:, 0], 0.5)
        if self.kind in ("finite", "horde"):
            arrays = mdp_arrays(action_values=self.by_action, terminal=np.arange(4) == 3)
            arrays |= {"start": 0, "time_limit": 6, "rewards": pay * arrays["rewards"]}
            arrays["features"] = unit * arrays["features"]
            arrays["features"][3] = filler
            members = [
                problems.from_arrays(**arrays | {"discount": discount}) for discount in (0.8, 0.5)
            ]
            return problems.many_predictions(members) if self.kind == "horde" else members[0]
        features = gtd.features.per_action(lambda x: x, 2) if self.by_action else None
        shared = {"discount": 0.9, "features": features, "target": lambda x: jnp.array([0.3, 0.7])}
        ring = Ring(unit, pay, filler)
        if self.kind == "environment":
            few = {"samples": 100, "rollouts_per_state": 1, "horizon": 5}
            return problems.from_environment(ring, time_limit=6, **shared, **few)
        places, actions = np.tile([0, 1, 0, 1, 2], 9), np.tile([1, 0, 1, 1, 1], 9)
        after = places + 2 * actions - 1
        return problems.from_log(
            observations=jax.vmap(ring.observe)(places),
            next_observations=jax.vmap(ring.observe)(after),
            actions=actions,
            rewards=pay * (after - 1.5) * np.linspace(1, 2, len(after)),
            terminated=after == 3,
            behaviour_prob=0.5,
            **shared,
        )


def final_weights(algorithm, hyper, problem):
    done = run(algorithm, hyper, problem, SEED, steps=STEPS, metrics=[], curve_points=0)
    assert not done.diverged
    return ravel_pytree(done.state.theta)[0]


def refusal(make, hyper, problem):
    try:
        jax.eval_shape(lambda: run(make(), hyper, problem, steps=STEPS, metrics=[]))
    except ValueError as error:
        return str(error)
    return None


def check_plain_loop(algorithm, hyper, problem, expected, tolerance):
    """From the state of a run that has learned nothing, since a seed draws a network's weights."""
    key, params = jax.random.key(SEED), algorithm.params(**hyper)
    encoded = (
        problem.with_encoder(NetworkEncoder, algorithm.values == "action")
        if algorithm.network
        else problem
    )
    stream = gtd.experience(encoded, key, steps=STEPS)[0]
    learner = gtd.horde(algorithm) if problem.predictions else algorithm
    if algorithm.seeded:
        theta = run(algorithm, hyper | {"alpha": 0}, problem, SEED, steps=1, metrics=[]).state.theta
        state = learner.init(params, theta, key=key, example=jax.tree.map(lambda x: x[0], stream))
        expected = run(algorithm, hyper, problem, SEED, steps=STEPS, metrics=[], state=state)
        expected = ravel_pytree(expected.state.theta)[0]
    else:
        state = learner.init(params, problem.initial_weights)
    state = jax.lax.scan(lambda s, t: (learner.update(params, s, t), None), state, stream)[0]
    np.testing.assert_allclose(ravel_pytree(state.theta)[0], expected, atol=tolerance)


def check_storage(result):
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            gtd.save(loaded := result, path := Path(folder, "result.nc"))
            result = gtd.load(path)
            xr.testing.assert_identical(result, loaded)


def check(seed):
    """Returns what happened, in a word."""
    with jax.enable_x64((drawn := Composition.drawn(seed)).x64):
        return verdict(drawn)


def verdict(drawn):
    hyper, problem = drawn.hyper, drawn.problem()
    if cause := refusal(drawn.algorithm, hyper, problem):
        network = drawn.network.name
        names = (
            drawn.rule.name,
            "Transition.",
            f"recurrent network {network}",
            f"{network} is recurrent",
        )
        assert any(name in cause for name in names), cause
        return "refused"
    # A network is the one wrapper that gives a rule more to work with: action values from states.
    if drawn.by_action or drawn.has_actor or not drawn.acts:
        assert not refusal(lambda: drawn.algorithm(wrapped=False), hyper, problem)

    algorithm = drawn.algorithm()
    expected = final_weights(algorithm, hyper, problem)
    grid = hyper | {"alpha": [0.02, hyper["alpha"]]}
    kept = {"metrics": [], "weights": True, "keep_state": True}
    result = sweep(algorithm, problem, grid, seeds=[0, SEED], steps=STEPS, **kept)
    np.testing.assert_allclose(result.theta[1, 1].values.ravel(), expected, atol=drawn.tolerance)
    assert result.backend == "native"
    check_storage(result)
    if not isinstance(algorithm, gtd.Agent):
        check_plain_loop(algorithm, hyper, problem, expected, drawn.tolerance)
    filled = final_weights(algorithm, hyper, drawn.problem(filler=-999.0))
    np.testing.assert_allclose(filled, expected, atol=drawn.tolerance)
    if drawn.scales:
        unit = 1.0 if drawn.by_action else 2.0**-20  # features per action are not scaled
        converted = final_weights(algorithm, hyper, drawn.problem(unit=unit, pay=2.0**20))
        np.testing.assert_allclose(converted, expected, atol=drawn.tolerance)
    return "holds"


QUICK = {1: "holds", 7: "refused", 8: "refused", 19: "refused", 212: "refused", 218: "refused"}
# Among them are streams, hordes, logs, agents, actor-critics, PQN and a stack of frames, in both
# precisions.
LONG = dict.fromkeys([2, 3, 5, 6, 14, 21, 37, 47, 208, 220], "holds")


@pytest.mark.parametrize(
    ("seed", "expected"),
    [*QUICK.items(), *(pytest.param(*pair, marks=pytest.mark.release) for pair in LONG.items())],
)
def test_a_composition_holds_or_is_refused_by_name(seed, expected):
    assert check(seed) == expected


if __name__ == "__main__":
    for number in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        print(number, check(number), flush=True)
        jax.clear_caches()
