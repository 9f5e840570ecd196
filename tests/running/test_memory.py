"""Recurrent networks in runs, with each feature that they can meet."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from jax.flatten_util import ravel_pytree

import gtd_jax as gtd
from gtd_jax import deep, networks, problems
from tests.helpers import mdp_arrays, near, run, sweep

RTU = networks.rtu(4, [8])
MAZE = problems.t_maze(2)
KEY = jax.random.key(0)


def delayed(discount):
    """The cumulant is what was seen two rows before the one that predicts it."""
    noise = np.random.RandomState(0).choice([-1.0, 1.0], 3000)
    return problems.from_stream(noise, np.roll(noise, 3), discount)


def test_a_stream_without_discount_is_remembered_and_no_memory_cannot_predict_it():
    def last_error(network):
        result = sweep(deep.td(network), delayed(0.0), {"alpha": 0.02}, seeds=2, episodes=1)
        assert result.backend == "native"
        return result.return_error_mean.max()

    assert last_error(networks.frame_stack(3)) < 0.2
    assert last_error(networks.frame_stack(2)) > 0.99


def test_a_rule_of_ones_own_hears_from_a_run_where_episodes_end():
    def update(params, state, t):
        return state._replace(theta=state.theta + t.ended)

    counter = gtd.Algorithm("counter", gtd.hyperparameters(), lambda _, x: gtd.State(x), update)
    assert run(counter, {}, delayed(0.0), episodes=2, metrics=[]).state.theta == 2


@pytest.mark.slow
def test_a_sweep_scores_the_predictions_of_a_loop_of_ones_own(x64):
    learner = gtd.with_optimizer(gtd.with_scaling(deep.tdrc(RTU)), optax.adam)
    stream = problems.trace_conditioning(300, distractors=2)
    hyper = {"alpha": 0.01, "lam": 0.9}
    params = learner.params(**hyper)
    steps, _ = gtd.experience(stream, KEY, steps=200)
    example = jax.tree.map(lambda column: column[0], steps)
    state = learner.init(params, RTU.init(KEY, example.phi, 1), key=KEY, example=example)

    def step(state, t):
        return learner.update(params, state, t), learner.predict(state, t.phi)[0]

    _, predictions = jax.lax.scan(step, state, steps)
    found = run(learner, hyper, stream, steps=200, state=state).mean["return_error"]
    assert float(found) == near(
        np.sqrt(np.mean((predictions - stream.returns[:200]) ** 2)), rel=1e-9
    )


AGENTS = {
    "QRC": (deep.qrc(RTU), {"alpha": [3e-3, 1e-2]}),
    "Stream AC": (deep.stream_ac(RTU), {"kappa": [2, 3]}),
    "Sarsa": (
        gtd.agent(gtd.with_network(gtd.sarsa, networks.gru(3, window=3))),
        {"alpha": [0.1, 0]},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "grid"), AGENTS.values(), ids=AGENTS)
def test_an_agent_is_kept_saved_resumed_merged_and_rerun(agent, grid, tmp_path):
    options = {"steps": 54, "keep_state": True, "weights": True}
    whole = sweep(agent, MAZE, grid, seeds=2, **options)
    assert whole.backend == "native"
    with ThreadPoolExecutor(2) as pool:
        parts = [
            sweep(agent, MAZE, grid, seeds=[0], executor=pool, **options),
            sweep(agent, MAZE, grid, seeds=[1], checkpoint=tmp_path / "checkpoint", **options),
        ]
    xr.testing.assert_equal(gtd.merge(parts), whole)
    gtd.save(whole, tmp_path / "result.nc")
    xr.testing.assert_identical(loaded := gtd.load(tmp_path / "result.nc"), whole)

    ((name, values),) = grid.items()
    hyper = {name: values[0]}
    state = gtd.state_of(loaded.sel(seed=1, **hyper), agent)
    expected = run(agent, hyper, MAZE, 1, steps=54).state
    assert expected.carry["theta"].hidden.any()
    found = ravel_pytree((state.theta, state.carry))[0]
    np.testing.assert_allclose(found, ravel_pytree((expected.theta, expected.carry))[0], atol=1e-3)

    def going_on(state):
        return ravel_pytree(run(agent, hyper, MAZE, 5, steps=3, state=state).state.theta)[0]

    blank = state._replace(carry=jax.tree.map(jnp.zeros_like, state.carry))
    np.testing.assert_array_equal(going_on(state), going_on(blank))  # a new episode starts
    again = gtd.rerun(gtd.stats.best(whole), agent, MAZE, seeds=2, progress=False)
    assert not again.diverged.any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["QRC", "Sarsa"])
def test_the_simulated_gpu_agrees(name, gpu):
    agent, grid = AGENTS[name]
    results = [
        sweep(agent, MAZE, grid, seeds=1, steps=12, weights=True, backend=backend)
        for backend in ("gpu", "cpu")
    ]
    xr.testing.assert_allclose(*results, rtol=1e-3, atol=1e-5)


@pytest.mark.release
@pytest.mark.parametrize(
    ("agent", "hyper"), [(deep.qrc(RTU), {"alpha": 1e-2}), (deep.stream_ac(RTU), {})]
)
def test_a_frozen_agent_remembers_the_sign_also_in_a_loop_of_ones_own(agent, hyper):
    trained = sweep(agent, MAZE, hyper, seeds=2, steps=40_000, keep_state=True)
    scores = gtd.evaluate(agent, trained, MAZE, episodes=20, progress=False)
    assert scores.episode_return_mean.min() > 3.7

    params = agent.params(**hyper)
    for sign, turn in ([0.0, 1, 1], 0), ([1.0, 1, 0], 2):
        state = gtd.state_of(trained.isel(seed=0), agent)
        state = agent.update(params, state, step_east([1.0, 0, 1], [0.0, 1, 0], truncated=True))
        state = agent.update(params, state, step_east(sign, [1.0, 0, 1]))
        state = agent.update(params, state, step_east([1.0, 0, 1], [0.0, 1, 0]))
        assert agent.act(params, state, KEY, jnp.array([0.0, 1, 0]), greedy=True)[0] == turn


def step_east(here, there, **fields):
    return gtd.Transition(phi=here, action=1, reward=0.0, discount=0.98, next_phi=there, **fields)


@pytest.mark.slow
def test_the_next_action_is_chosen_by_the_values_that_act_will_see():
    agent = gtd.agent(gtd.with_network(gtd.sarsa, RTU))
    params = agent.params(alpha=0.0, epsilon=0.0)
    observations = 5 * jax.random.normal(KEY, (40, 3))

    def step(state, pair):
        state = agent.update(params, state, step_east(*pair))
        return state, (state.next_action, agent.predict(state, pair[1]).argmax())

    state = agent.start(params, KEY, observations[0], 4)
    _, (chosen, best) = jax.lax.scan(step, state, (observations[:-1], observations[1:]))
    np.testing.assert_array_equal(chosen, best)
    assert len(set(best.tolist())) > 1


@pytest.mark.slow
@pytest.mark.parametrize("agent", [deep.stream_q(RTU), deep.stream_ac(RTU)])
def test_an_agent_keeps_to_the_available_actions(agent):
    mask = np.array([[1, 0], [0, 1], [1, 1], [0, 1]], bool)
    policy = mask / mask.sum(1, keepdims=True)
    rewards = np.where(mask, 1, -np.inf)
    problem = problems.from_arrays(**mdp_arrays(rewards=rewards, behaviour=policy, target=policy))
    assert not sweep(agent, problem, {}, seeds=1, steps=200).diverged.any()


def test_the_value_is_that_at_an_episodes_start_and_is_the_default_metric():
    walk = problems.random_walk()
    learner = deep.td(RTU)
    done = run(learner, {"alpha": 0.0}, walk, steps=9)
    assert list(done.metrics) == ["value"]
    np.testing.assert_allclose(done.metrics["value"], done.metrics["value"][0], rtol=1e-6)


def test_a_unit_of_ones_own_with_a_flax_head_learns_both():
    linen = pytest.importorskip("flax.linen")
    network = networks.recurrent(
        lambda key, x: jax.random.normal(key, x.shape),
        lambda weights, m, x: m / 2 + weights @ x,
        networks.from_linen(linen.Dense(1)),
        units=2,
        size=1,
    )
    first, last = (
        run(deep.td(network), {"alpha": alpha}, delayed(0.5), steps=9).state.theta
        for alpha in (0.0, 0.1)
    )
    assert (ravel_pytree(first)[0] != ravel_pytree(last)[0]).all()


def wrong_unit(init=lambda key, x: 1.0, step=lambda weights, m, x: m):
    network = networks.recurrent(init, step, networks.linear(), units=2, size=3)
    return run(deep.td(network), {"alpha": 0.1}, delayed(0.5), steps=1)


def on_the_walk(problem=problems.random_walk, **options):
    return run(deep.td(RTU), {"alpha": 0.1}, problem(), steps=1, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: deep.dqn(RTU), "a target network does not apply to the recurrent network rtu"),
        (lambda: deep.replay_qrc(RTU), "replay does not apply to the recurrent"),
        (lambda: gtd.with_network(gtd.with_replay(gtd.td), RTU), "replay does not apply"),
        (lambda: deep.maei_tdc(RTU), "maei_tdc does not apply .* second derivatives"),
        (lambda: deep.damped_td(RTU, curvature=True), "curvature=True does not apply"),
        (lambda: on_the_walk(metrics="rmsve"), "'rmsve' needs a value or policy for each state"),
        (lambda: on_the_walk(problems.random_walk_with_actions), "not features for each action"),
        (lambda: gtd.metrics.rmsve(problems.random_walk(), (), RTU), "one value for each state"),
        (lambda: RTU.apply(RTU.init(KEY, jnp.ones(2), 1), jnp.ones(2)), "Call predict"),
        (lambda: gtd.Algorithm("mine", gtd.td.params, min, min, network=RTU), "made of parts"),
        (lambda: networks.recurrent(min, min, RTU, units=1, size=1), "a head does not apply"),
        (lambda: wrong_unit(init=lambda key, x: jnp.int32(1)), "only floats"),
        (lambda: wrong_unit(step=lambda weights, m, x: m[0]), "the step of recurrent"),
        (lambda: networks.rtu(4, horizon=0.5), "at least 1"),
        (lambda: networks.gru(4, window=0), "window"),
        (lambda: networks.observation_traces([]), "decays"),
    ],
)
def test_what_cannot_work_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()
