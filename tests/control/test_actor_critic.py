import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import gtd_jax as gtd
from tests.control.test_own_agent import TABULAR
from tests.helpers import mdp_arrays, needs_gymnax, reference, run, sweep, user_algorithm

KEY, LINEAR, NETWORK = jax.random.key(0), gtd.networks.linear(), gtd.networks.mlp([6])
REFERENCE = reference("updates_actor_critic")
COUNTEREXAMPLE, ALIASED = gtd.problems.off_pac_counterexample(), gtd.networks.aliased()
WALK, HYPER = gtd.problems.random_walk(), {"alpha": 0.1, "actor_alpha": 0.1}


class Target:
    """One step, which pays more the nearer the action is to (0.5, 3). That lies outside the box."""

    action_space = gtd.Box([-1.0, -1.0], [1.0, 1.0])

    def reset(self, key):
        return jnp.zeros(2), jnp.ones(1)

    def step(self, key, state, action):
        return action, jnp.ones(1), -jnp.sum((action - jnp.array([0.5, 3.0])) ** 2), True, False


TARGET = gtd.problems.from_environment(Target(), discount=1, time_limit=1)


@pytest.mark.parametrize(
    "case", REFERENCE["cases"], ids=lambda c: f"{c['algorithm']}-{c['stream']}"
)
def test_the_reference_streams(case, x64):
    bounded = case["critic"] == "stream_td"
    agent = gtd.actor_critic(
        gtd.with_step_bound(gtd.td) if bounded else getattr(gtd, case["critic"]), LINEAR
    )
    stream, params = REFERENCE["streams"][case["stream"]], agent.params(**case["hyper"])
    actions = 3 if case["policy"] == "softmax" else gtd.Box([-1, -1], [1, 1])
    state = agent.start(params, KEY, np.zeros(5), actions, weights=stream["initial"]["theta"])
    state, first, update = (
        state._replace(actor=jnp.array(stream["initial"]["u"])),
        True,
        jax.jit(agent.update),
    )
    for row in stream["transitions"]:
        interest = {"one": 1.0, "first_step": float(first), "given": row.get("interest")}
        t = gtd.Transition(
            phi=row["observation"],
            next_phi=row["next_observation"],
            interest=interest[case["interest"]],
            **{
                k: row.get(k)
                for k in ("action", "reward", "discount", "truncated", "behaviour_prob")
            },
        )
        state, first = update(params, state, t), row["truncated"] or row["discount"] == 0
    np.testing.assert_allclose(state.theta, case["final"]["theta"], rtol=0, atol=1e-9)
    np.testing.assert_allclose(state.actor, case["final"]["u"], rtol=0, atol=1e-9)


def test_the_objective_of_the_counterexample(x64):
    for point in REFERENCE["counterexample"]:
        first = np.array([point["p"], point["q"], point["q"]])
        objective = COUNTEREXAMPLE.objective(np.column_stack([first, 1 - first]))
        assert objective == pytest.approx(point["objective"], abs=1e-12)


def test_the_objective_is_the_weighted_true_value(x64):
    arrays = mdp_arrays(discount=0.99, interest=[1, 0, 2, 0.5])
    problem = gtd.problems.from_arrays(**arrays)
    expected = problem.true_values @ (problem.visitation * arrays["interest"])
    assert problem.objective(arrays["target"]) == pytest.approx(expected, rel=1e-9)


@pytest.mark.slow
def test_off_pac_ends_at_the_worse_policy_and_ace_at_the_best():
    agents = [gtd.agents.off_pac(ALIASED, gtd.td), gtd.agents.ace(ALIASED, gtd.td)]
    off_pac, ace = sweep(
        agents, COUNTEREXAMPLE, HYPER, seeds=5, episodes=5000, keep_state=True
    ).values()
    np.testing.assert_allclose(ace.objective.isel(episode=0), 1.0775, atol=1e-5)
    np.testing.assert_allclose(off_pac.objective_final, 0.875, atol=0.01)
    np.testing.assert_allclose(ace.objective_final, 1.25, atol=0.005)
    for agent, trained, best in zip(agents, (off_pac, ace), (1, 2), strict=True):
        scores = gtd.evaluate(agent, trained, COUNTEREXAMPLE, episodes=3, progress=False)
        assert (scores.episode_return_mean == best).all()


@pytest.mark.slow
def test_it_learns_from_a_log_with_propensities():
    first, second = (np.random.RandomState(0).uniform(size=(2, 4000)) < 0.75).astype(int)
    columns = {
        "observations": np.column_stack([0 * first, 1 + first]).ravel(),
        "actions": (actions := np.column_stack([first, second]).ravel()),
        "rewards": np.column_stack([0 * first, (first == second) * (2 - first)]).ravel(),
        "next_observations": np.column_stack([1 + first, 0 * first]).ravel(),
        "terminated": np.tile([False, True], 4000),
        "features": np.eye(3),
        "discount": 1,
    }
    log = gtd.problems.from_log(**columns, behaviour_prob=np.where(actions, 0.75, 0.25))
    outcome = run(gtd.actor_critic(gtd.td, ALIASED), HYPER | {"emphasis": 1}, log, steps=10_000)
    assert outcome.final["value"] == pytest.approx(2, abs=0.3)
    assert (outcome.state.actor @ np.array([1, -1]) > 4).all()
    with pytest.raises(ValueError, match="behaviour_prob"):
        run(gtd.agents.ace(ALIASED), HYPER, gtd.problems.from_log(**columns), steps=5)


