"""A problem is the same on any hardware and in any release, and another problem is not."""

import dataclasses
import json
import pathlib

import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax.results.record import Past, ProblemRecord, Record
from tests.helpers import mdp_arrays, needs_gymnax, sweep
from tests.problems.earlier_sources import SOURCES, STAGE, leaning, line, log
from tests.results.format_1_sources import Line

EARLIER = json.loads(pathlib.Path(__file__).with_name("earlier_problems.json").read_text())
NAMES = [pytest.param(name, marks=[needs_gymnax] * (name == "gymnax")) for name in SOURCES]


def saved(problem):
    return ProblemRecord.read(json.loads(json.dumps(vars(problem.record))))


@pytest.mark.parametrize("name", NAMES)
def test_a_record_of_release_0_2_names_its_own_problem_and_no_other(name):
    today = saved(SOURCES[name]())
    # Another version of JAX has other fingerprints.
    earlier = {k: ProblemRecord.read(fields | {"code": ""}) for k, fields in EARLIER.items()}
    matches = {k for k, record in earlier.items() if record.same_as(today, by_code=False)}
    assert matches == {name}


def test_an_earlier_record_from_other_hardware_is_known_by_its_functions_and_arguments():
    today = line().record
    earlier = dataclasses.replace(today, digest="other", sketch=None, former_digest="")
    assert earlier.same_as(today, by_code=True)
    assert not earlier.same_as(line(discount=0.6).record, by_code=False)
    assert not earlier.same_as(line(features=lambda x: [2 * x]).record, by_code=False)


def test_runs_that_went_on_in_release_0_2_have_the_origin_of_those_that_go_on_today():
    learner = gtd.deep.td(gtd.networks.mlp([2]))
    today = Record.read(sweep(learner, log(), {"alpha": 0.1}, seeds=1, steps=2).attrs)

    def after(digest):
        past = Past([f"2 steps of from_log {digest[:8]}"])
        return dataclasses.replace(today, runs=dataclasses.replace(today.runs, past=past))

    now = after(today.problems[0].digest)
    assert not now.differences(after(EARLIER["log of uint8"]["digest"]), "start_state")
    assert now.differences(after(EARLIER["log of floats"]["digest"]), "start_state")


def paying(factor):
    class Paying(Line):
        def step(self, *arguments):
            state, observation, reward, *ends = super().step(*arguments)
            return state, observation, factor * reward, *ends

    return line(Paying(), target=leaning, samples=100, rollouts_per_state=1)


def finite(factor):
    features = mdp_arrays()["features"] * np.array([1e6, 1, 1e-6 * factor])
    return gtd.problems.from_arrays(**mdp_arrays() | {"features": features})


def biased(factor):
    return jnp.array([0.3 * factor, 1 - 0.3 * factor])


COMPUTED = {
    "rewards": paying,
    "starts": lambda factor: line(features=lambda x: jnp.array([x * factor, 1e-9 * (factor - 1)])),
    "target": lambda factor: log(target=lambda x: biased(factor)),
    "features": lambda factor: log(features=lambda x: [x * factor]),
    "NumPy features": lambda factor: log(STAGE + 0.5, features=lambda x: [float(x) * factor]),
    "table": finite,
    "predictions": lambda factor: gtd.problems.many_predictions([finite(factor)] * 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", COMPUTED)
def test_rounding_makes_no_other_problem_but_a_tenth_of_a_percent_does(kind):
    exact, rounded, other = (saved(COMPUTED[kind](factor)) for factor in (1.0, 1 + 3e-7, 1.001))
    assert exact.same_as(rounded, by_code=kind == "NumPy features")
    assert not exact.same_as(other, by_code=False)
    if exact.factory in ("from_environment", "from_log"):
        assert exact.digest == rounded.digest
