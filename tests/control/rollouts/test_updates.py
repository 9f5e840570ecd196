"""The updates of the agents that learn from rollouts, against other ways to compute them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import gtd_jax as gtd
from gtd_jax import deep
from gtd_jax.control.rollouts.returns import advantages, peng_returns
from gtd_jax.control.rollouts.rollout import Counts, passes
from tests.helpers import reference

pytestmark = pytest.mark.usefixtures("x64")

KEY = jax.random.key(0)
RAW = {"scale_observations": False, "scale_rewards": False}
ONE_STEP = {"epochs": 1, "minibatches": 1, "max_norm": np.inf}
T, N, ACTIONS = 8, 3, 3
BOX = gtd.Box([-1, -1], [1, 1])
NETWORK = gtd.networks.mlp([3], activation=jnp.tanh, layer_norm=False)
EXPECTED = reference("rollouts")


def close(found, expected):
    np.testing.assert_allclose(ravel_pytree(found)[0], ravel_pytree(expected)[0], 0, 1e-9)


def learned(agent, params, state, steps):
    def step(state, t):
        return agent.update(params, state, t), None

    return jax.lax.scan(step, state, steps)[0]


def first_direction(state, name):
    """After one step, Adam's first moment is a tenth of the gradient."""
    return jax.tree.map(lambda moment: -10 * moment, state.optimizer[name][0].mu)


def arrays(numbers):
    return {name: jnp.array(array) for name, array in numbers.items()}


def reference_steps():
    steps = arrays(EXPECTED["steps"])
    phi, next_phi = steps.pop("x"), steps.pop("next_x")
    return gtd.Transition(phi=phi, next_phi=next_phi, action=np.zeros((8, 2), int), **steps)


def one_layer(weights, x):
    return jnp.tanh(x @ weights["W"] + weights["b"]) @ weights["out"] + weights["bias"]


@pytest.mark.parametrize("rule", ["tdrc", "tdc", "gtd2"])
def test_gradient_ppo_has_the_directions_of_the_reference(rule):
    network = gtd.Network(lambda key, x, outputs: arrays(EXPECTED["w"]), one_layer)
    agent = deep.gradient_ppo(network, rule=rule, envs=2, **RAW)
    hyper = {name: EXPECTED[name] for name in ("lam", "reg", "sequence") if name in agent.hyper}
    params = agent.params(rollout=8, **hyper, **ONE_STEP)
    steps = reference_steps()
    state = agent.start(params, KEY, steps.phi[0], 1, weights=arrays(EXPECTED["theta"]))
    state = learned(agent, params, state, steps)
    for name, direction in EXPECTED["directions"][rule].items():
        close(first_direction(state, name), arrays(direction))


def test_advantages_and_returns_are_those_of_the_reference():
    steps = reference_steps()
    values = [one_layer(arrays(EXPECTED["theta"]), x) for x in (steps.phi, steps.next_phi)]
    close(advantages(steps, *values, EXPECTED["lam"]), EXPECTED["advantages"])
    best = jnp.array(EXPECTED["next_best"])
    close(peng_returns(steps, best, EXPECTED["lam"]), EXPECTED["peng_returns"])


def random_steps(actions=ACTIONS, seed=0):
    """With masks, terminations and truncations, and inactive steps after ends and elsewhere."""
    rng = np.random.default_rng(seed)
    discount = rng.uniform(0.7, 1, (T, N))
    discount[[2, 7], [0, 1]] = 0
    truncated = np.zeros((T, N), bool)
    truncated[[5, 1], [0, 1]] = True
    active = np.ones((T, N), bool)
    active[[3, 6], [0, 2]] = False
    phi, next_phi = rng.normal(1, 2, (2, T, N, 2))
    reward = rng.normal(size=(T, N))
    fields = {"discount": discount, "truncated": truncated, "active": active}
    steps = gtd.Transition(phi=phi, reward=reward, next_phi=next_phi, **fields)
    if actions is BOX:
        return steps.replace(action=rng.normal(size=(T, N, 2)))
    action, banned = rng.integers(ACTIONS, size=(2, T, N))
    return steps.replace(
        action=action,
        available=np.arange(ACTIONS) != (action[..., None] + 1) % ACTIONS,
        next_available=np.arange(ACTIONS) != banned[..., None],
    )


