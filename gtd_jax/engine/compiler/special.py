"""The gamma function's relatives, and other special functions, written in JAX from simpler ones."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax

from gtd_jax.tracing.types import Array

_BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]  # B₂, B₄, …
_LARGE = 10  # from here on, the asymptotic series have all the digits of a float64


def _series(x: Array, coefficients: Sequence[float]) -> Array:
    """With the constant first. A float32 needs only the first half of them."""
    count = len(coefficients) * x.dtype.itemsize // 8
    terms = [float(coefficient) for coefficient in coefficients[:count]]
    return functools.reduce(lambda total, c: total * x + c, terms[::-1], jnp.zeros_like(x))


def _half_turns(x: Array) -> tuple[Array, Array]:
    """The distance from the nearest whole number n, and (−1)ⁿ."""
    whole = jnp.rint(x)
    return x - whole, jnp.where(jnp.floor(whole / 2) * 2 == whole, 1, -1).astype(x.dtype)


def _sinpi(x: Array) -> Array:
    rest, sign = _half_turns(x)
    return jnp.where(rest == 0, x * 0, sign * jnp.sin(math.pi * rest))


def _cospi(x: Array) -> Array:
    rest, sign = _half_turns(x)
    return jnp.where(abs(rest) == 0.5, 0, sign * jnp.sin(math.pi * (0.5 - abs(rest))))


def _lgamma(x: Array) -> Array:
    """Taylor's series about 2 or Stirling's, and the reflection formula below 0."""
    size = abs(x)
    whole = jnp.rint(size)
    t = size - whole
    taylor = [(-1) ** k * scipy.special.zetac(k) / k for k in range(2, 27)]
    about_two = t * _series(t, [1 - np.euler_gamma, *taylor])
    factors = jnp.where(whole == 0, size * (1 + size), jnp.where(whole == 1, size, 1))
    for k in range(2, _LARGE):
        factors *= jnp.where(whole > k, t + k, 1)
    log = jnp.log(jnp.where(size < _LARGE, factors, size))
    stirling = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    rest = (math.log(2 * math.pi) - 1) / 2 + _series(1 / (size * size), stirling) / size
    small = about_two + jnp.where(whole < 2, -log, log)
    positive = jnp.where(size < _LARGE, small, (size - 0.5) * (log - 1) + rest)
    # Near 0, the square of x would underflow.
    sine = abs(jnp.sin(math.pi * t)) / math.pi
    reflected = -jnp.log(sine) - jnp.log(size) - positive
    return jnp.where((size == np.inf) | (x == 0), np.inf, jnp.where(x < 0, reflected, positive))


def _digamma(x: Array) -> Array:
    """The asymptotic series after steps of ψ(x) = ψ(x + 1) − 1/x, and reflection below 0."""
    start = jnp.where(x < 0, 1 - x, x)
    steps = sum(1 / (start + k) for k in reversed(range(_LARGE)))
    far = start + _LARGE
    square = 1 / (far * far)
    tail = square * _series(square, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    positive = jnp.log(far) - 0.5 / far - tail - steps
    found = jnp.where(x < 0, positive - math.pi * _cospi(x) / _sinpi(x), positive)
    with jax.ensure_compile_time_eval():
        at_zero = float(lax.digamma(0.0))  # NaN or −∞, by the release of jax
    pole = jnp.where(x == 0, at_zero * jnp.copysign(1, x), np.nan)
    return jnp.where((x <= 0) & (x == jnp.floor(x)), pole, found)


def _zeta(s: Array, q: Array) -> Array:
    """Hurwitz's, by the formula of Euler and Maclaurin."""
    s, q = jnp.broadcast_arrays(s, q)
    head = lax.fori_loop(0, _LARGE, lambda k, total: total + (q + k) ** -s, jnp.zeros_like(q))
    far = q + _LARGE
    factor = s / far
    tail = far / (s - 1) + 0.5
    for k, b in enumerate(_BERNOULLI, 1):
        tail += b / math.factorial(2 * k) * factor
        factor *= (s + 2 * k - 1) * (s + 2 * k) / (far * far)
    power = far**-s
    found = jnp.where(abs(power) < jnp.finfo(q.dtype).tiny, head, head + power * tail)
    found = jnp.where((s < 1) | ((q <= 0) & (s != jnp.floor(s))), np.nan, found)
    at_a_pole = (q <= 0) & (q == jnp.floor(q))
    found = jnp.where(at_a_pole, jnp.where(s % 2 == 0, np.inf, np.nan), found)
    return jnp.where(s == 1, np.inf, found)


def _polygamma(n: Array, x: Array) -> Array:
    sign = 2 * (n % 2) - 1
    found = jnp.where(n == 0, _digamma(x), sign * jnp.exp(_lgamma(n + 1)) * _zeta(n + 1, x))
    return jnp.where((n < 0) | (n != jnp.floor(n)), np.nan, found)


def _bessel_i1e(x: Array) -> Array:
    """The power series, or the asymptotic one, both nested so that no term overflows."""
    size = abs(x)
    near = far = jnp.ones_like(x)
    for k in range(36, 0, -1):
        near = 1 + near * (size * size) * (0.25 / (k * (k + 1)))
    for k in range(20, 0, -1):
        far = 1 + far * (1 / size) * (((2 * k - 1) ** 2 - 4) / (8 * k))
    asymptotic = jnp.sign(x) * far / jnp.sqrt(size) / math.sqrt(2 * math.pi)
    return jnp.where(size < 20, x / 2 * near * jnp.exp(-size), asymptotic)


def _exp2m1(x: Array) -> Array:
    return jnp.where(abs(x) < 1, jnp.expm1(x * math.log(2)), lax.exp2(x) - 1)


COMPOSITES: dict[str, Callable[..., Array]] = {
    "lgamma": _lgamma,
    "digamma": _digamma,
    "polygamma": _polygamma,
    "zeta": _zeta,
    "bessel_i1e": _bessel_i1e,
    "sinpi": _sinpi,
    "cospi": _cospi,
    "tanpi": lambda x: _sinpi(x) / _cospi(x),
    "asinpi": lambda x: lax.asin(x) / math.pi,
    "acospi": lambda x: lax.acos(x) / math.pi,
    "atanpi": lambda x: lax.atan(x) / math.pi,
    "atan2pi": lambda y, x: lax.atan2(y, x) / math.pi,
    "exp2m1": _exp2m1,
    "log2p1": lambda x: lax.log1p(x) / math.log(2),
}
