import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import named, reference, replay, sweep, walk

CASES = [
    pytest.param(case, data["streams"][case["stream"]], id=f"{case['algorithm']}-{case['hyper']}")
    for data in map(reference, ("updates_papers", "updates_field"))
    for case in data["cases"]
]


@pytest.mark.parametrize(("case", "stream"), CASES)
def test_updates_match_independent_code(case, stream, x64):
    steps = stream["transitions"]
    stacked = gtd.Transition(**{key: np.array([t[key] for t in steps]) for key in steps[0]})
    algorithm = named(case["algorithm"])
    state = replay(algorithm, algorithm.params(**case["hyper"]), stream["theta0"], stacked)
    np.testing.assert_allclose(state.theta, case["theta"], rtol=0, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("cell", reference("thesis_cells"), ids=lambda cell: cell["algorithm"])
def test_thesis_cells(cell):
    problem = walk(cell["features"], cell["behaviour"], cell["target"])
    result = sweep(
        named(cell["algorithm"]), problem, cell["hyper"], seeds=1024, steps=500, curve_points=0
    )
    errors = result.rmspbe_mean.values
    combined = np.hypot(cell["stderr"], errors.std() / np.sqrt(len(errors)))
    assert abs(errors.mean() - cell["mean"]) < 4 * combined
