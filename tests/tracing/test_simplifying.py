"""A sweep has those of XLA's simplifications that change a result, on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun

import gtd_jax as gtd
from gtd_jax.tracing.simplifying import simplified
from tests.engine.compiler.running import natively
from tests.helpers import run, sweep

EDGES = np.float32([0, -0.0, 1, -1, 0.5, 7, 30, 70, 95, -120, 1e-30, 1e20, np.inf, -np.inf, np.nan])
A, B = (grid.reshape(-1, 5) for grid in np.meshgrid(EDGES, EDGES))
WIDTHS = np.float32([7, 70, 30, 95, 100])


@jax.custom_jvp
def masked_log(a, b):
    return (a > 0) * jnp.log(a)


masked_log.defjvp(lambda arguments, tangents: (masked_log(*arguments), tangents[0]))

IDIOMS = {
    "a flag": lambda a, b: ((a > 0) * b, b * ~(a > 0), (a > 0).astype(float).T * b.T),
    "a flag, after a product": lambda a, b: ((a > 0) * 1.0 * b, (a > 0) * 2.0 * b),
    "a repeated flag": lambda a, b: ((a[:, :1] > 0) * b, (a[0, 0] > 0) * b),
    "a flag as an integer": lambda a, b: (a > 0).astype(int) * b,
    "a masked sum": lambda a, b: (jnp.einsum("ij,ij->i", b, 1.0 * (a > 0)), (a[42] > 0) @ b[42]),
    "in a custom derivative": masked_log,
    "in a loop": lambda a, b: lax.map(jax.jit(lambda x: (x[0] > 0) * x[1] + WIDTHS), (a, b)),
    "edges of bins": lambda a, b: [jnp.floor(x) for x in (a / 10, a / WIDTHS, a / 100 * 10)],
    "exponentials": lambda a, b: (
        jnp.exp(a) / jnp.exp(b),
        jnp.exp(a) * jnp.exp(b),
        jnp.exp(a) ** b,
    ),
    "logarithms": lambda a, b: (jnp.log(jnp.exp(a) / jnp.exp(b)), jnp.log(a**b)),
    "roots": lambda a, b: (jnp.sqrt(a * a), jnp.sqrt(a**2), jnp.sqrt(a * b)),
    "constants": lambda a, b: ((a + 1e10) - 1e10, (1e10 - a) - 1e10, a * 1e30 / 1e30, 1 / (a + 0)),
}


@pytest.mark.parametrize("idiom", IDIOMS.values(), ids=IDIOMS)
def test_native_code_and_a_batch_give_what_jit_does(idiom):
    function = jaxpr_as_fun(simplified(jax.make_jaxpr(idiom)(A, B)))
    batched = jax.jit(jax.vmap(function, (None, 0)))(A, np.stack([B, B]))
    expected = jax.tree.leaves(jax.jit(idiom)(A, B))
    for found in natively(function, [A[None], B[None]]), batched:
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours[0], theirs, rtol=1e-5, atol=1e-35)


def smoothed(params, state, t):
    """Adds the running episode's mean TD error. The settings share its count."""
    delta, goes_on = gtd.td_error(state.theta, t), t.discount > 0
    total, count = state.w
    total, count = jnp.where(goes_on, total + delta, 0), jnp.where(goes_on, count + 1, 0)
    mean = (count > 0) * (total / count)
    return gtd.State(state.theta + params.alpha * (delta + 0.1 * mean) * t.phi, (total, count))


@pytest.mark.parametrize("backend", ["cpu", "gpu", "xla"])
def test_a_rule_may_mask_nan_with_a_flag(backend, gpu):
    def init(params, theta):
        return gtd.State(theta, (jnp.zeros(()), jnp.zeros(())))

    rule = gtd.Algorithm("smoothed", gtd.hyperparameters("alpha"), init, smoothed)
    chain, options = gtd.problems.boyan_chain(), {"steps": 60, "metrics": "weights"}
    swept = sweep(rule, chain, {"alpha": [0.05, 0.1]}, seeds=2, backend=backend, **options)
    expected = run(rule, {"alpha": 0.1}, chain, 1, **options).state.theta
    np.testing.assert_allclose(swept.weights_final[1, 1], expected, rtol=1e-5)
