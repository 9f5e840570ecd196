"""Arithmetic, comparisons and conversions on terms, with XLA's answers in the corner cases."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from gtd_jax.engine.compiler.terms import BOOL, Number, Term, Unsupported, constant, number, term

Binary: TypeAlias = Callable[[Term, Term | float], Term]


def like(x: Term, value: Term | Number) -> Term:
    """A number as a term of the dtype of `x`."""
    return value if isinstance(value, Term) else constant(value, x.dtype)


def instruction(
    floats: str, signed: str = "", unsigned: str = "", result: np.dtype | None = None
) -> Binary:
    """From LLVM's name for each kind of dtype."""

    def apply(a: Term, b: Term | float) -> Term:
        op = {"f": floats, "i": signed}.get(a.dtype.kind, unsigned or signed)
        b = like(a, b)
        if not op or a.dtype != b.dtype:
            raise Unsupported(f"{floats or signed} of {a.dtype} and {b.dtype}")
        return term(op, result or a.dtype, a, b)

    return apply


# `contract` allows fused multiply-adds. `reassoc` would undo compensated sums, so it is never set.
add, sub, mul = (instruction(f"f{op} contract", op) for op in ("add", "sub", "mul"))
accumulate = instruction("fadd contract nsz", "add")  # a sum need not begin by adding to 0
both, either, xor = (instruction("", op) for op in ("and", "or", "xor"))
eq = instruction("fcmp oeq", "icmp eq", result=BOOL)
ne = instruction("fcmp une", "icmp ne", result=BOOL)
lt, le, gt, ge = (
    instruction(f"fcmp o{op}", f"icmp s{op}", f"icmp u{op}", BOOL)
    for op in ("lt", "le", "gt", "ge")
)


def where(flag: Term, yes: Term, no: Term | float) -> Term:
    return term("select", yes.dtype, flag, yes, like(yes, no))


def intrinsic(name: str, *args: Term) -> Term:
    if any(arg.dtype != args[0].dtype for arg in args):
        raise Unsupported(f"{name} of {[str(arg.dtype) for arg in args]}")
    return term("intrinsic", args[0].dtype, *args, data=name)


def bitcast(x: Term, dtype: np.dtype | str) -> Term:
    return term("bitcast", np.dtype(dtype), x)


def _extreme(beats: Binary, a: Term, b: Term | float) -> Term:
    """NaN wins, on either side."""
    a, b = (like(a, b), a) if like(a, b).op == "constant" else (a, like(a, b))
    chosen = where(beats(a, b), a, b)
    never_nan = a.dtype.kind != "f" or (a.op == "constant" and not math.isnan(number(a)))
    return chosen if never_nan else where(ne(a, a), a, chosen)


maximum = functools.partial(_extreme, gt)
minimum = functools.partial(_extreme, lt)


def clamp(low: Term | float, x: Term, high: Term | float) -> Term:
    return minimum(maximum(x, low), high)


def convert(x: Term, dtype: np.dtype) -> Term:
    old = x.dtype.kind
    new = dtype.kind
    wider = dtype.itemsize > x.dtype.itemsize
    if x.dtype == dtype:
        return x
    if new == "b":
        return ne(x, 0)
    if new == "f":
        floats = "fpext" if wider else "fptrunc"
        return term({"f": floats, "i": "sitofp"}.get(old, "uitofp"), dtype, x)
    if old == "f":  # it saturates, and NaN becomes 0
        limits = np.iinfo(dtype)
        whole = term("fptosi" if new == "i" else "fptoui", dtype, maximum(x, float(limits.min)))
        whole = where(ge(x, float(limits.max + 1)), constant(limits.max, dtype), whole)
        return where(eq(x, x), whole, 0)
    if wider or old == "b":
        return term("sext" if old == "i" else "zext", dtype, x)
    return term("bitcast" if dtype.itemsize == x.dtype.itemsize else "trunc", dtype, x)


def _all_ones(x: Term) -> Term:
    return like(x, ~np.zeros((), x.dtype))


def _divide(kind: str, a: Term, b: Term | float) -> Term:
    """A CPU would trap on an integer division by 0, and on the one that overflows."""
    apply = instruction(f"f{kind}", f"s{kind}", f"u{kind}")
    b = like(a, b)
    if a.dtype.kind == "f":
        return apply(a, b)
    by_zero = traps = eq(b, 0)
    if a.dtype.kind == "i":
        traps = either(by_zero, both(eq(a, np.iinfo(a.dtype).min), eq(b, -1)))
    quotient = apply(a, where(traps, like(b, 1), b))
    return where(by_zero, a if kind == "rem" else _all_ones(a), quotient)


div = functools.partial(_divide, "div")
rem = functools.partial(_divide, "rem")


