"""`compare`, `rerun` and `merge` all ask whether it is the same experiment."""

import jax
import numpy as np
import optax
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import stats
from tests.helpers import DATA, sweep, walk
from tests.results.format_1_sources import sweeps

GRID = gtd.problem_grid(walk, target=[0.2, 0.7])


def td(problem=GRID, seeds=4, steps=50, **options):
    return sweep(gtd.td, problem, {"alpha": 0.1}, seeds=seeds, steps=steps, **options)


@pytest.mark.parametrize(
    "part", [lambda result: result, lambda result: result.rmspbe_mean], ids=["whole", "variable"]
)
def test_compare_names_the_difference_unless_it_is_asked_for(part):
    both, longer, alone = td(), td(steps=60), td(walk(target=0.7))
    # A run's last digits may depend on the size of its grid.
    assert abs(stats.compare(part(both.sel(target=0.7)), part(alone)).estimate) < 1e-7
    assert not stats.compare(part(both), part(both.isel(target=[1, 0]))).estimate.any()
    with pytest.raises(ValueError, match=r"problems .*target \(was 0.2, is 0.7\)"):
        stats.compare(part(both.sel(target=0.2)), part(alone))
    with pytest.raises(ValueError, match=r"steps \(was 50, is 60\)"):
        stats.compare(part(both), part(longer), across="problems")
    assert stats.compare(part(both.sel(target=0.2)), part(alone), across="problems").estimate != 0
    assert stats.compare(part(both), part(longer), across="steps").estimate.all()
    assert not stats.compare(
        *(result.rmspbe.sel(step=20) for result in (both, longer))
    ).estimate.any()


def test_compare_refuses_other_means_and_other_metrics_of_one_name():
    with pytest.raises(ValueError, match="errors_at"):
        stats.compare(td(steps=500), td(steps=500, errors_at="curve_points"))
    with pytest.raises(ValueError, match="the metric"):
        stats.compare(td(), td(metrics={"rmspbe": "rmsve"}))


@pytest.mark.slow
def test_a_mean_depends_on_its_cell_alone():
    small, large = gtd.problems.random_walk(), gtd.problems.random_mdp(states=200, features=190)
    both = td(
        {"small": small, "large": large}, steps=500, metrics=["rmspbe", "value"], curve_points=7
    )
    assert both.step.size == 7
    for name, problem in {"small": small, "large": large}.items():
        run = gtd.run(
            gtd.td,
            {"alpha": 0.1},
            problem,
            jax.random.key(3),
            steps=500,
            metrics=["rmspbe", "value"],
        )
        cell, errors = both.sel(problem=name, seed=3), np.asarray(run.metrics["rmspbe"])
        points = np.rint(np.linspace(0, 500, 100)).astype(int)[1:] - 1
        expected = errors.mean() if problem is small else errors[points].mean()
        np.testing.assert_allclose([cell.rmspbe_mean, run.mean["rmspbe"]], expected, rtol=1e-5)
        np.testing.assert_allclose(cell.value_mean, run.metrics["value"].mean(), rtol=1e-4)
        np.testing.assert_allclose(cell.rmspbe[1:], errors[cell.step[1:] - 1], rtol=1e-4)


def test_rerun_repeats_renamed_metrics_and_asks_for_ones_own():
    fresh = gtd.rerun(td(metrics={"miss": "rmsve"}), gtd.td, GRID, progress=False)
    np.testing.assert_array_equal(
        fresh.miss_mean, td(seeds=range(4, 8), metrics="rmsve").rmsve_mean
    )
    with pytest.raises(ValueError, match="'neu' is your own"):
        gtd.rerun(td(metrics={"neu": lambda problem, theta: theta[0]}), gtd.td, GRID)


@pytest.fixture(scope="module")
def old():
    return gtd.load(DATA / "format_1_kinds.nc"), sweeps()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["log", "environment", "agent", "family", "composed"])
def test_format_1_plots_and_reruns(kind, old):
    result, (algorithm, problem, *_) = old[0][kind], old[1][kind]
    assert len(gtd.plot.learning_curves(result).lines) == 1
    fresh = gtd.rerun(chosen := stats.best(result), algorithm, problem, progress=False)
    assert fresh.seed.values.tolist() == [3, 4, 5]
    assert set(fresh.data_vars) == set(chosen.data_vars)
    assert not fresh.diverged.any()


def test_format_1_is_not_rerun_by_an_impostor(old):
    impostor = gtd.with_optimizer(gtd.td, optax.sgd, momentum=0.6)
    with pytest.raises(ValueError, match="does not repeat"):
        gtd.rerun(old[0]["composed"], impostor, old[1]["composed"][1])


def test_format_1_merges_by_a_built_in_name_or_by_an_overlap(old):
    def more(kind, seeds):
        return sweep(*old[1][kind][:3], seeds=seeds, steps=60, curve_points=3)

    assert gtd.merge(old[0]["family"], more("family", [3, 4, 5])).sizes["seed"] == 6
    with pytest.raises(ValueError, match="nothing shows"):
        gtd.merge(old[0]["composed"], more("composed", [3, 4, 5]))
    assert gtd.merge(old[0]["composed"], more("composed", [2, 3, 4])).sizes["seed"] == 5


def test_a_format_1_log_has_resamples_and_a_value_without_direction(old):
    result = old[0]["log"]
    xr.testing.assert_equal(stats.interval(result.value_final), stats.value_interval(result))
    with pytest.raises(ValueError, match="no direction"):
        stats.best(result, "value")


def test_other_lengths_do_not_excuse_another_metric_under_the_same_name():
    with pytest.raises(ValueError, match="the metric"):
        stats.compare(td(), td(steps=60, metrics={"rmspbe": "rmsve"}), across="steps")
