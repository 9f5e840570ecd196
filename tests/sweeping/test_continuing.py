"""Going on from a state, and metrics that see it."""

import functools

import chex
import jax
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from tests.helpers import one_state, run, sweep

BEFORE, AFTER = (gtd.problems.random_walk("inverted", target=target) for target in (0.8, 0.2))
SETTING, HYPER = {"alpha": 0.05, "lam": 0.5}, {"alpha": [0.05, 0.1], "lam": 0.5}
AGE = gtd.Metric(lambda problem, state, step: step, of_state=True)
SECONDARY = gtd.Metric(lambda problem, state, step: state.w, of_state=True)
METRICS = {"rmspbe": "rmspbe", "weights": "weights", "w": SECONDARY, "age": AGE}
SIZES = {"seeds": 3, "steps": 50, "metrics": METRICS, "curve_points": 6}


@pytest.fixture(scope="module")
def first():
    return sweep(gtd.tdc, BEFORE, HYPER, keep_state=True, **SIZES)


@pytest.fixture(scope="module")
def second(first):
    return sweep(gtd.tdc, AFTER, HYPER, keep_state=True, state=first, **SIZES)


@pytest.fixture(scope="module")
def single():
    return run(gtd.tdc, SETTING, BEFORE, seed=2, steps=50, metrics=METRICS)


def test_metrics_see_the_state_and_the_step_and_may_be_vectors(first, single):
    assert first.w.dims == ("alpha", "seed", "step", "w_entry")
    np.testing.assert_array_equal(single.metrics["age"], np.arange(1, 51))
    np.testing.assert_array_equal(single.metrics["w"][-1], single.state.w)
    np.testing.assert_allclose(first.weights[0, 2, 1:], single.metrics["weights"][9::10], atol=1e-6)
    np.testing.assert_allclose(first.w_mean[0, 2], single.metrics["w"].mean(axis=0), atol=1e-6)
    np.testing.assert_array_equal(first["state.w"], first.w_final)


def test_a_vector_of_a_diverged_run_is_infinite_and_never_nan():
    result = sweep(
        gtd.td, gtd.problems.baird(), {"alpha": 5}, seeds=2, steps=999, metrics="weights"
    )
    assert np.isfinite(result.weights[:, 0]).all()
    assert np.isposinf(result.weights[:, -1]).all()
    assert np.isposinf(result.weights_mean).all()


def test_a_run_goes_on_in_a_new_episode_with_the_errors_of_the_new_problem(single):
    later = run(
        gtd.tdc, SETTING, AFTER, 7, steps=50, metrics=METRICS, state=single.state, steps_done=50
    )
    params, (stream, _) = (
        gtd.tdc.params(**SETTING),
        gtd.experience(AFTER, jax.random.key(7), steps=50),
    )
    start = gtd.tdc.init(params, single.state.theta)._replace(w=single.state.w)
    expected = jax.lax.scan(
        lambda state, t: (gtd.tdc.update(params, state, t), None), start, stream
    )[0]
    np.testing.assert_allclose(later.state.theta, expected.theta, atol=1e-6)
    np.testing.assert_allclose(
        later.final["rmspbe"], gtd.metrics.rmspbe(AFTER, expected.theta), 1e-4
    )
    assert later.final["age"] == 100
    swept = sweep(
        gtd.tdc, AFTER, HYPER, state=single.state, steps_done=50, **SIZES | {"seeds": [5, 6, 7]}
    )
    np.testing.assert_allclose(swept.weights_final[0, 2], expected.theta, atol=1e-6)


def test_each_run_of_a_sweep_goes_on_from_its_own_state(first, second):
    assert second.step.values.tolist() == list(range(50, 101, 10))
    np.testing.assert_array_equal(second.age[0, 0], second.step)
    np.testing.assert_array_equal(second.weights.sel(step=50), first.weights_final)
    on_the_new = gtd.metrics.rmspbe(AFTER, first.weights_final.values)
    np.testing.assert_allclose(second.rmspbe.sel(step=50), on_the_new, rtol=1e-4)
    assert (second.steps_done == 100).all()


