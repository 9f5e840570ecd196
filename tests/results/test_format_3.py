"""The stored file is never written again: every later release must pass these tests."""

import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import DATA
from tests.results.format_3_sources import METRICS, OPTIONS, SWEEPS

METRICS = METRICS | {"stream": "return_error"}  # several cumulants now get a further metric


@pytest.fixture(scope="module")
def stored():
    return gtd.load(DATA / "format_3.nc")


@pytest.mark.parametrize("name", SWEEPS)
def test_a_result_is_what_its_sweep_gives_and_goes_on(name, stored):
    fresh = gtd.sweep(*SWEEPS[name], metrics=METRICS.get(name), **OPTIONS)
    assert set(fresh) == set(stored[name])
    for variable, values in stored[name].items():
        np.testing.assert_allclose(fresh[variable], values, rtol=1e-3, atol=1e-5)
    later = gtd.sweep(*SWEEPS[name], metrics=METRICS.get(name), state=stored[name], **OPTIONS)
    assert (later.steps_done == 160).all()


def test_a_ranking_names_its_suite_and_its_baseline(stored):
    table = gtd.stats.table(stored["ranking"])
    assert "suite version 2" in table
    assert "baird (against GTD2)" in table