def spoiled(steps):
    """With NaN or an empty mask wherever nothing may be read."""

    def spoil(column, where):
        column = column.copy()
        column[where] = np.nan if column.dtype == float else 0
        return column

    unread = {
        name: steps.given[name] for name in ("next_phi", "next_available") & steps.given.keys()
    }
    ended = steps.replace(**{name: spoil(x, steps.discount == 0) for name, x in unread.items()})
    return jax.tree.map(lambda column: spoil(column, ~steps.active), ended)


def sums_of_errors(steps, lam, sequence=T):
    """The matrix [T, N, T] that makes advantages of TD errors, looking forward from each step."""
    matrix = np.zeros((T, N, T))
    for first, copy in np.ndindex(T, N):
        weight = 1.0
        for later in range(first, (first // sequence + 1) * sequence):
            weight *= steps.active[later, copy]
            matrix[first, copy, later] = weight
            weight *= steps.discount[later, copy] * lam * (not steps.truncated[later, copy])
    return matrix


def outputs(weights, x):
    return jnp.tanh(x @ weights[0].matrix + weights[0].bias) @ weights[1].matrix + weights[1].bias


def advantage(theta, steps, matrix):
    values, next_values = (outputs(theta, x)[..., 0] for x in (steps.phi, steps.next_phi))
    errors = steps.reward + steps.discount * next_values - values
    return jnp.einsum("tnu,un->tn", matrix, errors)[steps.active]


def log_probs_and_entropies(actor, steps):
    out = outputs(actor, steps.phi[steps.active])
    action = steps.action[steps.active]
    if steps.available is None:
        deviation = jnp.log1p(jnp.exp(out[:, 2:]))
        density = jax.scipy.stats.norm.logpdf(action, out[:, :2], deviation)
        return density.sum(1), jnp.log(2 * np.pi * np.e * deviation**2).sum(1) / 2
    chances = jnp.exp(out) * steps.available[steps.active]
    chances /= chances.sum(1, keepdims=True)
    logs = jnp.log(chances + ~steps.available[steps.active])
    return logs[np.arange(len(action)), action], -(chances * logs).sum(1)


def actor_direction(params, first, now, steps):
    fixed = advantage(first["theta"], steps, sums_of_errors(steps, params.lam))
    fixed = (fixed - fixed.mean()) / (fixed.std() + 1e-8)
    first_logs = log_probs_and_entropies(first["actor"], steps)[0]
    ratio = jnp.exp(log_probs_and_entropies(now["actor"], steps)[0] - first_logs)
    clipped = jnp.where(fixed > 0, ratio > 1 + params.clip, ratio < 1 - params.clip)

    def objective(actor):
        logs, entropies = log_probs_and_entropies(actor, steps)
        return jnp.mean(~clipped * fixed * ratio * logs + params.entropy * entropies)

    return jax.grad(objective)(now["actor"]), clipped


def value_gradients(weights, steps):
    """The values, and a gradient for each transition."""

    def values(weights):
        return outputs(weights, steps.phi[steps.active])[:, 0]

    return values(weights), jax.jacobian(values)(weights)


def weighted_mean(weights, gradients):
    return jax.tree.map(lambda rows: jnp.tensordot(weights, rows, 1) / len(weights), gradients)


def ppo_directions(params, first, now, steps):
    actor, clipped = actor_direction(params, first, now, steps)
    start = value_gradients(first["theta"], steps)[0]
    target = start + advantage(first["theta"], steps, sums_of_errors(steps, params.lam))
    values, gradients = value_gradients(now["theta"], steps)
    near = jnp.clip(values, start - params.value_clip, start + params.value_clip)
    held = abs(near - target) > abs(values - target)
    theta = weighted_mean(~held * (target - values) / 2, gradients)
    return {"theta": theta, "actor": actor}, [clipped, held]


def gradient_ppo_directions(params, first, now, steps):
    actor, clipped = actor_direction(params, first, now, steps)
    matrix = sums_of_errors(steps, params.lam, params.sequence)
    h, of_h = value_gradients(now["w"], steps)
    error = advantage(now["theta"], steps, matrix) - h
    plain = weighted_mean(error, value_gradients(now["theta"], steps)[1])
    correction = weighted_mean(h, jax.jacobian(advantage)(now["theta"], steps, matrix))
    theta = jax.tree.map(jnp.subtract, plain, correction)
    w = jax.tree.map(lambda a, w: a - params.reg * w, weighted_mean(error, of_h), now["w"])
    return {"theta": theta, "actor": actor, "w": w}, [clipped]


def lambda_returns(steps, next_best, lam):
    """The mean of the n-step returns, weighted by (1 − λ)λⁿ⁻¹. The longest gets the rest."""
    returns = []
    for first, copy in zip(*np.nonzero(steps.active), strict=True):
        rewards, discount, total = 0.0, 1.0, 0.0
        for t in range(first, T):
            rewards += discount * steps.reward[t, copy]
            discount *= steps.discount[t, copy]
            n_step = rewards + discount * next_best[t, copy]
            ends = t == T - 1 or discount == 0 or steps.truncated[t, copy]
            longest = ends or not steps.active[t + 1, copy]
            total += lam ** (t - first) * (1 if longest else 1 - lam) * n_step
            if longest:
                break
        returns.append(total)
    return np.array(returns)


def pqn_directions(params, first, now, steps):
    with jax.ensure_compile_time_eval():
        ahead = np.where(steps.next_available, outputs(first["theta"], steps.next_phi), -np.inf)
    returns = lambda_returns(steps, ahead.max(-1), params.lam)

    def taken(theta):
        values = outputs(theta, steps.phi[steps.active])
        return values[np.arange(len(values)), steps.action[steps.active]]

    gradients = jax.jacobian(taken)(now["theta"])
    return {"theta": weighted_mean(returns - taken(now["theta"]), gradients)}, []


def scaled(steps):
    """By the statistics of all that came before, with each copy's own sum of rewards."""
    seen, sums = [], []
    discounted = np.zeros(N)
    starting = np.ones(N, bool)

    def standardised(x):
        return (x - np.mean(seen, 0)) / np.std(seen, 0, ddof=1) if seen else 0 * x

    phi, next_phi = [], []
    for t in range(T):
        phi.append(standardised(steps.phi[t]))
        for copy in np.flatnonzero(steps.active[t]):
            discount = steps.discount[t, copy]
            seen += [steps.phi[t, copy]] if starting[copy] else []
            seen += [steps.next_phi[t, copy]] if discount else []
            starting[copy] = discount == 0 or steps.truncated[t, copy]
            earlier = 0 if starting[copy] else discount * discounted[copy]
            discounted[copy] = steps.reward[t, copy] + earlier
            sums.append(discounted[copy])
        next_phi.append(standardised(steps.next_phi[t]))
    reward = steps.reward / np.std(sums, ddof=1)
    return steps.replace(phi=np.array(phi), next_phi=np.array(next_phi), reward=reward)


ACTOR = {"actor_alpha": 0.04, "clip": 0.1, "entropy": 0.05}
GRADIENT = ACTOR | {"sequence": 4, "eta": 0.5, "reg": 0.3}
ADAM = functools.partial(optax.adam, eps=1e-5)
SCHEDULE = optax.linear_schedule(1, 0.2, 8)
CASES = {
    "ppo": (deep.ppo, ACTIONS, ACTOR | {"value_clip": 0.15}, ppo_directions, ADAM),
    "gradient_ppo": (deep.gradient_ppo, BOX, GRADIENT, gradient_ppo_directions, ADAM),
    "pqn": (deep.pqn, ACTIONS, {}, pqn_directions, optax.radam),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "actions", "own", "directions", "optimizer"), CASES.values(), ids=CASES
)
def test_a_whole_update_is_that_of_autodiff_through_its_sequences(
    make, actions, own, directions, optimizer
):
    """With one minibatch, no shuffle matters. RAdam begins to adapt at its sixth step."""
    agent = make(NETWORK, envs=N, schedule=SCHEDULE)
    counts = {"rollout": T, "epochs": 7, "minibatches": 1}
    params = agent.params(alpha=0.05, lam=0.8, max_norm=0.1, **counts, **own)
    steps = random_steps(actions)
    state = agent.start(params, KEY, steps.phi[0], actions)
    first = now = {name: state.learner._asdict()[name] for name in state.optimizer}
    rates = {"theta": 0.05, "actor": 0.04, "w": 0.05 * 0.5}

    @jax.jit
    def step(now, moments):
        found, branches = directions(params, first, now, scaled(steps))
        new, lengths = {}, []
        for name, direction in found.items():
            lengths.append(length := jnp.linalg.norm(ravel_pytree(direction)[0]))
            scale = -jnp.minimum(1, params.max_norm / length)
            gradient = jax.tree.map(functools.partial(jnp.multiply, scale), direction)
            follow = optimizer(lambda count, name=name: rates[name] * SCHEDULE(count))
            change, moments[name] = follow.update(gradient, moments[name])
            new[name] = optax.apply_updates(now[name], change)
        return new, moments, branches, jnp.array(lengths)

    moments = {name: optimizer(SCHEDULE).init(weights) for name, weights in first.items()}
    longest = 0
    for _ in range(params.epochs):
        now, moments, branches, lengths = step(now, moments)
        longest = max(longest, lengths.max())
    assert longest > params.max_norm
    assert all(taken.any() and not taken.all() for taken in branches)

    state = learned(agent, params, state, spoiled(steps))
    close({name: state.learner._asdict()[name] for name in now}, now)
    assert state.steps == steps.active.sum()
    assert state.rollout.filled == 0


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["tdrc", "gtd2"])
def test_at_frozen_weights_the_directions_are_the_mean_of_the_online_rules(rule):
    agent = deep.gradient_ppo(NETWORK, rule=rule, envs=None, **RAW)
    params = agent.params(lam=0.8, rollout=T, sequence=T, **ONE_STEP)
    steps = jax.tree.map(lambda column: column[:, 0], random_steps().replace(active=None))
    first = agent.start(params, KEY, steps.phi[0], ACTIONS)
    found = learned(agent, params, first, steps)

    learner = {"tdrc": deep.tdrc, "gtd2": deep.gtd2}[rule](NETWORK)
    own = learner.params(alpha=1, lam=0.8)
    steps = steps.replace(action=None, available=None, next_available=None)
    state = learner.init(own, first.theta, key=KEY, example=jax.tree.map(lambda x: x[0], steps))

    def step(state, t):
        new = learner.update(own, state._replace(theta=first.theta, w=first.w), t)
        return new, jax.tree.map(jnp.subtract, (new.theta, new.w), (first.theta, first.w))

    changes = jax.lax.scan(step, state._replace(w=first.w), steps)[1]
    expected = jax.tree.map(lambda change: change.mean(0), changes)
    close([first_direction(found, name) for name in ("theta", "w")], expected)


