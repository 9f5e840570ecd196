import functools
import gc
from threading import Event

import jax
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax.engine.backends import checking
from gtd_jax.problems.finite.padding import padded_alike
from gtd_jax.problems.grid import as_grid
from gtd_jax.ranking import instability, sharing, suite
from gtd_jax.ranking.chosen_runs import run_chosen
from gtd_jax.running.options import Options
from gtd_jax.sweeping.settings import read_settings
from gtd_jax.sweeping.study import Study
from gtd_jax.tracing.dtypes import signature
from tests.helpers import sweep, user_algorithm

rank = functools.partial(gtd.rank, progress=False, rivals=[], steps=50)
# They differ in states, actions, outcomes and features, and in whether they end.
BY_STATE = [gtd.problems.boyan_chain(), gtd.problems.random_walk(), gtd.problems.baird()]
BY_ACTION = [gtd.problems.random_walk_with_actions(), gtd.problems.baird(action_values=True)]


@pytest.mark.slow
def test_padded_problems_have_one_shape_and_give_the_same_curves():
    padded = padded_alike(BY_STATE, features=True)
    assert len(set(map(signature, padded))) == 1
    options = {"seeds": 3, "steps": 100, "metrics": ["rmspbe", "rmsve"]}
    before, after = (
        sweep(gtd.gtd2, dict(enumerate(problems)), {"alpha": 0.01}, **options)
        for problems in (BY_STATE, padded)
    )
    for name in options["metrics"]:
        np.testing.assert_allclose(after[name], before[name], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rival", suite.RIVALS, ids=lambda rival: rival.name)
def test_no_default_rival_notices_a_feature_that_is_always_zero(rival):
    problems = BY_ACTION if rival.values == "action" else BY_STATE[1:]
    params = rival.params(alpha=0.3, **({"lam": 0.8} if "lam" in rival.hyper else {}))

    def weights(problem):
        def step(carry, key):
            at, t, _ = problem.step(key, carry[0])
            return (at, rival.update(params, carry[1], t)), None

        keys = jax.random.split(jax.random.key(0), 50)
        first = problem.reset(keys[0]), rival.init(params, problem.initial_weights)
        return jax.lax.scan(step, first, keys)[0][1].theta

    plain, padded = map(jax.jit(weights), (problems[0], padded_alike(problems, features=True)[0]))
    assert len(padded) > len(plain)
    assert plain.any()
    np.testing.assert_allclose(padded, np.pad(plain, (0, len(padded) - len(plain))), atol=1e-5)


@pytest.mark.slow
def test_only_a_default_rival_under_a_built_in_error_gets_more_features():
    def sizes(algorithm, metric="rmspbe", name="boyan"):
        padded = sharing.padded(algorithm, suite.standard()["boyan"], metric, name)
        return [len(problems[0].initial_weights) for problems in padded]

    assert sizes(gtd.td) == [6, 8]
    assert sizes(user_algorithm(lambda delta: delta)) == [4, 4]
    assert sizes(gtd.td, gtd.Metric(gtd.metrics.rmsve, better="lower")) == [4, 4]
    assert sizes(gtd.td, name=None) == [4, 4]


@pytest.mark.slow
def test_families_share_their_native_code(monkeypatch):
    monkeypatch.setattr(instability, "_FEWEST_STEPS", 1000)
    rank(gtd.td, problems=["boyan"])
    monkeypatch.setattr(checking, "fits_memory", lambda tile: pytest.fail("new code was needed"))
    assert (rank(gtd.td, problems=["collision", "state_walks"]).status == "ranked").all()


def test_chosen_settings_may_need_different_programs():
    problems = dict(enumerate(gtd.problems.random_walk(target=to) for to in (0.6, 0.7, 0.8)))
    settings = [
        {"alpha": 0.1, "lam": None},
        {"alpha": 0.02, "lam": 0.5},
        {"alpha": 0.2, "lam": 0.5},
    ]
    options = Options(50, None, "rmspbe", 0, "auto")
    study = Study(gtd.td, as_grid(problems), read_settings(gtd.td, settings), np.arange(3), options)
    assert len(study.groups) == 2
    chosen = np.array([[2, 1], [0, 2], [0, 0]])
    cells = sweep(gtd.td, problems, settings, seeds=3, steps=50, curve_points=0).rmspbe_mean.values
    np.testing.assert_allclose(
        run_chosen(study, chosen, "rmspbe_mean", Event(), was_swept=True),
        np.take_along_axis(cells, chosen[..., None], axis=1).transpose(0, 2, 1),
        rtol=1e-5,
    )


def test_a_ranking_that_fails_leaves_the_garbage_collector_as_it_was():
    before = gc.get_threshold()
    during = []

    def slip(delta):
        during.append(gc.get_threshold())
        raise ValueError("a slip")

    with pytest.raises(ValueError, match="a slip"):
        rank(user_algorithm(slip), problems=["boyan"])
    assert during[0] > before == gc.get_threshold()
