"""Makes those of XLA's algebraic simplifications that change a result by more than rounding.

JAX gives 0 for `False * nan`, and `x / 10` as a product, whose floor may differ. Some releases give
a finite `exp(a) / exp(b)` for large a and b. All of that comes from XLA, where it sees the pattern:
a `vmap` can hide one, and native code never meets XLA. So a sweep makes these changes itself.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gtd_jax.tracing.jaxprs import callee, evaluate, rewritten, shape_of
from gtd_jax.tracing.types import Array
from gtd_jax.tracing.xla_algebra import simplifies

_MOVING = {  # these change no number
    *("broadcast_in_dim", "reshape", "squeeze", "transpose"),
    *("stop_gradient", "copy", "convert_element_type"),
}


def simplified(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same function of the same arguments."""

    def function(*arguments: Array) -> list[Array]:
        return rewritten(closed, _Simplifier().apply, *arguments)

    return jax.make_jaxpr(jax.jit(function))(*closed.in_avals)


class _Origin(NamedTuple):
    """How a traced array was made. It holds that `array`, so that no other one gets its id."""

    array: Array
    primitive: str
    operands: Sequence[Array]
    constant: bool


class _Simplifier:
    """Each rule gives the new result of an operation on floats, or None."""

    def __init__(self) -> None:
        self._origins: dict[int, _Origin] = {}
        self._rules: dict[str, Callable[..., Array | None]] = {
            "add": self._add,
            "sub": self._subtract,
            "mul": self._multiply,
            "div": self._divide,
            "log": self._log,
            "pow": self._power,
            "sqrt": self._sqrt,
        }

    def apply(self, equation: JaxprEqn, inputs: Sequence[Array]) -> list[Array] | None:
        name = equation.primitive.name
        inner = callee(equation)
        if inner is not None and name != "custom_vmap_call":  # no derivative is taken any more
            return rewritten(inner, self.apply, *inputs)
        if inner is not None or name in ("cond", "scan", "while") or len(equation.outvars) != 1:
            return None
        out = shape_of(equation.outvars[0])
        new = None
        if name in self._rules and all(map(_is_float, inputs)):
            new = self._rules[name](*inputs)
        elif name == "dot_general" and all(map(_is_float, inputs)):
            new = self._masked_sum(inputs[0], inputs[1], equation.params["dimension_numbers"])
        if new is not None and (np.shape(new), _dtype(new)) == (out.shape, out.dtype):
            return [new]
        (result,) = evaluate(equation, inputs)
        if name == "square" or (name == "integer_pow" and equation.params["y"] == 2):
            return [self._noted(result, "mul", *inputs, *inputs)]
        return [self._noted(result, name, *inputs)]

    def _noted(self, array: Array, primitive: str, *operands: Array) -> Array:
        if not any(array is operand for operand in operands):
            constant = all(map(self._is_constant, operands))
            self._origins[id(array)] = _Origin(array, primitive, operands, constant)
        return array

    def _made(self, operation: Callable[..., Array], *operands: Array) -> Array:
        """By one of lax's operations, with its rule applied in turn."""
        rule = self._rules.get(name := operation.__name__)
        new = rule(*operands) if rule else None
        return self._noted(operation(*operands), name, *operands) if new is None else new

    def _is_constant(self, x: Array) -> bool:
        origin = self._origins.get(id(x))
        return origin.constant if origin else not isinstance(x, jax.core.Tracer)

    def _operands(self, x: Array, inner: str, outer: str) -> Sequence[Array]:
        """Of the operation that made it, if that is `inner` and XLA merges that into `outer`."""
        origin = self._origins.get(id(x))
        merged = origin and origin.primitive == inner and simplifies(outer, inner)
        return origin.operands if origin and merged else ()

    def _exponents(self, a: Array, b: Array, outer: str) -> Sequence[Array]:
        """Of two exponentials of one shape, if XLA merges them into `outer`."""
        first, second = (self._operands(x, "exp", outer) for x in (a, b))
        return (*first, *second) if first and second and np.shape(a) == np.shape(b) else ()

    def _is_flag(self, x: Array) -> bool:
        """Whether it is an array of booleans as floats, with no entry repeated."""
        if _dtype(x) == np.bool_:
            return not self._is_constant(x)
        origin = self._origins.get(id(x))
        if not origin or origin.primitive not in _MOVING or not _is_float(x):
            return False
        return np.size(origin.operands[0]) == np.size(x) and self._is_flag(origin.operands[0])

    def _folded(self, operation: Callable[..., Array], a: Array, b: Array) -> Array | None:
        """(x ∘ c) ∘ d is x ∘ (c ∘ d), for constants c and d in any order."""
        name = operation.__name__
        for inner, last in (a, b), (b, a):
            candidate = self._is_constant(last) and not self._is_constant(inner)
            if candidate and (operands := self._operands(inner, name, name)):
                x, first = sorted(operands, key=self._is_constant)
                if self._is_constant(first):
                    return self._made(operation, x, self._made(operation, first, last))
        return None

    def _add(self, a: Array, b: Array) -> Array | None:
        for x, other in (a, b), (b, a):
            if _is_number(other, 0):
                return x
            if self._is_constant(other) and not self._is_constant(x):
                minuend, subtrahend = self._operands(x, "sub", "add") or (x, x)
                if self._is_constant(minuend):
                    return self._made(lax.sub, self._made(lax.add, minuend, other), subtrahend)
        return self._folded(lax.add, a, b)

    def _subtract(self, a: Array, b: Array) -> Array | None:
        if self._is_constant(b) and not self._is_constant(a):
            return self._made(lax.add, a, self._made(lax.neg, b))
        return None

    def _multiply(self, a: Array, b: Array) -> Array | None:
        for x, other in (a, b), (b, a):
            if _is_number(other, 1):
                return x
            if self._is_flag(x) and np.size(x) >= np.size(other) and np.ndim(x) >= np.ndim(other):
                return jnp.where(x != 0, other, 0).astype(_dtype(x))
        if exponents := self._exponents(a, b, "mul"):
            return self._made(lax.exp, exponents[0] + exponents[1])
        return self._folded(lax.mul, a, b)

    def _divide(self, a: Array, b: Array) -> Array | None:
        if self._is_constant(b) and not self._is_constant(a):
            return self._made(lax.mul, a, self._noted(jnp.reciprocal(b), "div", b))
        if exponents := self._exponents(a, b, "div"):
            return self._made(lax.exp, exponents[0] - exponents[1])
        return None

    def _log(self, x: Array) -> Array | None:
        if exponent := self._operands(x, "exp", "log"):
            return exponent[0]
        if power := self._operands(x, "pow", "log"):
            return jnp.where(power[1] == 0, 0, power[1] * jnp.log(jnp.abs(power[0])))
        return None

    def _power(self, x: Array, y: Array) -> Array | None:
        exponent = self._operands(x, "exp", "pow")
        return self._made(lax.exp, exponent[0] * y) if exponent else None

    def _sqrt(self, x: Array) -> Array | None:
        factors = self._operands(x, "mul", "sqrt")
        return jnp.abs(factors[0]) if factors and factors[0] is factors[1] else None

    def _masked_sum(
        self, a: Array, b: Array, numbers: Sequence[Sequence[Sequence[int]]]
    ) -> Array | None:
        """A product in which each entry meets just one other is an elementwise one to XLA."""
        summed, batched = numbers
        orders = [[*kept, *gone] for kept, gone in zip(batched, summed, strict=True)]
        paired = [len(order) for order in orders] == [np.ndim(a), np.ndim(b)]
        masked = paired and (self._is_flag(a) or self._is_flag(b))
        if not (masked and simplifies("dot_general", "flag")):
            return None
        flags, values = (jnp.transpose(x, order) for x, order in zip((a, b), orders, strict=True))
        if not self._is_flag(a):
            flags, values = values, flags
        return jnp.where(flags != 0, values, 0).sum(range(len(batched[0]), np.ndim(a)))


def _dtype(x: Array) -> np.dtype:
    return jax.typeof(x).dtype


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(_dtype(x), jnp.floating)


def _is_number(x: Array, value: int) -> bool:
    return not isinstance(x, jax.core.Tracer) and not np.ndim(x) and bool(np.asarray(x) == value)