@pytest.mark.parametrize("sequence", [1, 4])
def test_each_epoch_deals_out_all_the_sequences_whole_in_a_new_order(sequence):
    def note(so_far, minibatch):
        count, seen = so_far
        return count + 1, seen.at[count].set(minibatch.T)

    numbers = jnp.arange(T * N).reshape(N, T).T
    start = 0, jnp.zeros((2 * 3, T * N // sequence // 3, sequence), int)
    count, seen = passes(note, start, numbers, KEY, Counts(T, 2, 3, sequence))
    assert count == 6
    first, second = np.reshape(seen, (2, -1, sequence)).tolist()
    assert sorted(first) == sorted(second) == np.arange(T * N).reshape(-1, sequence).tolist()
    assert first != second


def test_each_rollout_is_shuffled_anew_and_inactive_ones_move_nothing():
    agent = deep.gradient_ppo(NETWORK, envs=N, **RAW)
    params = agent.params(rollout=T, sequence=2, epochs=1, minibatches=6)
    steps = random_steps()
    first = agent.start(params, KEY, steps.phi[0], ACTIONS)
    learn = jax.jit(functools.partial(learned, agent, params))
    once = learn(first, steps)
    acted = agent.act(params, first, KEY, steps.phi[0])[1]
    for other in acted, first._replace(steps=once.steps):
        assert not np.allclose(learn(other, steps).theta[0].bias, once.theta[0].bias, 0, 1e-6)
    idle = learn(once, spoiled(steps.replace(active=np.zeros((T, N), bool))))
    close(idle.learner._replace(rollout=None), once.learner._replace(rollout=None))


def test_an_observation_is_stored_as_the_actor_saw_it():
    agent = deep.ppo(NETWORK, envs=N)
    params = agent.params(rollout=2 * T, minibatches=1)
    steps = random_steps(BOX).replace(active=None)

    def step(state, t):
        means, state = agent.act(params, state, KEY, t.phi, greedy=True)
        return agent.update(params, state, t), means

    state, means = jax.lax.scan(step, agent.start(params, KEY, steps.phi[0], BOX), steps)
    close(outputs(state.actor, state.rollout.rows.transitions.phi[:T])[..., :2], means)


def test_arrays_that_are_no_weights_stay_as_they_are():
    network = dataclasses.replace(NETWORK, trainable=lambda path: path.startswith("1"))
    agent = deep.gradient_ppo(network, envs=N)
    params = agent.params(rollout=T, sequence=T, **ONE_STEP)
    steps = random_steps()
    first = agent.start(params, KEY, steps.phi[0], ACTIONS)
    last = learned(agent, params, first, steps)
    for old, new in (first.theta, last.theta), (first.actor, last.actor), (first.w, last.w):
        close(new[0], old[0])
        assert (new[1].matrix != old[1].matrix).all()
