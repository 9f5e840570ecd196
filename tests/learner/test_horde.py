import jax
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import (
    mdp_arrays,
    near,
    random_stream,
    replay,
    some_params,
    sweep,
    user_algorithm,
)

KEY = jax.random.key(3)


def members(action_values=False, interest=False):
    rng, shared = np.random.default_rng(0), mdp_arrays(action_values=action_values)
    return [
        gtd.problems.from_arrays(
            **shared
            | {key: mdp_arrays(seed)[key] for key in ("rewards", "target")}
            | {"discount": seed / 4},
            initial_weights=rng.normal(size=3),
            active=np.arange(4) != seed if seed > 1 else None,
            interest=rng.uniform(size=4) if interest else None,
        )
        for seed in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    "algorithm",
    [gtd.tdrc, gtd.htd, gtd.etd, gtd.lstd, gtd.hybrid_gq, user_algorithm()],
    ids=lambda algorithm: algorithm.name,
)
@pytest.mark.slow
def test_a_horde_equals_its_members_run_alone(algorithm, x64):
    alone = members(algorithm.values == "action", interest=algorithm is gtd.etd)
    params, joined = some_params(algorithm), gtd.problems.many_predictions(alone)
    runs = [
        gtd.run(algorithm, params, problem, KEY, steps=100, metrics="rmsve") for problem in alone
    ]
    together = gtd.run(algorithm, params, joined, KEY, steps=100, metrics="rmsve")
    np.testing.assert_allclose(together.state.theta, [run.state.theta for run in runs], atol=1e-12)
    mean = np.mean([run.metrics["rmsve"] for run in runs], axis=0)
    np.testing.assert_allclose(together.metrics["rmsve"], mean, atol=1e-12)


def test_fields_without_a_leading_axis_are_shared(x64):
    stream, params = random_stream(), gtd.tdc.params(alpha=0.1, lam=0.5)
    cumulants = np.stack([stream.reward, stream.reward**2], axis=1)
    state = replay(gtd.horde(gtd.tdc), params, np.zeros((2, 4)), stream.replace(reward=cumulants))
    second = replay(gtd.tdc, params, np.zeros(4), stream.replace(reward=cumulants[:, 1]))
    np.testing.assert_allclose(state.theta[1], second.theta, atol=1e-13)


def test_an_inactive_prediction_holds_its_weights_while_its_trace_advances():
    horde, params = gtd.horde(gtd.tdrc), gtd.tdrc.params(alpha=0.1, lam=0.5)
    state = horde.init(params, np.ones((2, 2)))._replace(w=np.ones((2, 2), np.float32))
    t = gtd.Transition(phi=[1, 2], reward=1, discount=0.5, next_phi=[1, 0], active=[False, True])
    new = horde.update(params, state, t)
    np.testing.assert_array_equal([new.theta[0], new.w[0]], 1)
    assert (new.w[1] != 1).all()
    np.testing.assert_array_equal(new.trace.vector, [[1, 2], [1, 2]])


def test_rooms_on_the_engine_equals_a_single_run():
    rooms, hyper = gtd.problems.rooms(), {"alpha": [2**-7, 2**-6], "lam": [0, 0.5, 0.9]}
    result = sweep(gtd.tdrc, rooms, hyper, seeds=2, steps=1000, metrics="rmsve", weights=True)
    run = gtd.run(
        gtd.tdrc,
        {"alpha": 2**-7, "lam": 0.5},
        rooms,
        jax.random.key(1),
        steps=1000,
        metrics="rmsve",
    )
    cell = result.sel(alpha=2**-7, lam=0.5, seed=1)
    assert cell.theta.dims == ("prediction", "feature")
    np.testing.assert_allclose(cell.theta, run.state.theta, atol=1e-5)
    assert cell.rmsve_mean == near(run.mean["rmsve"], rel=1e-5)


def test_members_must_share_their_stream():
    other = gtd.problems.from_arrays(**mdp_arrays(behaviour=np.full((4, 2), 0.5)))
    with pytest.raises(ValueError, match="behaviour"):
        gtd.problems.many_predictions([members()[0], other])


@pytest.mark.parametrize("predictions", [2, 3])
def test_predict_gives_a_value_for_each_prediction(predictions):
    many, weights = gtd.horde(gtd.td), np.arange(2.0 * predictions).reshape(-1, 2)
    state = many.init(gtd.td.params(alpha=0.1), weights)
    sparse = gtd.Sparse(np.array([1]), np.array([2.0]), 2)
    for features in ([0, 2], sparse):
        np.testing.assert_array_equal(many.predict(state, features), 2 * weights[:, 1])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [gtd.tdc, gtd.lspe])
def test_an_array_of_hyper_parameters_has_an_entry_for_each_prediction(algorithm):
    def learned(learner, weights, **setting):
        params = learner.params(**setting)
        t = gtd.Transition(phi=[1.0, 2.0], next_phi=[1.0, 0.0], reward=1.0, discount=0.9)
        state = learner.update(params, learner.init(params, weights), t)
        return learner.update(params, state, t).theta

    horde, settings = gtd.horde(algorithm), [(0.1, 0.9), (0.5, 0.2)]
    alone = [learned(algorithm, np.zeros(2), alpha=alpha, lam=lam) for alpha, lam in settings]
    both = learned(horde, np.zeros((2, 2)), alpha=np.array([0.1, 0.5]), lam=[0.9, 0.2])
    np.testing.assert_allclose(both, alone, rtol=1e-5)
    with pytest.raises(ValueError, match="each of its 3 predictions"):
        learned(horde, np.zeros((3, 2)), alpha=[0.1, 0.5])


def test_a_sweep_gives_each_prediction_its_step_size():
    problem = gtd.problems.many_predictions([gtd.problems.random_walk()] * 2)
    options = {"seeds": 1, "steps": 50, "weights": True, "progress": False}
    own = gtd.sweep(gtd.td, problem, {"alpha": gtd.fixed([0.1, 0.5])}, **options).theta[0]
    shared = gtd.sweep(gtd.td, problem, {"alpha": [0.1, 0.5]}, **options).theta.isel(seed=0)
    np.testing.assert_allclose(own, [shared[0, 0], shared[1, 1]], rtol=1e-5)
    per_feature = gtd.fixed([[0.1, 0.1, 0, 0.1, 0.1]])
    theta = gtd.sweep(gtd.td, problem, {"alpha": per_feature}, **options).theta[0]
    np.testing.assert_array_equal(theta[:, 2], problem.initial_weights[:, 2])
