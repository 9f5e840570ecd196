"""JAX's meaning at the edges, and the primitives that random programs leave out."""

import functools
import gc
import math
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from gtd_jax.engine.compiler.kernel import written
from gtd_jax.engine.compiler.targets import host, vectors
from gtd_jax.engine.compiler.terms import Unsupported
from tests.engine.compiler.running import ALONE, IN_REGISTERS, check, kernel_of, natively, team

EDGES = [0.0, -0.0, 0.5, 1, -1, 1.5, 2.5, -2.5, 300, -300, 3e9, -3e9, 1e30, np.inf, -np.inf, np.nan]
LAYOUTS = {"alone": ALONE, "in lanes": IN_REGISTERS, "a warp": team(32)}
in_all_layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
on_both_targets = pytest.mark.parametrize("layout", [ALONE, team(1)], ids=["cpu", "gpu"])


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


def every_pair(values, dtype):
    return [grid.reshape(1, -1) for grid in np.meshgrid(*[np.array(values, dtype)] * 2)]


@pytest.mark.slow
@on_both_targets
def test_floats_at_the_edges(dtype, layout):
    def program(a, b):
        binary = [lax.max, lax.min, lax.div, lax.rem, lax.eq, lax.ne, lax.lt, lax.ge, lax.atan2]
        unary = [lax.sign, lax.abs, lax.floor, lax.ceil, lax.round, jnp.rint, lax.is_finite]
        casts = [a.astype(kind) for kind in ("bool", "int8", "uint8", "int32", "uint32", int)]
        others = (
            jnp.maximum(a, 0),
            jnp.minimum(1, a),
            lax.clamp(b, a, b + 1),
            a**-2,
            a**3,
            abs(a) ** b,
        )
        return [f(a, b) for f in binary], [f(a) for f in unary], casts, others

    check(program, every_pair(EDGES, dtype), layout, atol=0)


@on_both_targets
@pytest.mark.parametrize("kind", ["int8", "int32", "uint8", "uint32", "int64"])
def test_integers_at_the_edges(kind, layout, x64):
    limits = np.iinfo(kind)
    values = [0, 1, 2, 7, 8, 31, 32, 64, limits.max, limits.min, *[-1, -7] * (limits.min < 0)]
    functions = [
        *(lax.div, lax.rem, jnp.floor_divide, jnp.mod, lax.mul, lax.max, lax.lt),
        *(lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic),
        lambda a, b: (lax.sign(a), -a, abs(a), ~a, lax.population_count(a), a.astype("float32")),
        lambda a, b: (a.astype("uint16"), jnp.arange(5.0).at[a].get(mode="clip")),
        lambda a, b: lax.dynamic_slice_in_dim(jnp.arange(300), a[8], 2),
    ]
    check(lambda a, b: [f(a, b) for f in functions], every_pair(values, kind), layout)


@in_all_layouts
def test_nan_in_reductions_and_sorts(layout):
    rows = np.random.choice(EDGES, (layout.lanes, 12, 11)).astype("float32")
    rows[:, :4] = np.nan_to_num(rows[:, :4])

    def program(x):
        reductions = jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.any, jnp.all, jnp.argsort
        sorts = lax.top_k(x, 3), jnp.searchsorted(jnp.sort(x[5]), x[6]), lax.cummax(x, 1)
        return [f(x, axis=axis) for f in reductions for axis in (0, 1)], sorts

    check(program, [rows], layout)


FUNCTIONS = {
    lax.exp: (np.exp, -87, 88.7),
    lax.expm1: (np.expm1, -30, 88),
    lax.tanh: (np.tanh, -30, 30),
    lax.logistic: (scipy.special.expit, -80, 80),
    lax.log: (np.log, 0, 1e30),
    lax.log1p: (np.log1p, -1, 1e30),
    lax.sin: (np.sin, -1e9, 1e9),
    lax.cos: (np.cos, -1e9, 1e9),
    lax.erf: (scipy.special.erf, -6, 6),
    lax.erfc: (np.vectorize(math.erfc), -6, 9),  # SciPy's loses digits in the tail
    lax.erf_inv: (scipy.special.erfinv, -0.97, 0.97),
}


