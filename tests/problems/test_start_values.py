"""With sparse features, the metric "value" reads the few weights that a start can have."""

import jax
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import problems
from tests.helpers import near, run, sweep
from tests.problems.earlier_sources import STAGE, line, log

SIZE = 2**20
GROUPS = gtd.features.state_aggregation([SIZE - 1, 7, 0])
WEIGHTS = np.arange(SIZE) / (SIZE - 1)  # the first state's value is 1


def chain():
    table, moves = gtd.features.table(GROUPS, np.arange(2)), np.eye(2)[::-1, None]
    return problems.from_arrays(moves, 0, 0.5, [0, 0], [0, 0], table, 0, initial_weights=WEIGHTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: log(STAGE, features=GROUPS, initial_weights=WEIGHTS),
        lambda: log(
            features=gtd.features.per_action(GROUPS, 2), initial_weights=np.tile(WEIGHTS, 2)
        ),
        lambda: line(features=lambda x: GROUPS(0 * x), initial_weights=WEIGHTS),
        chain,
    ],
    ids=["log", "action values", "environment", "finite"],
)
def test_the_value_comes_from_the_columns_of_the_starts(make):
    problem = make()
    assert problem.start_entries(problem.reset(jax.random.key(0))).size <= 2
    assert run(gtd.td, {"alpha": 0}, problem, steps=2, metrics="value").final["value"] == near(1)
    swept = sweep(gtd.td, problem, {"alpha": 0}, seeds=2, steps=2, metrics="value")
    np.testing.assert_allclose(swept.value_final, 1, rtol=1e-6)
