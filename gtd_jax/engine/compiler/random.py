"""JAX's default random numbers. A key is its two words in one uint64."""

import math

import jax
import numpy as np

from gtd_jax.engine.compiler import scalars
from gtd_jax.engine.compiler.arrays import DEAR, LazyArray, Type, converted, iota, pointwise, spread
from gtd_jax.engine.compiler.scalars import add, convert, either, like, shift, xor
from gtd_jax.engine.compiler.shapes import Rules
from gtd_jax.engine.compiler.terms import (
    BOOL,
    ZERO,
    Affine,
    Index,
    Shape,
    Term,
    Unsupported,
    combined,
    constant,
    row_major,
)

WORD = np.dtype(np.uint32)
KEY = np.dtype(np.uint64)
_HASH = 8 * DEAR


def _words(key: Term) -> tuple[Term, Term]:
    return convert(shift("lshr", key, 32), WORD), convert(key, WORD)


def _joined(high: Term, low: Term) -> Term:
    return either(shift("shl", convert(high, KEY), 32), convert(low, KEY))


def _threefry(key: Term, counter: Term, high: Term | None = None) -> tuple[Term, Term]:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011). `high` is the counter's first word."""
    keys = [*_words(key), xor(xor(*_words(key)), 0x1BD11BDA)]
    a = keys[0] if high is None else add(high, keys[0])
    b = add(convert(counter, WORD), keys[1])
    for group in range(1, 6):
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = add(a, b)
            b = xor(scalars.intrinsic("fshl", b, b, like(b, rotation)), a)
        a, b = add(a, keys[group % 3]), add(b, add(keys[(group + 1) % 3], group))
    return a, b


def _hashed(key: Term, counter: Term) -> Term:
    return _joined(*_threefry(key, counter))


def _counters(out: Type, shape: Shape) -> LazyArray:
    """The number of each entry within the last axes, which have this shape."""
    if not jax.threefry_partitionable.value or math.prod(shape) >= 2**32:
        raise Unsupported("random numbers without jax_threefry_partitionable, or 2³² at once")

    def element(index: Index) -> Term:
        return convert(combined(zip(row_major(shape), index, strict=True)).as_term(), WORD)

    rank = len(out.shape)
    return spread(
        LazyArray(shape, WORD, element=element), out.shape, range(rank - len(shape), rank)
    )


def _split(out: Type, key: LazyArray, *, shape: Shape) -> LazyArray:
    return pointwise(Type(out.shape, KEY), _hashed, key, _counters(out, shape), cost=_HASH)


def _bits(out: Type, key: LazyArray, *, shape: Shape, bit_width: int) -> LazyArray:
    if bit_width == 64:
        return _split(out, key, shape=shape)
    words = Type(out.shape, WORD)
    counters = _counters(out, shape)
    mixed = pointwise(words, lambda *pair: xor(*_threefry(*pair)), key, counters, cost=_HASH)
    return converted(mixed, out.dtype)


def _hashed_words(out: Type, *words: LazyArray) -> list[LazyArray]:
    """Of a key's two words and a counter's."""

    def both(first: Term, second: Term, high: Term, low: Term) -> Term:
        return _joined(*_threefry(_joined(first, second), low, high))

    hashed = pointwise(Type(out.shape, KEY), both, *words, cost=_HASH)
    return [pointwise(out, lambda key: _words(key)[0], hashed), converted(hashed, WORD)]


def _wrap(out: Type, x: LazyArray, *, impl: object) -> LazyArray:
    return LazyArray(*out, (x,), lambda at: _joined(x[[*at, ZERO]], x[[*at, Affine(1)]]), 1)


def _unwrap(out: Type, key: LazyArray) -> LazyArray:
    def word(key: Term, place: Term) -> Term:
        return scalars.select(convert(place, BOOL), *_words(key))

    return pointwise(out, word, key, iota(out, len(key.shape)))


def _seed(out: Type, seed: LazyArray, *, impl: object) -> LazyArray:
    if seed.dtype.itemsize == 8:
        return converted(seed, KEY)
    return pointwise(out, lambda entry: _joined(constant(0, WORD), convert(entry, WORD)), seed)


RULES: Rules = {
    "threefry2x32": _hashed_words,
    "random_wrap": _wrap,
    "random_unwrap": _unwrap,
    "random_seed": _seed,
    "random_split": _split,
    "random_bits": _bits,
    "random_fold_in": lambda out, key, data: pointwise(out, _hashed, key, data, cost=_HASH),
}