def test_states_are_found_by_their_labels_and_survive_a_file(first, second, tmp_path):
    gtd.save(first.isel(alpha=[1, 0], seed=[2, 0, 1]), tmp_path / "first.nc")
    state, folder = gtd.load(tmp_path / "first.nc"), tmp_path / "checkpoint"
    for _ in range(2):
        again = sweep(
            gtd.tdc, AFTER, HYPER, keep_state=True, state=state, checkpoint=folder, **SIZES
        )
        xr.testing.assert_equal(again, second)
    other = state.assign({"state.w": 2 * state["state.w"]})
    with pytest.raises(ValueError, match="differ in: state"):
        sweep(gtd.tdc, AFTER, HYPER, keep_state=True, state=other, checkpoint=folder, **SIZES)


def test_a_later_stage_does_not_repeat_the_experience(first):
    reset = first.assign({name: 0 * first[name] for name in ("state.theta", "state.w")})
    again = sweep(gtd.tdc, BEFORE, HYPER, keep_state=True, state=reset, **SIZES)
    assert (abs(again.weights_final - first.weights_final).max("weights_entry") > 1e-3).all()


def test_a_diverged_run_stays_diverged(first):
    marked = first.assign(diverged=first.diverged | (first.seed == 1))
    later = sweep(gtd.tdc, AFTER, HYPER, keep_state=True, state=marked, **SIZES)
    xr.testing.assert_equal(later.diverged.drop_attrs(), marked.diverged.drop_attrs())
    assert np.isinf(later.rmspbe_mean.sel(seed=1)).all()


def test_a_run_that_went_on_is_another_experiment(second):
    afresh = sweep(gtd.tdc, AFTER, HYPER, keep_state=True, **SIZES)
    with pytest.raises(ValueError, match="went on from"):
        gtd.stats.compare(second, afresh)
    with pytest.raises(ValueError, match="went on from"):
        gtd.merge(second, afresh)
    with pytest.raises(ValueError, match="went on from"):
        gtd.rerun(gtd.stats.best(second), gtd.tdc, AFTER, metrics=METRICS)


def test_an_agents_schedule_goes_on():
    longest = []
    policy = gtd.policies.decaying_epsilon_greedy
    agent, walk = gtd.agent(gtd.td, policy), gtd.problems.random_walk_with_actions()
    hyper = {"alpha": 0, "epsilon": 0, "epsilon_steps": 10**6}
    state = gtd.State(np.repeat([0.0, 1.0], 5))
    for steps_done in (0, 10**6):
        outcome = run(agent, hyper, walk, steps=200, state=state, steps_done=steps_done)
        longest.append(outcome.metrics["episode_length"].max())
    assert longest[0] > longest[1] == 3