def test_only_the_environment_gets_a_clipped_action(tmp_path):
    agent = gtd.actor_critic(gtd.td, LINEAR)
    result = sweep(
        agent, TARGET, {"alpha": 0.1, "actor_alpha": 0.01}, seeds=2, steps=5000, keep_state=True
    )
    assert result.backend == sweep(gtd.td, WALK, {"alpha": 0.1}, seeds=1, steps=2).backend
    assert (result.episode_return <= -4).all()  # the second entry never passes 1
    gtd.save(result, tmp_path / "result.nc")
    mean = agent.policy(
        gtd.state_of(gtd.load(tmp_path / "result.nc").sel(seed=0), agent), [1.0]
    ).mean
    assert mean[0] == pytest.approx(0.5, abs=0.2)
    assert mean[1] > 1.1


def test_an_action_that_is_not_finite_is_the_agents_divergence():
    broken = gtd.Agent(
        "broken",
        gtd.hyperparameters("value"),
        start=lambda *_: (),
        act=lambda params, state, key, x: (jnp.full(2, 1 / params.value), state),
        update=lambda params, state, t: state,
    )
    result = sweep(broken, TARGET, {"value": [0, 1]}, seeds=1, steps=5)
    assert result.diverged.values.ravel().tolist() == [True, False]


def test_actions_follow_their_distribution():
    agent, keys = gtd.actor_critic(gtd.td, LINEAR), jax.random.split(KEY, 4000)
    params = agent.params(**HYPER)

    def sampled(actions, outputs, **mask):
        state = agent.start(params, KEY, [1.0], actions)._replace(actor=jnp.array([outputs]))
        return jax.vmap(lambda key: agent.act(params, state, key, [1.0], **mask)[0])(keys)

    counts = np.bincount(sampled(3, np.log([1, 3, 9.0]), available=[1, 1, 0]), minlength=3)
    np.testing.assert_allclose(counts / 4000, [0.25, 0.75, 0], atol=0.025)
    normal = stats.norm(3, np.log(2))
    assert stats.kstest(sampled(gtd.Box(-1, 1), [3.0, 0.0])[:, 0], normal.cdf).pvalue > 0.01


CRITICS = {
    "a user's": user_algorithm(),
    "with Adam": gtd.with_optimizer(gtd.tdc, optax.adam),
    "with replay": gtd.with_replay(gtd.tdrc, 8, 2),
    "lifted": gtd.with_network(gtd.gq_plus, NETWORK),
    "deep and scaled": gtd.with_scaling(gtd.deep.tdrc(NETWORK)),
}


@pytest.mark.parametrize("critic", CRITICS.values(), ids=CRITICS)
@pytest.mark.slow
def test_a_sweep_with_any_critic_equals_a_plain_loop_over_masked_experience(critic, x64):
    arrays = mdp_arrays(actions=3, behaviour=[[0.5, 0.5, 0]] * 4, target=[[0.5, 0.5, 0]] * 4)
    arrays["transitions"][:, 2] = 0
    problem, hyper = (
        gtd.problems.from_arrays(**arrays),
        {"alpha": 0.02, "actor_alpha": 0.1, "entropy": 0.1},
    )
    agent = gtd.actor_critic(critic, NETWORK, off_policy=True)
    result = sweep(agent, problem, hyper, seeds=1, steps=20, keep_state=True)
    state, expected = gtd.state_of(result, agent), run(agent, hyper, problem, steps=20).state
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-9), state.actor, expected.actor
    )
    assert not result.diverged.item()
    assert result.objective[0, -1] != result.objective[0, 0]


@pytest.mark.slow
def test_with_scaling_the_units_make_no_difference(x64):
    def actor(unit):
        arrays = mdp_arrays()
        scaled = {"features": unit * arrays["features"], "rewards": unit * arrays["rewards"]}
        problem = gtd.problems.from_arrays(**arrays | scaled)
        return run(gtd.deep.stream_ac(NETWORK), {}, problem, steps=30).state.actor

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-9), actor(1), actor(1024))


def test_actor_and_critic_can_have_features_of_their_own():
    tiles = gtd.features.tile_coding([0], [2], tiles=4, tilings=2)
    agent = gtd.actor_critic(
        gtd.td, LINEAR, critic_features=tiles, actor_features=lambda x: jnp.tile(x, 3)
    )
    state = run(agent, HYPER, TARGET, steps=10).state
    assert (state.theta.shape, state.actor.shape) == ((8,), (3, 4))
    assert np.count_nonzero(state.theta) == 2


