import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import features

CAR = [-1.2, -0.07], [0.6, 0.07]


def test_tile_coding_has_one_tile_on_per_tiling_and_generalises_locally():
    code = features.tile_coding(*CAR, tiles=[16, 32], tilings=8)
    points = [[-0.5, 0.0], [-0.48, 0.001], [0.3, 0.05], CAR[1], [9, 9]]
    phi = features.table(features.dense(code), points)
    assert phi.shape == (5, 4096)
    np.testing.assert_array_equal(phi.reshape(5, 8, -1).sum(axis=-1), 1)
    assert 4 <= phi[0] @ phi[1] < 8
    assert phi[0] @ phi[2] == 0
    np.testing.assert_array_equal(phi[3], phi[4])


def test_smooth_features_by_hand():
    np.testing.assert_allclose(features.fourier([0], [2], order=2)(1.0), [1, 0, -1], atol=1e-6)
    np.testing.assert_allclose(
        features.radial_basis([0], [2], centres=3)(0.0), np.exp([0, -0.5, -2]), rtol=1e-6
    )
    blocks = features.per_action(lambda x: jnp.array([x, 2 * x]), 2)(1.0)
    np.testing.assert_array_equal(blocks, [[1, 2, 0, 0], [0, 0, 1, 2]])
    with pytest.raises(ValueError, match="high must be above low"):
        features.fourier([0, 1], [1, 1])


@pytest.mark.parametrize(
    "make", [gtd.features.tile_coding, gtd.features.fourier, gtd.features.radial_basis]
)
def test_bounds_that_tell_no_observations_apart_are_refused(make):
    with pytest.raises(ValueError, match=r"no bound.*low\[1\]"):
        make([-1, np.finfo(np.float32).min], [1, 1])
    with pytest.raises(ValueError, match="too close"):
        make([1e9], [1e9 + 1])


@pytest.mark.parametrize("make", [gtd.features.fourier, gtd.features.radial_basis])
def test_features_need_no_rank_promotion(make):
    features = gtd.features.per_action(make([0, 0], [1, 1]), 3)
    with jax.numpy_rank_promotion("raise"):
        strict = features(jnp.array([0.3, 0.6]))
    np.testing.assert_array_equal(strict, features(jnp.array([0.3, 0.6])))