def test_a_network_starts_from_the_weights_that_it_is_given():
    learner, key = gtd.deep.tdrc(network := gtd.networks.mlp([4])), jax.random.key(5)
    weights = network.init(key, np.zeros(5), 1)
    example = gtd.Transition(phi=np.zeros(5), next_phi=np.zeros(5), reward=0, discount=0)
    state = learner.init(learner.params(alpha=0), weights, key=key, example=example)
    later = run(learner, {"alpha": 0}, BEFORE, steps=3, state=state, metrics="weights")
    np.testing.assert_array_equal(later.final["weights"], jax.flatten_util.ravel_pytree(weights)[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda r: {"state": r[["rmspbe_mean", "diverged"]]}, "keep_state=True"),
        (lambda r: {"state": r, "seeds": 4}, "its own seed"),
        (lambda r: {"state": r, "hyper": SETTING}, "its own alpha"),
        (lambda r: {"state": r, "hyper": {"alpha": [0.05, 0.1]}}, "has no state.trace"),
        (lambda r: {"state": r, "problem_or_grid": gtd.problems.baird()}, r"shape \(8,\)"),
        (lambda r: {"state": r, "steps_done": 5}, "knows its own"),
        (lambda r: {"state": np.zeros(5)}, "a learner's state"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(changes, message, first):
    arguments = {"algorithm": gtd.tdc, "problem_or_grid": AFTER, "hyper": HYPER, **SIZES}
    with pytest.raises(ValueError, match=message):
        sweep(**arguments | changes(first))


def test_stages_do_not_raise_the_limit_of_divergence_but_a_larger_task_does():
    options = {"seeds": 1, "steps": 8, "keep_state": True, "metrics": "value", "curve_points": 0}
    doubling = one_state(0.0, 0.0, initial_weights=[1.0])  # α = 3 multiplies θ by −2
    stages = [None]
    for _ in range(3):
        stages.append(sweep(gtd.td, doubling, {"alpha": 3}, state=stages[-1], **options))
    assert [stage.diverged.item() for stage in stages[1:]] == [False, False, True]
    large = sweep(gtd.td, one_state(1e9, 0.0), {"alpha": 0.5}, **options)
    assert not sweep(gtd.td, doubling, {"alpha": 0.5}, state=large, **options).diverged


def test_stages_on_a_log_go_through_one_resample_as_one_run_does():
    ends = np.ones(50, bool)
    columns = {"observations": 0 * ends, "next_observations": 0 * ends, "actions": 0 * ends}
    log = gtd.problems.from_log(
        **columns, rewards=np.arange(50.0), terminated=ends, features=np.eye(1), discount=1
    )
    call = functools.partial(sweep, gtd.td, log, {"alpha": [0.1, 0.2]}, seeds=3, keep_state=True)
    np.testing.assert_allclose(
        call(steps=25, state=call(steps=25)).value_final, call(steps=50).value_final, rtol=1e-6
    )


def test_listed_settings_find_their_states_by_their_values():
    listed = [{"alpha": alpha, "lam": 0.5} for alpha in (0.01, 0.05, 0.1)]
    first = sweep(gtd.tdc, BEFORE, listed, keep_state=True, **SIZES)
    later = sweep(gtd.tdc, AFTER, listed[:0:-1], keep_state=True, state=first, **SIZES)
    np.testing.assert_array_equal(later.weights.isel(step=0), first.weights_final[[2, 1]])
    with pytest.raises(ValueError, match="setting 1 of this list is not one of the result's"):
        sweep(gtd.tdc, AFTER, [listed[2], {"alpha": 0.3, "lam": 0.5}], state=first, **SIZES)


def test_a_list_that_shares_no_setting_is_never_matched_by_position():
    first = sweep(gtd.tdc, BEFORE, [{"alpha": 0.01}, {"alpha": 0.1}], keep_state=True, **SIZES)
    others = [{"alpha": 0.03}, {"alpha": 0.02}]
    with pytest.raises(ValueError, match="assign_coords"):
        sweep(gtd.tdc, AFTER, others, state=first, **SIZES)
    told = first.assign_coords(alpha=("setting", [0.02, 0.03]))
    later = sweep(gtd.tdc, AFTER, others, state=told, **SIZES)
    np.testing.assert_array_equal(later.weights.isel(step=0), first.weights_final[[1, 0]])


def test_a_run_goes_on_from_one_cell_of_a_sweep(first, single):
    options = {"steps": 50, "metrics": METRICS}
    expected = run(gtd.tdc, SETTING, AFTER, 7, state=single.state, steps_done=50, **options)
    continued = run(gtd.tdc, SETTING, AFTER, 7, state=first.sel(alpha=0.05, seed=2), **options)
    chex.assert_trees_all_close(continued.final, expected.final, atol=1e-5)
    with pytest.raises(ValueError, match="a state for each seed"):
        run(gtd.tdc, SETTING, AFTER, state=first.sel(alpha=0.05), **options)


def test_an_agent_forgets_what_its_learner_declares_as_memory():
    def count(params, state, t):
        return state._replace(w=state.w + 1)

    def init(params, theta):
        return gtd.State(theta, 0.0)

    agent = gtd.agent(gtd.Algorithm("count", gtd.hyperparameters(), init, count, memory=("w",)))
    walk, state = gtd.problems.random_walk_with_actions(), gtd.State(np.zeros(10), 40.0)
    assert run(agent, {}, walk, steps=2, state=state).state.w == 2


def test_more_steps_than_can_be_counted_are_refused(single):
    options = {"state": single.state, "steps_done": 2**31 - 20, "steps": 50}
    with pytest.raises(ValueError, match="steps that can be counted"):
        run(gtd.tdc, SETTING, AFTER, **options)
    with pytest.raises(ValueError, match="steps that can be counted"):
        sweep(gtd.tdc, AFTER, SETTING, seeds=1, **options)
