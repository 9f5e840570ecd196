"""Everyday JAX beyond the basic primitives, and what is dropped because nothing uses it."""

import ctypes

import jax
import jax.ad_checkpoint
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from jax.scipy import special

import gtd_jax as gtd
from gtd_jax.engine.compiler import borrowed
from gtd_jax.engine.compiler.terms import Unsupported
from gtd_jax.tracing.jaxprs import equations
from gtd_jax.tracing.pruning import pruned
from tests.engine.compiler.running import check, natively
from tests.engine.compiler.test_primitives import (
    EDGES,
    dtype,  # noqa: F401
    every_pair,
    in_all_layouts,
    on_both_targets,
)


def unknown(x):
    return jnp.fft.fft(x).real + x.astype("bfloat16")


def test_what_nothing_uses_may_be_unknown():
    def program(x):
        def step(carry):
            return carry[0] + 1, carry[1] * x, unknown(carry[2]), carry[3] + carry[1]

        def nested(carry, row):
            inner = lax.while_loop(lambda c: c[0] < 3, step, (0, carry[0], x, x))
            return (inner[3], unknown(carry[1])), (row, unknown(inner[1]))

        branched = lax.cond(x[0] > 0, lambda: (x, unknown(x)), lambda: (-x, x))
        (scanned, _), (rows, _) = lax.scan(nested, (x, unknown(x)), x)
        return branched[0], scanned, rows, jax.jit(lambda x: (2 * x, x * np.full(3, 1j)))(x)[0]

    check(program, [np.float32([[1, -0.5, 0.25]])])


def test_effects_stay_in_a_loop_that_nothing_uses():
    def step(carry):
        jax.debug.print("{}", carry[1])
        return carry[0] + 1, jnp.sin(carry[1]), jnp.cos(carry[2])

    closed = jax.make_jaxpr(lambda x: (x, lax.while_loop(lambda c: c[0] < 3, step, (0, x, x)))[0])
    names = {equation.primitive.name for equation in equations(pruned(closed(1.0)).jaxpr)}
    assert "sin" in names
    assert "cos" not in names
    assert any(name.startswith("debug") for name in names)


@in_all_layouts
def test_what_computes_nothing(layout):
    def program(x):
        branching = jax.grad(lambda x: lax.cond(x[0] > 0, jnp.tanh, jnp.sin, x).sum())
        return (
            jnp.diag(jnp.outer(x, x)),
            branching(x),
            jax.device_put((x, -x)),
            jax.ad_checkpoint.checkpoint_name(x, "x"),
            lax.platform_dependent(x, tpu=unknown, cpu=jnp.sin, default=unknown),
            lax.platform_dependent(x, cuda=unknown, default=jnp.cos),
            lax.composite(jnp.exp, "own.exp")(x),
            jnp.empty(3).at[:].set(x[:3]),
        )

    check(program, [np.random.randn(layout.lanes, 4).astype("float32")], layout)


# SciPy's loses digits near the zeros.
LGAMMA = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(("lgamma", ctypes.CDLL(None)))
GAMMAS = {
    lax.lgamma: (np.vectorize(lambda x: LGAMMA(x)), 0),
    lax.digamma: (scipy.special.digamma, 1),
    lax.bessel_i1e: (scipy.special.i1e, 0),
    jax.grad(lax.digamma): (lambda x: scipy.special.polygamma(1, x), 0),
}


@on_both_targets
def test_special_functions_are_accurate(dtype, layout):  # noqa: F811
    x = np.append(10 ** np.random.uniform(-8, 8, 500), np.random.uniform(0, 25, 1500)).astype(dtype)
    found = natively(lambda x: [jax.vmap(f)(x) for f in GAMMAS], [x[None]], layout)
    digits = 20 * np.finfo(dtype).eps
    for ours, (exact, floor) in zip(found, GAMMAS.values(), strict=True):
        np.testing.assert_allclose(ours[0], exact(x.astype(float)), digits, floor * digits)


@pytest.mark.slow
@in_all_layouts
def test_special_functions_at_the_edges(dtype, layout):  # noqa: F811
    def program(x, a, b):
        unary = lax.lgamma(x), lax.digamma(x), lax.bessel_i1e(x), lax.bessel_i0e(x)
        binary = lax.zeta(a, b), lax.polygamma(a, b), lax.igamma(a, b), lax.igammac(a, b)
        return unary, binary, special.betainc(a, b, 0.25), lax.reduce_precision(x, 5, 4)

    x = np.array([[*EDGES, -0.3, -7.2, -1e-20, 1e-20, 7e4, 1e-5]], dtype)
    pairs = every_pair([0, 0.5, 1, 2, 3, 4.5, -1, -2.5, np.nan], dtype)
    check(program, [x, *pairs], layout, rtol=1e-4 if dtype.itemsize == 4 else 1e-10, atol=1e-6)


