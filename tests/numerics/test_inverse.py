import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import replay


@pytest.mark.slow
@pytest.mark.parametrize(("ridge", "largest"), [(1e-6, 1), (1e-12, 1), (0.01, 1e9)])
def test_lstd_in_float32_predicts_what_a_float64_solve_does(ridge, largest):
    rng = np.random.default_rng(0)
    tiles = gtd.features.dense(gtd.features.tile_coding([-3, -3], [3, 3], tiles=3, tilings=6))
    phi = np.float64(
        gtd.features.table(tiles, np.sin(rng.normal(size=(2001, 2)).cumsum(0) / 3) * 3)
    )
    phi *= np.float32(np.geomspace(1, largest, 54))
    t = gtd.Transition(
        phi=phi[:-1], next_phi=phi[1:], reward=np.ones(2000), discount=np.full(2000, 0.875)
    )
    theta = replay(gtd.lstd, gtd.lstd.params(ridge=ridge), np.zeros(54, np.float32), t).theta
    np.testing.assert_allclose(phi @ np.float64(theta), 8, rtol=0.01)
