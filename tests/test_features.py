import collections
import itertools
from fractions import Fraction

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


BOXED = [features.tile_coding, features.hashed_tile_coding, features.fourier, features.radial_basis]


@pytest.mark.parametrize("make", BOXED)
def test_no_map_hides_nan(make):
    code = features.dense(features.per_action(make([0, 0], [1, 1]), 2))
    for call in code, jax.jit(code):
        assert np.isnan(call(jnp.array([0.5, np.nan]))).any(axis=-1).all()
        np.testing.assert_array_equal(call(jnp.array([0.5, np.inf])), call(jnp.array([0.5, 1])))


@pytest.mark.slow
@pytest.mark.parametrize("make", BOXED)
def test_named_parts_meet_their_bounds_by_name(make):
    named = features.dense(make({"v": -1, "at": [0, 0]}, {"at": [4, 8], "v": 1}))
    plain = features.dense(make([0, 0, -1], [4, 8, 1]))
    expected, at = plain([1, 7, 0.3]), np.array([1, 7])
    np.testing.assert_array_equal(named(collections.OrderedDict(v=0.3, at=at)), expected)
    np.testing.assert_array_equal(plain((at, 0.3)), expected)
    np.testing.assert_allclose(features.table(named, {"v": [0.3], "at": [at]})[0], expected)
    with pytest.raises(ValueError, match="has the parts"):
        named({"speed": 0.3, "at": at})
    with pytest.raises(ValueError, match="must be dicts"):
        plain({"v": 0.3, "at": at})


@pytest.mark.parametrize("tilings", [1, 3, 8])
@pytest.mark.parametrize(("low", "high"), [("0", "100"), ("0", "41"), ("-1.2", "0.6"), ("5", "6")])
def test_a_point_on_an_edge_lies_in_the_upper_tile(low, high, tilings):
    low, high, steps = Fraction(low), Fraction(high), 40 * tilings + 1
    code = jax.vmap(features.tile_coding([float(low)], [float(high)], tiles=41, tilings=tilings))
    for shift, call in itertools.product([0, Fraction(-1, 50)], [code, jax.jit(code)]):
        positions = [step + shift for step in range(1, steps)]
        points = np.array([float(low + (high - low) * p / steps) for p in positions])
        expected = [[41 * i + (p + i) // tilings for i in range(tilings)] for p in positions]
        np.testing.assert_array_equal(call(points).indices, expected)


class Edges:
    """Steps through points that lie on edges, after arithmetic that a compiler may rearrange."""

    num_actions = 1

    def reset(self, key):
        return jnp.int32(0), jnp.zeros(3)

    def step(self, key, count, action):
        n = (count + 1) % 10
        return count + 1, jnp.stack([10.0 * n, n / 10, 0.18 * n - 1.2]), 1.0 + n, n == 0, False


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "xla", "gpu"])
def test_every_back_end_finds_the_same_tiles(backend, gpu):
    box = [0, 0, -1.2], [100, 1, 0.6]
    grid = features.tile_coding(*box, tiles=10, tilings=1)
    hashed = features.hashed_tile_coding(*box, tiles=4, tilings=3, size=1000)
    points = [[0, 0, 0]] + [[10 * n + 1, n / 10 + 0.01, 0.18 * n - 1.19] for n in range(1, 10)]
    expected = sum(0.5 * (grid(x) + hashed(x)).dense() for x in points)

    def count(params, state, t):
        return state._replace(theta=state.theta + params.alpha * t.phi)

    counter = gtd.Algorithm("counter", gtd.td.params, lambda params, w: gtd.State(w), count)
    problem = gtd.problems.from_environment(
        Edges(), discount=0.9, features=lambda x: grid(x) + hashed(x)
    )
    options = {"seeds": 1, "steps": 10, "metrics": "value", "weights": True, "progress": False}
    result = gtd.sweep(counter, problem, {"alpha": 0.5}, backend=backend, **options)
    np.testing.assert_array_equal(result.theta[0], expected)
