"""Primitives that work entry by entry."""

import functools
from collections.abc import Callable

import numpy as np

from gtd_jax.engine.compiler import functions, scalars
from gtd_jax.engine.compiler.arrays import DEAR, LazyArray, Type, converted, iota, pointwise, spread
from gtd_jax.engine.compiler.shapes import Rules
from gtd_jax.engine.compiler.terms import BOOL, Affine, Index, Term, Unsupported

_FEW = 8  # entries


def _rule(function: Callable[..., Term], cost: int) -> Callable[..., LazyArray]:
    def apply(out: Type, *operands: LazyArray) -> LazyArray:
        return pointwise(out, function, *operands, cost=cost)

    return apply


def _mul(out: Type, a: LazyArray, b: LazyArray) -> LazyArray:
    for factor, other in (a, b), (b, a):
        if factor.uniform == 1 and other.type == out:  # as an importance ratio often is
            return other
    return pointwise(out, scalars.mul, a, b)


def _select(out: Type, which: LazyArray, *cases: LazyArray) -> LazyArray:
    if which.uniform is not None and which.dtype == BOOL:
        return cases[-1] if which.uniform else cases[0]
    return pointwise(out, scalars.select, spread(which, out.shape, range(len(which.shape))), *cases)


def _wave(name: str, out: Type, x: LazyArray) -> LazyArray:
    """An environment's few angles go through libm as in XLA, so its episodes are those of XLA."""
    few = functools.partial(functions.libm, name)
    return pointwise(out, few if x.size < _FEW else functions.FUNCTIONS[name], x, cost=4 * DEAR)


def _bitcast(out: Type, x: LazyArray, *, new_dtype: object) -> LazyArray:
    """The narrower dtype has one more axis, along which the lowest bits come first."""
    if BOOL in (x.dtype, out.dtype):
        raise Unsupported(f"a bitcast from {x.dtype} to {out.dtype}")
    old, new = (np.dtype(f"u{dtype.itemsize}") for dtype in (x.dtype, out.dtype))

    def part(whole: Term, place: Term) -> Term:
        bits = scalars.shift(
            "lshr", scalars.bitcast(whole, old), scalars.mul(place, 8 * new.itemsize)
        )
        return scalars.bitcast(scalars.convert(bits, new), out.dtype)

    def joined(index: Index) -> Term:
        parts = [scalars.bitcast(x[[*index, Affine(k)]], old) for k in range(x.shape[-1])]
        placed = [
            scalars.shift("shl", scalars.convert(bits, new), 8 * old.itemsize * k)
            for k, bits in enumerate(parts)
        ]
        return scalars.bitcast(functools.reduce(scalars.either, placed), out.dtype)

    if old.itemsize > new.itemsize:
        return pointwise(out, part, x, iota(Type(out.shape, old), len(x.shape)))
    if old.itemsize < new.itemsize:
        return LazyArray(*out, (x,), joined, DEAR)
    return pointwise(out, lambda entry: scalars.bitcast(entry, out.dtype), x, cost=0)


def _integer_pow(out: Type, x: LazyArray, *, y: int) -> LazyArray:
    cost = 1 if 0 <= y <= 2 else DEAR
    return pointwise(out, functools.partial(scalars.integer_pow, y=y), x, cost=cost)


def _round(out: Type, x: LazyArray, *, rounding_method: int) -> LazyArray:
    name = ("round", "roundeven")[rounding_method]
    return pointwise(out, functools.partial(scalars.intrinsic, name), x)


def _reduce_precision(
    out: Type, x: LazyArray, *, exponent_bits: int, mantissa_bits: int
) -> LazyArray:
    def rounded(entry: Term) -> Term:
        return scalars.reduce_precision(entry, exponent_bits, mantissa_bits)

    return pointwise(out, rounded, x, cost=4)


RULES: Rules = {
    **{name: _rule(function, 1) for name, function in scalars.CHEAP.items()},
    **{name: _rule(function, DEAR) for name, function in scalars.COSTLY.items()},
    **{name: _rule(function, 4 * DEAR) for name, function in functions.FUNCTIONS.items()},
    **{name: functools.partial(_wave, name) for name in ("sin", "cos")},
    "mul": _mul,
    "select_n": _select,
    "convert_element_type": lambda out, x, *, new_dtype: converted(x, out.dtype),
    "bitcast_convert_type": _bitcast,
    "integer_pow": _integer_pow,
    "round": _round,
    "reduce_precision": _reduce_precision,
}