@on_both_targets
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_functions_are_accurate_to_their_last_digits(function, dtype, layout):
    exact, low, high = FUNCTIONS[function]
    x = np.random.choice([-1, 1], 20_000) * 10 ** np.random.uniform(-8, 10, 20_000)
    x = np.append(x[(low < x) & (x < high)], np.random.uniform(low, high, 3000)).astype(dtype)
    (found,) = natively(function, [x[None]], layout)
    roundings = 30 if "erf" in function.__name__ else 4
    np.testing.assert_allclose(found[0], exact(x.astype(float)), roundings * np.finfo(dtype).eps)
    check(function, [np.array([[*EDGES, 0.9999, -0.99999]], dtype)], layout, rtol=1e-3, atol=1e-30)


@in_all_layouts
def test_random_numbers_are_jax_s(layout, dtype):
    def program(words, seed):
        key = jax.random.wrap_key_data(words)
        keys = jax.random.split(jax.random.fold_in(key, seed), 3)
        return (
            jax.random.key_data(keys),
            jax.random.bits(jax.random.key(seed), (3, 2), "uint8"),
            jax.random.normal(keys[0], (20,)),
            jax.random.truncated_normal(jax.random.key(4), -2, 2, (5,)),
            jax.random.randint(keys[1], (4,), -3, 1000),
            jax.random.permutation(keys[2], 9),
            jax.random.choice(key, 3, p=jnp.array([0.2, 0.3, 0.5])),
            jax.random.categorical(key, jnp.arange(4.0)),
        )

    words = np.random.randint(2**32, size=(layout.lanes, 2)).astype("uint32")
    check(program, [words, np.int32([-5])], layout)


def convolution(x, w, **options):
    defaults = {"window_strides": (1, 1), "padding": "SAME", "precision": "highest"}
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, dimension_numbers=numbers, **defaults | options)


def pooled(x, w, initial, combine):
    padding = [(0, 0), (1, 0), (0, 1), (0, 0)]
    return lax.reduce_window(x, initial, combine, (1, 2, 3, 1), (1, 2, 1, 1), padding)


@in_all_layouts
@pytest.mark.parametrize(
    "layer",
    [
        convolution,
        functools.partial(convolution, window_strides=(2, 1), rhs_dilation=(1, 2), padding="VALID"),
        functools.partial(convolution, lhs_dilation=(2, 1), padding=[(-1, 2), (0, 1)]),
        lambda x, w: convolution(x, w[:, :, :2], feature_group_count=2),
        functools.partial(pooled, initial=-np.inf, combine=lax.max),
        functools.partial(pooled, initial=0.0, combine=lax.add),
    ],
    ids=["same", "strided", "transposed", "grouped", "max pool", "mean pool"],
)
def test_convolutions_and_pooling_with_their_derivatives(layer, layout):
    def program(x, w):
        return jax.grad(lambda *xw: (layer(*xw) ** 2).sum(), (0, 1))(x, w), jax.jvp(
            layer, (x, w), (-x, w)
        )

    shapes = (layout.lanes, 2, 5, 6, 4), (layout.lanes, 3, 2, 4, 6)
    check(program, [np.random.randint(-3, 4, shape).astype("float32") for shape in shapes], layout)


def test_denormals_are_flushed_only_while_a_kernel_runs():
    (found,) = natively(lambda x: x * 1e-10, [np.float32([1e-30])])
    assert found == 0 < np.float32(1e-30) * np.float32(1e-10)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.astype("bfloat16").astype("float32"), "dtype bfloat16"),
        (lambda x: jax.debug.print("{}", x) or x, "primitive debug"),
        (lambda x: lax.exp(x, accuracy=lax.Tolerance(atol=1e-3)), "parameter accuracy"),
        (lambda x: jax.random.bits(jax.random.key(0, impl="rbg")), "dtype key<rbg>"),
    ],
)
def test_what_is_not_known_is_never_guessed(function, cause):
    with pytest.raises(Unsupported, match=cause):
        natively(function, [np.ones((1, 3), "float32")])


def test_code_is_freed_safely_when_only_a_cycle_holds_it():
    function = host.HostFunction(
        written(kernel_of(jnp.sin, [np.float32([0])], ALONE), vectors.emit)
    )
    function.itself, alive = function, weakref.ref(function)
    del function
    gc.collect()
    assert alive() is None