@pytest.mark.skipif(not hasattr(lax, "sinpi"), reason="these came with jax 0.12")
@in_all_layouts
def test_the_functions_of_newer_jax(dtype, layout):  # noqa: F811
    def program(x):
        names = "sinpi cospi tanpi asinpi acospi atanpi exp2m1 log2p1"
        others = lax.polynomial(x, [1, x, -2]), lax.fma(x, x, x), lax.atan2pi(x, x[::-1])
        return [getattr(lax, name)(x) for name in names.split()], others

    check(program, [np.array([[*EDGES, 0.3, -0.9, 1e-9, 7.25, 2, -2]], dtype)], layout, atol=0)


@pytest.mark.slow
@in_all_layouts
def test_samplers_give_jax_s_draws_and_gradients(dtype, layout):  # noqa: F811
    def program(words, a):
        key = jax.random.wrap_key_data(words)
        # For rates on both sides of 10 at once, JAX's draws turn on the last digit of lgamma(10⁵).
        counts = jax.random.poisson(key, a[:4]), jax.random.poisson(key, 10 + 8 * a[:4])
        draws = jax.random.gamma(key, a), counts
        return draws, jax.value_and_grad(lambda a: jax.random.dirichlet(key, a)[1])(a[:4])

    words = np.random.randint(2**32, size=(layout.lanes, 2)).astype("uint32")
    check(program, [words, np.array([[0.1, 1, 2.5, 9, 0, np.nan, np.inf]], dtype)], layout)


@in_all_layouts
def test_primitives_that_hold_a_function(dtype, layout):  # noqa: F811
    def program(x, places):
        def doubled(start):
            return lax.while_loop(
                lambda c: c[0] < 9, lambda c: (2 * c[0], c[1] + x[0]), (start, x[1])
            )

        def best(a, b):
            return jnp.maximum(a[0], b[0]), a[1] + b[1]

        window = (2, 3), (1, 2), [(1, 0), (1, 2)], (2, 1), (1, 2)
        return (
            jax.vmap(doubled)(abs(x[:, 0]) + 0.1),
            lax.reduce(x, 0.0, lambda a, b: b + a + 0, (0, 1)),
            lax.reduce((x, x > 0), (-np.inf, False), best, (1,)),
            lax.reduce_window(x, -np.inf, jnp.logaddexp, *window),
            x.at[places].apply(lambda entry: jnp.where(entry > 0, jnp.sin(entry), 2 * entry)),
        )

    x = np.random.randn(layout.lanes, 5, 9).astype(dtype)
    x[-1, 2, :2] = np.nan, np.inf
    check(program, [x, np.int32([[1, 7, 1, -1, 2]])], layout)


@in_all_layouts
def test_bits(layout, x64):
    def program(x):
        narrow = [lax.bitcast_convert_type(x, kind) for kind in ("uint8", "int16", "float32")]
        wide = [lax.bitcast_convert_type(part, "int64") for part in narrow]
        words = x.astype("uint32")
        halves = (
            [lax.mulhi(a, a[::-1]) for a in (words, narrow[1])] if hasattr(lax, "mulhi") else []
        )
        hashed = jax.extend.random.threefry_2x32(words[:2], words)
        return narrow, wide, halves, hashed, lax.clz(x), lax.clz(narrow[0]), lax.clz(narrow[1])

    x = np.random.randint(-(2**63), 2**63, (layout.lanes, 10)) >> np.arange(0, 60, 6)
    check(program, [x * (np.arange(10) != 3)], layout)


def test_a_lowering_that_has_moved_is_only_unknown(monkeypatch):
    monkeypatch.setattr(borrowed.pkgutil, "resolve_name", lambda name: object())
    with pytest.raises(Unsupported, match="the primitive igamma"):
        natively(lambda x: lax.igamma(x, x), [np.ones((1, 3), "float32")])


def test_a_scatter_s_function_may_not_loop():
    def program(x):
        return x.at[0].apply(lambda entry: lax.fori_loop(0, 3, lambda _, y: y * y, entry))

    with pytest.raises(Unsupported, match="applies a function"):
        natively(program, [np.ones((1, 3), "float32")])


def test_a_sweep_with_an_unused_diagnostic_is_native():
    def direction(params, state, t, trace):
        unknown(state.theta)
        return t.rho * gtd.td_error(state.theta, t) * jnp.diag(jnp.outer(t.phi, t.phi))

    rule = gtd.from_parts("rule", theta=direction)
    result = gtd.sweep(rule, gtd.problems.random_walk(), {"alpha": 0.1}, seeds=1, steps=30)
    assert result.backend == "native"
