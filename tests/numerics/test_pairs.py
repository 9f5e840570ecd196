import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gtd_jax.numerics.pairs import plus, single


@pytest.mark.parametrize("order", [1, -1])
def test_a_compiled_sum_with_a_constant_is_exact(order):
    terms = np.float32([1e-9, 0.1, -3e-8, 1e9])
    total = jax.jit(lambda y: plus(*[single(jnp.ones(4)), single(y)][::order]))(terms)
    np.testing.assert_array_equal(
        np.float64(total.rounded) + np.float64(total.rest), 1 + np.float64(terms)
    )
