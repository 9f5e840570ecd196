"""exp, log, sin and their relatives as polynomials, which unlike libm's work on whole vectors."""

import decimal
import functools
import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, chebyshev

from gtd_jax.engine.compiler.scalars import (
    absolute,
    add,
    bitcast,
    clamp,
    convert,
    div,
    eq,
    ge,
    gt,
    intrinsic,
    like,
    lt,
    minimum,
    mul,
    neg,
    reciprocal,
    shift,
    sub,
    where,
    xor,
)
from gtd_jax.engine.compiler.terms import INT32, Term, Unsupported, term

_LN_2 = decimal.Decimal("0.6931471805599453094172321214581765680755001343602552541")
_PI = decimal.Decimal("3.1415926535897932384626433832795028841971693993751058210")
_LARGEST_ANGLE = 1e5  # beyond it, three parts of π are too few


def libm(name: str, *args: Term) -> Term:
    """A call of the target's mathematical library for each entry."""
    if any(arg.dtype.kind != "f" or arg.dtype != args[0].dtype for arg in args):
        raise Unsupported(f"{name} of {[str(arg.dtype) for arg in args]}")
    return term("libm", args[0].dtype, *args, data=name)


def _fma(a: Term, b: Term | float, c: Term | float) -> Term:
    return intrinsic("fma", a, like(a, b), like(a, c))


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """With the constant first."""
    total = like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = _fma(total, x, coefficient)
    return total


def _by_precision(x: Term, single: int, double: int) -> int:
    return single if x.dtype.itemsize == 4 else double


