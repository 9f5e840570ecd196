import json

import jax
import numpy as np
import optax
import pytest

import gtd_jax as gtd
from gtd_jax.tracing.dtypes import with_raw_keys
from tests.helpers import sweep

KEY, NETWORK = jax.random.key(1), gtd.networks.mlp([6])
STATES = gtd.problems.random_walk("dependent")
ACTIONS = gtd.problems.random_walk_with_actions("inverted")
MANY = gtd.problems.many_predictions([gtd.problems.random_walk(target=p) for p in (0.4, 0.6)])
CASES = {
    "a linear learner": (gtd.with_optimizer(gtd.tdc, optax.adam), STATES),
    "a horde": (gtd.gtd2, MANY),
    "a learner with replay": (gtd.with_replay(gtd.tdc, 8, 2), ACTIONS),
    "a learner with a network": (gtd.deep.tdrc(NETWORK), STATES),
    "Sarsa": (gtd.agent(gtd.sarsa), ACTIONS),
    "a linear agent with replay": (gtd.agent(gtd.with_replay(gtd.td, 8, 2)), ACTIONS),
    "an agent that scales": (gtd.deep.qrc(NETWORK), STATES),
    "a network on action features": (gtd.deep.q_lambda(NETWORK), ACTIONS),
    "DQN": (gtd.deep.dqn(NETWORK), STATES),
}


def without_shapes(result):
    """As release 0.2.0 recorded it."""
    problems = [problem | {"start_shapes": None} for problem in json.loads(result.problems)]
    return result.assign_attrs(problems=json.dumps(problems))


@pytest.mark.parametrize(("algorithm", "problem"), CASES.values(), ids=CASES)
@pytest.mark.slow
def test_it_is_the_state_that_run_gives_also_from_a_file(algorithm, problem, tmp_path, x64):
    result = sweep(algorithm, problem, {"alpha": [0.01, 0.03]}, seeds=2, steps=25, keep_state=True)
    gtd.save(result, tmp_path / "result.nc")
    cell, params = (
        gtd.load(tmp_path / "result.nc").sel(alpha=0.03, seed=1),
        algorithm.params(alpha=0.03),
    )
    expected = gtd.run(algorithm, params, problem, KEY, steps=25).state
    assert jax.tree.structure(gtd.state_of(cell, algorithm)) == jax.tree.structure(expected)
    for state in gtd.state_of(cell, algorithm), gtd.state_of(without_shapes(cell), algorithm):
        leaves = (jax.tree.leaves(with_raw_keys(tree)) for tree in (state, expected))
        for actual_leaf, expected_leaf in zip(*leaves, strict=True):
            np.testing.assert_allclose(
                np.float64(actual_leaf), np.float64(expected_leaf), atol=1e-9
            )
        x = problem.features[2]
        np.testing.assert_allclose(
            algorithm.predict(state, x), algorithm.predict(expected, x), atol=1e-9
        )
        if isinstance(algorithm, gtd.Agent):
            action, state = algorithm.act(params, state, KEY, x)
            t = gtd.Transition(phi=x, action=action, reward=1, discount=0.9, next_phi=x)
            assert algorithm.update(params, state, t).steps == 26


@pytest.mark.slow
def test_the_cells_own_setting_and_problem_decide_the_structure():
    agent, listed = gtd.agents.q_learning, [{"alpha": 0.1, "lam": 0.5}, {"alpha": 0.2, "lam": 0.9}]
    wide = gtd.problems.from_arrays(
        np.full((2, 3, 2), 0.5),
        np.ones((2, 3)),
        0.9,
        *[np.full((2, 3), 1 / 3)] * 2,
        np.ones((2, 3, 10)),
        0,
    )
    result = sweep(
        agent, {"two": ACTIONS, "three": wide}, listed, seeds=1, steps=9, keep_state=True
    )
    state = gtd.state_of(result.sel(problem="three", setting=1), agent)
    assert jax.tree.leaves(state.trace)
    assert agent.act(agent.params(**listed[1]), state, KEY, wide.features[0])[0] in (0, 1, 2)


def test_what_is_no_single_fitting_state_is_refused():
    result = sweep(gtd.tdc, STATES, {"alpha": [0.01, 0.03]}, seeds=2, steps=25, keep_state=True)
    with pytest.raises(ValueError, match="a state for each seed"):
        gtd.state_of(result.sel(alpha=0.01), gtd.tdc)
    with pytest.raises(ValueError, match=r"has state\.w"):
        gtd.state_of(result.sel(alpha=0.01, seed=0), gtd.td)
    with pytest.raises(ValueError, match="keep_state=True"):
        gtd.state_of(sweep(gtd.tdc, STATES, {"alpha": 0.01}, seeds=1, steps=25), gtd.tdc)
    with pytest.raises(ValueError, match=r"must be a gtd\.Algorithm"):
        gtd.state_of(result.sel(alpha=0.01, seed=0), "tdc")


@pytest.mark.slow
def test_another_network_of_the_same_shapes_is_refused_in_either_precision():
    result = sweep(gtd.deep.td(NETWORK), STATES, {"alpha": 0.01}, seeds=1, steps=2, keep_state=True)
    for double in False, True:
        with jax.enable_x64(double):
            gtd.state_of(result, gtd.deep.td(gtd.networks.mlp([6])))
            with pytest.raises(ValueError, match="computes something else"):
                gtd.state_of(result, gtd.deep.td(gtd.networks.mlp([6], activation=jax.nn.tanh)))


def test_params_of_has_the_fixed_and_the_listed_values():
    listed = [{"alpha": 0.1, "epsilon": 0.3}, {"alpha": 0.2, "epsilon": 0.3}]
    result = sweep(agent := gtd.agents.q_learning, ACTIONS, listed, seeds=2, steps=9)
    assert gtd.params_of(result.sel(setting=1), agent) == agent.params(**listed[1])
    with pytest.raises(ValueError, match="one setting"):
        gtd.params_of(result, agent)
