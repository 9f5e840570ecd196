import re

import chex
import jax
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import deep, networks, problems
from tests.helpers import random_stream, rows, run, sweep, walk

KEY = jax.random.key(0)


@pytest.mark.slow
def test_a_buffer_of_one_changes_nothing(x64):
    for rule in (gtd.gq_plus, gtd.tdgq):
        plain, replayed = (
            run(learner, {"alpha": 0.1}, walk("dependent", target=0.2), steps=50).state.theta
            for learner in (rule, gtd.with_replay(rule, buffer_size=1, batch_size=1))
        )
        np.testing.assert_allclose(replayed, plain, atol=1e-13)


def test_batches_come_evenly_from_the_latest_transitions():
    learner = gtd.with_replay(gtd.td, buffer_size=400, batch_size=400)
    steps = random_stream(500).replace(reward=np.arange(500))
    params = learner.params(alpha=0.1)
    state = learner.init(params, np.zeros(4), key=KEY, example=rows(steps)[0])

    def step(state, t):
        buffer, batch = learner.parts.stages["replay"].step(params, state, t)
        return state._replace(replay=buffer), t.reward - batch.reward

    ages = np.asarray(jax.lax.scan(step, state, steps)[1])
    assert (ages <= np.minimum(np.arange(500), 399)[:, None]).all()
    counts = np.bincount(ages[400:].astype(int).ravel())
    assert len(counts) == 400
    assert counts.std() == pytest.approx(10, rel=0.15)  # as for independent draws


def test_a_step_follows_the_mean_direction_of_its_batch(x64):
    learner, steps = gtd.with_replay(gtd.tdrc), random_stream(6)
    params, plain = learner.params(alpha=0.1), gtd.tdrc.params(alpha=0.1)
    state = gtd.State(np.arange(4.0), np.linspace(1, 0, 4))
    stepped = jax.vmap(lambda t: gtd.tdrc.update(plain, state, t))(steps)
    expected = jax.tree.map(lambda leaf: leaf.mean(axis=0), stepped)
    chex.assert_trees_all_close(learner.parts.learn(params, state, steps), expected)


def test_a_first_reward_that_is_whole_does_not_round_the_later_ones():
    learner = gtd.with_replay(gtd.td, buffer_size=1, batch_size=1)
    params = learner.params(alpha=1)
    t = gtd.Transition(phi=[1], next_phi=[0], reward=1, discount=0)
    state = learner.init(params, [0], key=KEY, example=t)
    for reward in (1, 0.5):
        state = jax.jit(learner.update)(params, state, t.replace(reward=reward))
    assert state.theta == 0.5


def fork():
    """The second step pays only for one action, which starts out looking the worse."""
    transitions = np.zeros((3, 2, 3))
    transitions[0, :, 1] = transitions[1, :, 2] = 1
    features, uniform = gtd.features.one_hot(3, 2), np.full((3, 2), 0.5)
    rewards, weights = [[0, 0], [0, 1], [0, 0]], np.asarray(features)[1, 0] * 0.9
    return problems.from_arrays(
        transitions, rewards, 1, uniform, uniform, features, 0, initial_weights=weights
    )


def test_a_linear_agent_bootstraps_from_what_is_greedy_now():
    agent = gtd.agent(gtd.with_replay(gtd.td), target=gtd.policies.greedy)
    problem = fork()
    theta = run(agent, {"alpha": 0.05, "epsilon": 1}, problem, steps=1200).state.theta
    np.testing.assert_allclose(problem.features[:2] @ theta, [[1, 1], [0, 1]], atol=2e-3)


@pytest.mark.slow
def test_the_target_network_is_copied_on_time():
    agent = deep.dqn(networks.linear())
    states = [
        run(
            agent, {"alpha": 0.1, "target_period": 10, "buffer_size": 32}, fork(), steps=steps
        ).state
        for steps in (19, 25)
    ]
    np.testing.assert_allclose(states[1].target.theta, states[0].theta, rtol=1e-6)
    assert (states[1].target.theta != states[1].theta).any()


@pytest.mark.slow
def test_runs_by_episodes_agree_with_sweeps_and_never_select_a_whole_buffer():
    learner, hyper = gtd.with_replay(gtd.tdc, buffer_size=77, batch_size=4), {"alpha": 0.1}
    problem = problems.random_walk()
    swept = sweep(learner, problem, hyper, seeds=3, episodes=30, weights=True)
    alone = run(learner, hyper, problem, 2, episodes=30)
    np.testing.assert_allclose(swept.theta.sel(seed=2), alone.state.theta, rtol=1e-4)

    def selections(**length):
        call = lambda key: gtd.run(learner, hyper, problem, key, **length).final  # noqa: E731
        return len(
            re.findall(r"\[77,5\] = (select_n|jit\[\s*name=_where)", str(jax.make_jaxpr(call)(KEY)))
        )

    assert selections(episodes=3) == selections(steps=3) > 0  # once, to clear NaN at the end


def test_the_buffer_is_not_copied_at_each_step():
    learner, problem = gtd.with_replay(gtd.tdc, buffer_size=7777), problems.random_walk()
    call = jax.jit(lambda key: gtd.run(learner, {"alpha": 0.1}, problem, key, steps=99).final)
    text = call.lower(KEY).compile().as_text()
    loops = [part for part in text.split("\n\n") if not part.startswith("ENTRY")]
    assert any("f32[7777,5]" in part for part in loops)
    assert not any(re.search(r"f32\[7777,5\]\S* copy\(", part) for part in loops)


@pytest.mark.parametrize(
    ("hyper", "cause"),
    [
        ({"buffer_size": 8}, "batch_size=32 is larger than buffer_size=8"),
        ({"buffer_size": 2 * 10**9}, "replay buffer of 2,000,000,000 .* Lower buffer_size"),
        ({"batch_size": 0}, "batch_size must lie in"),
        ({"lam": 0.5}, "no traces"),
    ],
)
def test_bad_sizes_and_traces_are_refused(hyper, cause):
    with pytest.raises(ValueError, match=cause):
        sweep(gtd.with_replay(gtd.td), walk(), {"alpha": 0.1, **hyper}, seeds=1, steps=5)


def test_storing_a_field_is_not_reading_it():
    naive = gtd.from_parts("naive", theta=lambda p, s, t, e: gtd.td_error(s.theta, t) * t.phi)
    with pytest.raises(ValueError, match="off-policy"):
        run(gtd.with_replay(naive), {"alpha": 0.1}, problems.random_walk(), steps=1)
    plain, replayed = (
        run(gtd.agent(rule), {"alpha": 0.5}, walk(), steps=60).state.theta
        for rule in (gtd.td, gtd.with_replay(gtd.td, buffer_size=1, batch_size=1))
    )
    np.testing.assert_allclose(replayed, plain, atol=1e-6)  # so it acts after each update too