def shift(op: str, a: Term, by: Term | int) -> Term:
    """By all of its bits or more, nothing is left but the sign."""
    last = like(a, 8 * a.dtype.itemsize - 1)
    if isinstance(by, int):
        return term(op, a.dtype, a, like(a, by))
    beyond = term(op, a.dtype, a, last) if op == "ashr" else like(a, 0)
    return where(term("icmp ugt", BOOL, by, last), beyond, term(op, a.dtype, a, by))


def neg(x: Term) -> Term:
    return term("fneg", x.dtype, x) if x.dtype.kind == "f" else sub(like(x, 0), x)


def absolute(x: Term) -> Term:
    return intrinsic("fabs", x) if x.dtype.kind == "f" else maximum(x, neg(x))


def reciprocal(x: Term) -> Term:
    return div(like(x, 1), x)


def _sign(x: Term) -> Term:
    below = x if x.dtype.kind == "u" else where(lt(x, 0), like(x, -1), x)
    return where(gt(x, 0), like(x, 1), below)


def integer_pow(x: Term, y: int) -> Term:
    if y < 2:
        return reciprocal(integer_pow(x, -y)) if y < 0 else x if y else like(x, 1)
    even = integer_pow(mul(x, x), y // 2)
    return mul(x, even) if y % 2 else even


def reduce_precision(x: Term, exponent_bits: int, mantissa_bits: int) -> Term:
    kind = np.finfo(x.dtype)
    bits = bitcast(x, f"u{x.dtype.itemsize}")
    if (cut := int(kind.nmant - mantissa_bits)) > 0:
        odd = both(shift("lshr", bits, cut), 1)
        dropped = like(bits, 2**cut - 1)
        bits = both(add(add(bits, odd), 2 ** (cut - 1) - 1), xor(dropped, _all_ones(bits)))
    rounded = bitcast(bits, x.dtype)
    if exponent_bits < kind.nexp:
        size = absolute(rounded)
        size = where(lt(size, 2.0 ** (2 - 2 ** (exponent_bits - 1))), like(x, 0), size)
        size = where(ge(size, 2.0 ** (2 ** (exponent_bits - 1))), like(x, np.inf), size)
        rounded = intrinsic("copysign", size, x)
    return where(ne(x, x), x, rounded)


def _leading_zeros(x: Term) -> Term:
    """They are the zeros that are left once the highest one has been copied to all below it."""
    for power in range((8 * x.dtype.itemsize).bit_length() - 1):
        x = either(x, shift("lshr", x, 2**power))
    return intrinsic("ctpop", xor(x, _all_ones(x)))


def _high_product(a: Term, b: Term) -> Term:
    if a.dtype.itemsize == 8:
        raise Unsupported(f"mulhi of {a.dtype}")
    wide = np.dtype(f"{a.dtype.kind}{2 * a.dtype.itemsize}")
    product = mul(convert(a, wide), convert(b, wide))
    return convert(shift("lshr", product, 8 * a.dtype.itemsize), a.dtype)


def select(which: Term, *cases: Term) -> Term:
    if which.dtype == BOOL:
        return where(which, cases[-1], cases[0])
    chosen = cases[0]
    for place, case in enumerate(cases[1:], 1):
        chosen = where(ge(which, place), case, chosen)
    return chosen


# By the name of their primitive.
CHEAP: dict[str, Callable[..., Term]] = {
    **{"add": add, "add_any": add, "sub": sub, "mul": mul, "neg": neg, "abs": absolute},
    **{"and": both, "or": either, "xor": xor, "not": lambda x: xor(x, _all_ones(x))},
    **{"eq": eq, "ne": ne, "lt": lt, "le": le, "gt": gt, "ge": ge},
    **{"max": maximum, "min": minimum, "clamp": clamp, "sign": _sign},
    **{name: functools.partial(intrinsic, name) for name in ("floor", "ceil")},
    "population_count": functools.partial(intrinsic, "ctpop"),
    **dict.fromkeys(["fma", "fmuladd"], functools.partial(intrinsic, "fma")),
    **{"clz": _leading_zeros, "mulhi": _high_product},
    "is_finite": lambda x: lt(absolute(x), np.inf),
    "square": lambda x: mul(x, x),
    "one_minus_square": lambda x: mul(add(x, 1), sub(like(x, 1), x)),
    "shift_left": functools.partial(shift, "shl"),
    "shift_right_logical": functools.partial(shift, "lshr"),
    "shift_right_arithmetic": functools.partial(shift, "ashr"),
}
COSTLY: dict[str, Callable[..., Term]] = {
    **{"div": div, "rem": rem},
    "sqrt": functools.partial(intrinsic, "sqrt"),
    "rsqrt": lambda x: reciprocal(intrinsic("sqrt", x)),
}
