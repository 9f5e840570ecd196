"""Small factorisations and solves, against LAPACK."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gtd_jax as gtd
from gtd_jax.engine.compiler.linear_algebra import LARGEST
from gtd_jax.engine.compiler.terms import Unsupported
from tests.engine.compiler.running import check, natively
from tests.engine.compiler.test_primitives import dtype, in_all_layouts  # noqa: F401


@pytest.mark.slow
@in_all_layouts
def test_solves_and_their_gradients(dtype, layout):  # noqa: F811
    def program(a, b):
        def total(a):
            return jnp.linalg.solve(a, b).sum() + jnp.linalg.slogdet(a)[1].sum()

        names = "left_side", "lower", "transpose_a", "unit_diagonal"
        choices = itertools.product([False, True], repeat=3)
        ways = [dict(zip(names, [*way, sum(way) == 1], strict=True)) for way in choices]
        solved = [lax.linalg.triangular_solve(a, b if w["left_side"] else b.mT, **w) for w in ways]
        return solved, jnp.linalg.cholesky(a @ a.mT), jax.value_and_grad(total)(a[:, ::-1])

    a = np.random.randn(layout.lanes, 2, 5, 5) + 5 * np.eye(5)
    check(program, [a.astype(dtype), np.random.randn(1, 2, 5, 3).astype(dtype)], layout)


@pytest.mark.slow
@in_all_layouts
def test_orthogonal_factorisations(dtype, layout):  # noqa: F811
    def program(a):
        values, vectors = jnp.linalg.eigh(a[:4], symmetrize_input=False)
        u, s, vt = jnp.linalg.svd(a.T)
        singular = s, (u * s) @ vt[:4], vt @ vt.T, jnp.linalg.pinv(a.at[:, 1].set(0))
        return jnp.linalg.qr(a, "complete"), singular, values, (vectors * values) @ vectors.T

    check(program, [np.random.randn(layout.lanes, 6, 4).astype(dtype)], layout)


@in_all_layouts
def test_matrices_that_are_singular_indefinite_or_not_finite(layout):
    def program(a):
        factors = lax.linalg.cholesky(a, symmetrize_input=False), *jnp.linalg.qr(a)
        solved = jnp.linalg.solve(a, jnp.ones((len(a), 3, 1)))
        spectra = jnp.linalg.svdvals(a[:-1]), jnp.linalg.eigvalsh(a[:-1])
        finite = [jnp.isfinite(x).reshape(len(x), -1).all(1) for x in (*factors, solved, *spectra)]
        return finite, [x[:3] for x in (*factors, *spectra)]

    holed = [np.where(np.eye(3, k=-1), value, np.eye(3)) for value in (np.nan, np.inf)]
    matrices = np.zeros((3, 3)), np.diag([1, 0, 2]), np.diag([1, -1, 2]), *holed
    check(program, [np.float32([matrices])], layout)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_squares_neither_overflow_nor_underflow(scale):
    def program(a):
        return jnp.linalg.svdvals(a), jnp.linalg.eigvalsh(a), jnp.linalg.qr(a, "r")

    check(program, [np.float32(scale * np.random.randn(1, 4, 4))], atol=1e-5 * scale)


FACTORISATIONS = {
    "cholesky": jnp.linalg.cholesky,
    "triangular_solve": lambda a: lax.linalg.triangular_solve(a, a),
    "lu": jnp.linalg.inv,
    "qr": jnp.linalg.qr,
    "svd": jnp.linalg.svdvals,
    "eigh": jnp.linalg.eigvalsh,
}


@pytest.mark.parametrize("name", LARGEST)
def test_the_largest_is_right_and_the_next_is_left_to_lapack(name):
    size = LARGEST[name]
    a = np.float32([np.cov(np.random.randn(size + 1, 4 * size))])
    check(FACTORISATIONS[name], [a[:, 1:, 1:].copy()])
    with pytest.raises(Unsupported, match=f"{name} of a matrix larger than {size} × {size}"):
        natively(FACTORISATIONS[name], [a])


@pytest.mark.slow
def test_a_sweep_measures_a_network_s_rmspbe_natively():
    network = gtd.Network(
        lambda key, x, _: jax.random.normal(key, (3, len(x))),
        lambda w, x: jnp.tanh(w @ x).sum()[None],
    )
    learner = gtd.deep.td(network)
    problem = gtd.problems.random_walk()
    options = {"steps": 20, "metrics": "rmspbe"}
    result = gtd.sweep(learner, problem, {"alpha": 0.1}, seeds=2, **options)
    expected = gtd.run(learner, {"alpha": 0.1}, problem, jax.random.key(1), **options)
    assert result.backend == "native"
    np.testing.assert_allclose(result.rmspbe[1, 1:], expected.metrics["rmspbe"], rtol=1e-4)
