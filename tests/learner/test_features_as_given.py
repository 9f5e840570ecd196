import jax
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import ALGORITHMS, some_params

DISTINCT = {rule.update: rule for rule in ALGORITHMS.values()}.values()


@pytest.mark.parametrize("rule", DISTINCT, ids=lambda rule: rule.name)
@pytest.mark.slow
def test_unsigned_features_give_the_update_of_floats(rule):
    def step(here, there):
        ahead = dict.fromkeys(["next_phi", "next_phi_behaviour", "next_phi_sampled"], there)
        t = gtd.Transition(phi=here, reward=1, discount=1, target_prob=1, behaviour_prob=1, **ahead)
        state = rule.init(params := some_params(rule), [1.0, 3.0])
        return rule.update(params, rule.update(params, state, t), t).theta

    features = np.uint8([[20, 0], [0, 2]])
    actual, expected = jax.jit(lambda x: (step(*x), step(*x.astype(float))))(features)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_sparse_rows_are_indexed_like_an_array():
    rows = gtd.Sparse(np.array([[0, 3], [2, 2]]), np.array([[1.0, 2], [3, 4]]), 4)
    np.testing.assert_array_equal(rows[1].dense(), [0, 0, 7, 0])
    np.testing.assert_array_equal([row.dense() for row in rows], rows.dense())
    assert rows[0, 3] == rows[0][3] == 2