def _nearest_whole(x: Term, factor: float, plus: float = 0.0) -> tuple[Term, Term]:
    """x · factor + plus, rounded, as a float and as an integer.

    A large constant pushes the fraction out of the digits, and leaves the integer in the last ones.
    """
    large = like(x, 1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    integers = f"i{x.dtype.itemsize}"
    shifted = add(_fma(x, factor, plus), large) if plus else _fma(x, factor, large)
    return sub(shifted, large), sub(bitcast(shifted, integers), bitcast(large, integers))


def _less_multiples(x: Term, count: Term, period: decimal.Decimal, parts: int) -> Term:
    """x − count · period, with more digits of the period than one float has."""
    for _ in range(parts):
        part = float(x.dtype.type(float(period)))
        x = _fma(count, -part, x)
        period = decimal.Context(60).subtract(period, decimal.Decimal(part))
    return x


def _exp_parts(x: Term) -> tuple[Term, Term, Term]:
    """p, a and b with exp(x) = (1 + p)ab. One power of two cannot reach the range's ends."""
    kind = np.finfo(x.dtype)
    x = clamp(-1.2 * math.log(kind.max), x, 1.1 * math.log(kind.max))  # below every denormal
    count, exponent = _nearest_whole(x, 1 / math.log(2))
    r = _less_multiples(x, count, _LN_2, 2)
    half = shift("ashr", exponent, 1)
    series = [1 / math.factorial(n) for n in range(2, _by_precision(x, 8, 14))]
    a, b = (
        bitcast(shift("shl", add(part, kind.maxexp - 1), int(kind.nmant)), x.dtype)
        for part in (half, sub(exponent, half))
    )
    return _fma(mul(r, r), _polynomial(r, series), r), a, b


def exp(x: Term) -> Term:
    p, a, b = _exp_parts(x)
    return mul(_fma(p, a, a), b)


def expm1(x: Term) -> Term:
    p, a, b = _exp_parts(x)
    scale = mul(a, b)
    return where(gt(x, 40), exp(x), _fma(p, scale, sub(scale, 1)))


def tanh(x: Term) -> Term:
    p, a, b = _exp_parts(mul(minimum(absolute(x), 20), 2))
    grown = _fma(p, scale := mul(a, b), sub(scale, 1))
    return intrinsic("copysign", div(grown, add(grown, 2)), x)


def log(x: Term) -> Term:
    """With x = 2ᵏm and m between √½ and √2, log m is 2 artanh((m − 1) / (m + 1))."""
    integers = f"i{x.dtype.itemsize}"
    digits = int(np.finfo(x.dtype).nmant)
    bits = bitcast(x, integers)
    k = shift("ashr", sub(bits, bitcast(like(x, math.sqrt(0.5)), integers)), digits)
    f = sub(bitcast(sub(bits, shift("shl", k, digits)), x.dtype), 1)
    s = div(f, add(f, 2))
    series = _polynomial(mul(s, s), [2 / n for n in range(3, _by_precision(x, 11, 23), 2)])
    of_mantissa = _fma(s, _fma(mul(s, s), series, neg(f)), f)  # since 2s = f − sf
    found = _fma(convert(convert(k, INT32), x.dtype), math.log(2), of_mantissa)
    tiny = np.finfo(x.dtype).tiny  # below it counts as 0, also on a GPU that keeps such numbers
    edge = where(gt(x, -tiny), like(x, -np.inf), np.nan)
    return where(ge(x, tiny), where(eq(x, np.inf), x, found), edge)


def log1p(x: Term) -> Term:
    """The factor makes up for the rounding of 1 + x."""
    whole = add(x, 1)
    corrected = mul(log(whole), div(x, sub(whole, 1)))
    return where(eq(whole, 1), x, where(eq(x, np.inf), x, corrected))


def _wave(name: str, x: Term) -> Term:
    """Either is ± the sine of the distance to its nearest zero."""
    phase = 0.5 if name == "cos" else 0.0
    count, parity = _nearest_whole(x, 1 / math.pi, phase)
    r = _less_multiples(x, sub(count, phase), _PI, 3)
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, _by_precision(x, 7, 11))]
    sine = _fma(mul(r, mul(r, r)), _polynomial(mul(r, r), series), r)
    sign = shift("shl", parity, 8 * x.dtype.itemsize - 1)
    found = bitcast(xor(bitcast(sine, sign.dtype), sign), x.dtype)
    return term("libm if", x.dtype, gt(absolute(x), _LARGEST_ANGLE), x, found, data=name)


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of a near-best polynomial, in a variable that runs from −1 to 1."""
    fitted = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return chebyshev.cheb2poly(fitted.coef).tolist()


def _fitted(
    x: Term, function: Callable[[float], float], low: float, high: float, degree: int
) -> Term:
    unit = _fma(x, 2 / (high - low), -(high + low) / (high - low))
    return _polynomial(unit, _fit(function, low, high, degree))


def _erfc_factor(t: float) -> float:
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x) / t


def erfc(x: Term) -> Term:
    """What is left after exp(−x²) is smooth in t = 2 / (2 + x)."""
    if x.dtype.itemsize == 8:
        return libm("erfc", x)
    size = minimum(absolute(x), 10)
    t = div(like(x, 2), add(size, 2))
    square = _fma(size, size, 0)
    bell = mul(exp(neg(square)), sub(like(x, 1), _fma(size, size, neg(square))))
    tail = mul(mul(bell, t), _fitted(t, _erfc_factor, 1 / 6, 1, 10))
    return where(lt(x, 0), sub(like(x, 2), tail), tail)


def erf(x: Term) -> Term:
    if x.dtype.itemsize == 8:
        return libm("erf", x)
    series = [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(7)
    ]
    return where(
        lt(absolute(x), 0.5), mul(x, _polynomial(mul(x, x), series)), sub(like(x, 1), erfc(x))
    )


def _inverse_over_x(w: float) -> float:
    """erfinv(x) / x at w = −log(1 − x²), in which it is smooth (Giles 2010)."""
    x = math.sqrt(-math.expm1(-w))
    return -statistics.NormalDist().inv_cdf(math.exp(-w) / (1 + x) / 2) / math.sqrt(2) / x


def _inverse_in_the_tail(root: float) -> float:
    return _inverse_over_x(root * root)


def erf_inv(x: Term) -> Term:
    w = neg(log1p(neg(_fma(x, x, 0))))
    centre = _fitted(w, _inverse_over_x, 0, 5, _by_precision(x, 9, 24))
    end, degree = (4.1, 9) if x.dtype.itemsize == 4 else (6.1, 30)
    tail = _fitted(intrinsic("sqrt", w), _inverse_in_the_tail, math.sqrt(5), end, degree)
    return mul(x, where(eq(absolute(x), 1), like(x, np.inf), where(ge(w, 5), tail, centre)))


_FROM_LIBM = "tan asin acos atan atan2 sinh cosh asinh acosh atanh cbrt exp2 log2 nextafter"
FUNCTIONS: dict[str, Callable[..., Term]] = {
    **{name: functools.partial(libm, name) for name in _FROM_LIBM.split()},
    **{
        function.__name__: function
        for function in (exp, expm1, tanh, log, log1p, erf, erfc, erf_inv)
    },
    **{name: functools.partial(_wave, name) for name in ("sin", "cos")},
    "logistic": lambda x: reciprocal(add(exp(neg(x)), 1)),
    "pow": lambda x, y: libm("pow", x, convert(y, x.dtype)),
}