def test_going_on_from_a_state_clears_both_traces():
    agent, hyper = gtd.agents.ac_lambda(LINEAR), HYPER | {"lam": 0.9, "emphasis": 0.5}
    state = run(agent, hyper, WALK, steps=10).state
    ones = jax.tree.map(jnp.ones_like, state)
    spoilt = state._replace(actor_memory=ones.actor_memory, trace=ones.trace)
    clean, other = (
        run(agent, hyper, WALK, steps=10, state=start).state for start in (state, spoilt)
    )
    np.testing.assert_array_equal(clean.actor, other.actor)
    np.testing.assert_array_equal(clean.theta, other.theta)


def test_a_bounded_step_does_not_overshoot_dense_or_sparse():
    rule = gtd.with_step_bound(gtd.td)
    params = rule.params(alpha=100)
    for phi in jnp.array([1.0, 0, 1]), gtd.Sparse(jnp.array([0, 2]), jnp.ones(2), 3):
        t = gtd.Transition(phi=phi, next_phi=phi, reward=8.0, discount=0.0)
        state = rule.update(params, rule.init(params, jnp.zeros(3)), t)
        np.testing.assert_allclose(state.theta, [0.25, 0, 0.25], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: gtd.actor_critic(gtd.sarsa, LINEAR), "needs state values"),
        (lambda: gtd.actor_critic(gtd.agents.qrc, LINEAR), "learns one prediction"),
        (lambda: gtd.actor_critic(gtd.td, None), "network must come from"),
        (lambda: gtd.with_step_bound(gtd.tdc), "secondary weights"),
        (lambda: gtd.with_step_bound(gtd.with_step_bound(gtd.td)), "already"),
        (lambda: gtd.with_optimizer(gtd.with_step_bound(gtd.td), optax.adam), "does not apply"),
        (
            lambda: run(
                gtd.with_step_bound(gtd.with_network(gtd.td, NETWORK)), {"alpha": 1}, WALK, steps=2
            ),
            r"deep\.td",
        ),
        (lambda: run(gtd.deep.qrc(NETWORK), {"alpha": 1}, TARGET, steps=2), "deep_qrc.*continuous"),
        (lambda: run(gtd.td, {"alpha": 1}, TARGET, steps=2), "td.*continuous"),
        (lambda: run(gtd.agents.ace(LINEAR), HYPER, TARGET, steps=2), "no behaviour policy"),
        (lambda: gtd.problems.from_environment(Target(), discount=1, target=jnp.ones), "discrete"),
        (lambda: run(gtd.td, {"alpha": 1}, WALK, steps=2, metrics="objective"), "an actor-critic"),
        (
            lambda: run(gtd.agents.ace(LINEAR), HYPER, WALK, steps=2, metrics="episode_return"),
            "behaviour",
        ),
        (
            lambda: run(
                gtd.agents.ace(dataclasses.replace(LINEAR, apply=lambda w, x: x)),
                HYPER,
                WALK,
                steps=2,
            ),
            "output of the actor",
        ),
    ],
)
def test_misuse_is_refused_by_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@needs_gymnax
@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "discount", "steps", "target"),
    [("CartPole-v1", 0.99, 100_000, 400), ("Pendulum-v1", 0.95, 300_000, -280)],
)
def test_stream_ac_learns_with_its_defaults(name, discount, steps, target):
    agent = gtd.deep.stream_ac(gtd.networks.mlp([32, 32]))
    result = sweep(
        agent, gtd.problems.from_gymnax(name, discount=discount), {}, seeds=10, steps=steps
    )
    late = result.episode_return.sel(step=slice(steps - 50_000, None)).mean("step")
    assert late.median() >= target  # a rare seed gets stuck, and rounding decides which


@pytest.mark.release
def test_agents_of_every_kind_go_to_other_processes():
    agents = [gtd.deep.stream_ac(NETWORK), gtd.deep.qrc(NETWORK), TABULAR]
    arguments, options = (agents, WALK, {"alpha": 0.01}), {"seeds": 2, "steps": 30}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        remote = sweep(*arguments, executor=pool, **options)
    for name, result in sweep(*arguments, **options).items():
        np.testing.assert_array_equal(remote[name].episode_return, result.episode_return)


def test_lam_is_that_of_both_networks_in_stream_ac():
    agent = gtd.deep.stream_ac(gtd.networks.linear(), scale_observations=False)

    def actor(**setting):
        params = agent.params(**setting)
        state = agent.start(params, jax.random.key(0), np.zeros(3), actions=2)
        for x in np.eye(3):
            t = gtd.Transition(phi=x, next_phi=-x, action=0, reward=1.0, discount=0.9)
            state = jax.jit(agent.update)(params, state, t)
        return state.actor

    np.testing.assert_array_equal(actor(lam=0.3), actor(lam=0.3, actor_lam=0.3))
    assert not np.allclose(actor(lam=0.3), actor(lam=0.3, actor_lam=0.8))
