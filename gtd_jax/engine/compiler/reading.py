"""Turns a jaxpr into lazy arrays. Calls are opened, and what is written twice is made once."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import numpy as np
from jax.core import AbstractValue
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from gtd_jax.engine.compiler import (
    borrowed,
    composites,
    control,
    elementwise,
    higher_order,
    indexing,
    linear_algebra,
    products,
    random,
    reductions,
    scalars,
    shapes,
    special,
)
from gtd_jax.engine.compiler.arrays import TOP, Block, LazyArray, Type, full, pointwise
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.terms import BOOL, INT32, ArrayBuffer, Term, Unsupported, row_major
from gtd_jax.tracing.batching import any_in_batch_p
from gtd_jax.tracing.dependence import of_equation, scan_layout
from gtd_jax.tracing.dtypes import is_key
from gtd_jax.tracing.jaxprs import callee, opened
from gtd_jax.tracing.pruning import pruned

RULES = shapes.RULES | indexing.RULES | reductions.RULES | random.RULES | elementwise.RULES
COMPOSITES: dict[str, Callable[..., object]] = {
    **composites.COMPOSITES,
    **special.COMPOSITES,
    **linear_algebra.COMPOSITES,
    **higher_order.COMPOSITES,
    **borrowed.COMPOSITES,
}
# On one device, these give back their operands whatever their parameters.
_IDENTITIES = {
    *("copy", "stop_gradient", "optimization_barrier", "random_clone", "name", "stage"),
    *("device_put", "sharding_constraint", "reshard", "layout_constraint", "xla_metadata_value"),
}
# Parameters that change no result on one device, and those that are known only at their defaults.
_HINTS = {
    *("sharding", "out_sharding", "weak_type", "precision", "unroll", "linear", "_split_transpose"),
    *("indices_are_sorted", "unique_indices"),
}
_DEFAULTS: dict[str, tuple[object, ...]] = {
    "accuracy": (None, *jax.lax.AccuracyMode),  # a mode, unlike a tolerance, promises no bound
    "out_dtype": (None,),
    "num_streams": (1,),
}
_NAMES = "bool", "float32", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))
_DTYPES = {name: np.dtype(name) for name in _NAMES} | {"key<fry>": random.KEY}


def type_of(aval: AbstractValue | jax.ShapeDtypeStruct) -> Type:
    return Type(tuple(map(int, getattr(aval, "shape", ()))), _dtype(getattr(aval, "dtype", None)))


@functools.cache
def _dtype(dtype: object) -> np.dtype:
    if str(dtype) not in _DTYPES:
        raise Unsupported(f"the dtype {dtype}")
    return _DTYPES[str(dtype)]


def _rules(layout: Layout) -> shapes.Rules:
    return RULES | {
        "dot_general": functools.partial(products.dot, layout),
        "conv_general_dilated": products.convolution,
    }


@functools.lru_cache(maxsize=1024)
def _check_parameters(name: str, rule: Callable[..., object], *given: str) -> None:
    known = inspect.signature(rule).parameters.values()
    keywords = {p.name: p.default is p.empty for p in known if p.kind is p.KEYWORD_ONLY}
    required = {keyword for keyword, needed in keywords.items() if needed}
    if strange := (set(given) - keywords.keys()) | (required - set(given)):
        raise Unsupported(f"{name} with or without the parameter {min(strange)}")


class Reader:
    """Reads jaxprs for one layout."""

    def __init__(self, layout: Layout) -> None:
        self.lanes = layout.lanes
        self._rules = _rules(layout)
        self._made: dict[Hashable, Sequence[LazyArray]] = {}

    def read(
        self, closed: ClosedJaxpr, inputs: Sequence[LazyArray], block: Block = TOP
    ) -> list[LazyArray]:
        """The outputs of a jaxpr. What they do not depend on is never looked at."""
        return self._read(pruned(closed), inputs, block)

    def _read(
        self, closed: Jaxpr | ClosedJaxpr, inputs: Sequence[LazyArray], block: Block
    ) -> list[LazyArray]:
        jaxpr, constants = opened(closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        values = dict(zip(jaxpr.constvars, constants, strict=True))

        def find(var: Var | Literal) -> LazyArray:
            if isinstance(var, Literal):
                return self._constant(var.aval, var.val)
            if var not in known:
                known[var] = self._constant(var.aval, values[var])
            return known[var]

        for equation in products.with_transposes_folded(jaxpr):
            outs = [type_of(var.aval) for var in equation.outvars]
            outputs = self._apply(equation, outs, [find(var) for var in equation.invars], block)
            if [output.type for output in outputs] != outs:
                raise Unsupported(f"{equation.primitive.name} with the results {outs}")
            known.update(zip(equation.outvars, outputs, strict=True))
        return [find(var) for var in jaxpr.outvars]

    def _constant(self, aval: AbstractValue, value: ArrayLike) -> LazyArray:
        out = type_of(aval)
        if is_key(value):
            words = np.asarray(jax.random.key_data(value), np.uint64)
            value = words[..., 0] << np.uint64(32) | words[..., 1]
        values = np.array(value, out.dtype).ravel()
        if (key := (out, values.tobytes())) not in self._made:
            shape = (1, *out.shape)
            table = LazyArray(
                *out, buffer=ArrayBuffer(shape, out.dtype, row_major(shape), values=values)
            )
            self._made[key] = [
                table if values.size > 1 else full(out, values[0] if values.size else 0)
            ]
        return self._made[key][0]

    def _apply(
        self, equation: JaxprEqn, outs: list[Type], inputs: list[LazyArray], block: Block
    ) -> Sequence[LazyArray]:
        name = equation.primitive.name
        if (inner := callee(equation)) is not None:
            return self._read(inner, inputs, block)
        if name in _IDENTITIES:
            return inputs
        if equation.primitive is any_in_batch_p:
            return [control.in_any_lane(inputs[0], self.lanes)]
        params = {
            key: value
            for key, value in equation.params.items()
            if key not in _HINTS and value not in _DEFAULTS.get(key, ())
        }
        if method := _CONTROL.get(name):
            _check_parameters(name, method, *params)
            return method(self, equation, outs, inputs, block, **params)
        if equation.effects:
            raise Unsupported(f"the primitive {name}")
        if not (rule := self._rules.get(name) or COMPOSITES.get(name)):
            lowering = borrowed.lowering_of(equation.primitive)
            return self._traced(lowering, equation, equation.params, inputs, block)
        _check_parameters(name, rule, *params)
        if not any(np.prod(out.shape) if out.shape else 1 for out in outs):
            return [full(out, 0) for out in outs]
        if name in COMPOSITES:
            return self._traced(rule, equation, params, inputs, block)
        if name == "scatter" and params["update_jaxpr"]:
            update = ClosedJaxpr(params["update_jaxpr"], params["update_consts"])
            params |= {
                "update_jaxpr": functools.partial(self._on_terms, update),
                "update_consts": (),
            }
        if (key := (name, *params.items(), *outs, *inputs)) not in self._made:
            made = self._rules[name](outs[0], *inputs, **params)
            self._made[key] = made if isinstance(made, list) else [made]
        return self._made[key]

    def _traced(
        self,
        function: Callable[..., object],
        equation: JaxprEqn,
        params: Mapping[str, object],
        inputs: Sequence[LazyArray],
        block: Block,
    ) -> list[LazyArray]:
        """Reads a JAX function of an equation's operands in its place."""
        avals = [var.aval for var in equation.invars]
        # The user's settings are meant for the user's code.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            closed = jax.make_jaxpr(functools.partial(function, **params))(*avals)
        return self.read(closed, inputs, block)

    def _on_terms(self, closed: ClosedJaxpr, *entries: Term) -> Term:
        """A function of scalars, which may have no part that needs memory."""

        def scalar(entry: Term) -> LazyArray:
            return LazyArray((), entry.dtype, element=lambda _: entry)

        (result,) = self.read(closed, list(map(scalar, entries)))
        waiting = {result}
        seen = set()
        while waiting:
            seen.add(array := waiting.pop())
            if array.stored or array.patches or not array.element:
                raise Unsupported("a scatter that applies a function with loops or arrays in it")
            waiting |= set(array.operands) - seen
        return result[()]

    def _cond(
        self,
        equation: JaxprEqn,
        outs: list[Type],
        inputs: list[LazyArray],
        block: Block,
        *,
        branches: Sequence[ClosedJaxpr],
        branches_platforms: shapes.Platforms | None = None,
    ) -> list[LazyArray]:
        bodies = [functools.partial(self._read, branch) for branch in branches]
        which, *operands = inputs
        if branches_platforms:  # the other branches may hold what only their platforms know
            return bodies[shapes.place_of_cpu(branches_platforms)](operands, block)
        if which.batched:
            return control.switch_by_lane(which, bodies, operands, outs, block, self.lanes)
        return control.switch(which, bodies, operands, block)

    def _while(
        self,
        equation: JaxprEqn,
        outs: list[Type],
        inputs: list[LazyArray],
        block: Block,
        *,
        cond_jaxpr: ClosedJaxpr,
        cond_nconsts: int,
        body_jaxpr: ClosedJaxpr,
        body_nconsts: int,
    ) -> list[LazyArray]:
        tested, rest = inputs[:cond_nconsts], inputs[cond_nconsts:]
        if cond_jaxpr.out_avals[0].shape:
            return self._traced(higher_order.while_any, equation, equation.params, inputs, block)
        return control.loop(
            rest[body_nconsts:],
            _batched_outputs(equation, inputs),
            lambda carry, at: self._read(cond_jaxpr, [*tested, *carry], at),
            lambda carry, at: self._read(body_jaxpr, [*rest[:body_nconsts], *carry], at),
            block,
            self.lanes,
        )

    def _scan(
        self,
        equation: JaxprEqn,
        outs: list[Type],
        inputs: list[LazyArray],
        block: Block,
        *,
        jaxpr: ClosedJaxpr,
        length: int,
        reverse: bool,
        num_consts: int = 0,
        num_carry: int = 0,
        ft_in: object = None,
        ft_out: object = None,
    ) -> list[LazyArray]:
        """A loop whose carries are a count, the scan's own, and its stacked outputs."""
        (constants, carries) = scan_layout(equation)
        counter = Type((), INT32)
        fixed = inputs[:constants]
        rest = inputs[constants:]
        zero = full(counter, 0)

        def step(state: Sequence[LazyArray], at: Block) -> list[LazyArray]:
            count, carry, stacks = state[0], state[1 : 1 + carries], state[1 + carries :]
            row = (
                pointwise(counter, scalars.sub, full(counter, length - 1), count)
                if reverse
                else count
            )

            def read_row(xs: LazyArray) -> LazyArray:
                one = Type((1, *xs.shape[1:]), xs.dtype)
                corner = [zero] * (len(xs.shape) - 1)
                return shapes.reshaped(indexing.dynamic_slice(one, xs, row, *corner), xs.shape[1:])

            def write_row(ys: LazyArray, y: LazyArray) -> LazyArray:
                one = shapes.reshaped(y, (1, *y.shape))
                corner = [zero] * len(y.shape)
                return indexing.dynamic_update_slice(ys.type, ys, one, row, *corner)

            new = self._read(jaxpr, [*fixed, *carry, *map(read_row, rest[carries:])], at)
            following = pointwise(counter, scalars.add, count, full(counter, 1))
            return [following, *new[:carries], *map(write_row, stacks, new[carries:])]

        def test(state: Sequence[LazyArray], at: Block) -> list[LazyArray]:
            return [pointwise(Type((), BOOL), scalars.lt, state[0], full(counter, length))]

        start = [zero, *rest[:carries], *(full(out, 0) for out in outs[carries:])]
        batched = [False, *_batched_outputs(equation, inputs)]
        end = control.loop(start, batched, test, step, block, self.lanes) if length else start
        return end[1:]


_CONTROL: dict[str, Callable[..., list[LazyArray]]] = {
    "while": Reader._while,
    "scan": Reader._scan,
    "cond": Reader._cond,
}


def _batched_outputs(equation: JaxprEqn, inputs: Sequence[LazyArray]) -> list[bool]:
    return [bool(mark) for mark in of_equation(equation, [int(bool(x.batched)) for x in inputs])]
