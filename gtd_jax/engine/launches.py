"""A fixed number of steps, arranged so that an accelerator launches few kernels for each."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from gtd_jax.engine.program import Axes, Leaves, Program, Variation
from gtd_jax.tracing import dependence
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.jaxprs import equations, shape_of
from gtd_jax.tracing.types import Array, Bits

_SETTINGS: Axes = 1 << 2
_SMALL = 16  # entries of a leaf whose value is kept for every step
# Of what is drawn ahead for one step. With less, one loop fuses better than two.
_FEWEST_BYTES, _MOST_BYTES = 2**9, 2**17
_UNROLLED = (250, 16), (500, 4)  # by a step's equations. Longer ones take too long to compile


def fixed_steps(
    program: Program, varies: Variation, inputs: Leaves, carry: Leaves, bits: Bits, length: Array
) -> Leaves:
    """Takes a step for each column of `bits`. A run that reaches its `length` idles.

    Where settings share wide features, a first loop follows only the problem's state. All that
    follows from those states, such as features, is then computed for all steps at once, and a
    second loop learns from it. Both loops are unrolled, so that XLA can fuse neighbouring steps.
    """
    loop, size = program.loop, len(list(equations(program.step.jaxpr)))
    unroll = next((times for most, times in _UNROLLED if size <= most), 1)
    shared = _shared_leaves(program, varies)
    parts = _split(program, shared) if shared else None
    if parts is None:

        def step(carry: Leaves, bits: Bits) -> tuple[Leaves, None]:
            return loop.step(inputs, carry, bits, loop.done(carry) < length), None

        return lax.scan(step, carry, bits.T, unroll=unroll)[0]

    follow, draw, learn = parts
    rest = [n for n in range(len(carry)) if n not in shared]

    def joined(states: Leaves, others: Leaves) -> Leaves:
        by_number = dict(zip([*shared, *rest], [*states, *others], strict=True))
        return [by_number[n] for n in range(len(carry))]

    def follow_step(states: Any, bits: Bits) -> tuple[Any, Leaves]:
        return follow(*inputs, *states, bits), states

    def learn_step(others: Any, drawn: Any) -> tuple[Any, None]:
        live = loop.done(joined(drawn[0], others)) < length
        return learn(*inputs, *others, live, *drawn[1]), None

    last, states = lax.scan(follow_step, [carry[n] for n in shared], bits.T, unroll=unroll)
    drawn = jax.vmap(lambda states, bits: draw(*inputs, *states, bits))(states, bits.T)
    others = lax.scan(learn_step, [carry[n] for n in rest], (states, drawn), unroll=unroll)[0]
    return joined(last, others)


def _shared_leaves(program: Program, varies: Variation) -> list[int]:
    """The small leaves of the carry that all settings share, and that need no other leaf."""
    if program.step.effects or not any(axes & _SETTINGS for axes in varies.carry):
        return []

    def step(marks: list[int]) -> list[int]:
        return dependence.of_outputs(program.step, [*[0] * len(program.inputs), *marks, 0, 1])

    pairs = zip(program.carry, varies.carry, strict=True)
    others = [int(bool(axes & _SETTINGS) or leaf.size > _SMALL) for leaf, axes in pairs]
    return [n for n, mark in enumerate(dependence.in_the_long_run(step, others)) if not mark]


def _split(program: Program, shared: list[int]) -> list[Callable[..., Leaves]] | None:
    """Cuts the step into three functions, or gives None where that would not pay.

    They give the next shared leaves, what else follows from those, and the next other leaves.
    """
    outer, (call, *_) = program.step.jaxpr, program.step.jaxpr.eqns
    if [*call.invars, *call.outvars] != [*outer.invars, *outer.outvars]:
        return None
    closed = jax.make_jaxpr(jaxpr_as_fun(call.params["jaxpr"]))(*program.step.in_avals)
    jaxpr, count = closed.jaxpr, len(program.inputs)
    inputs, (*carry, bits, live) = jaxpr.invars[:count], jaxpr.invars[count:]
    states = [carry[n] for n in shared]
    others = [var for var in carry if var not in states]
    per_step, late, early_eqns, late_eqns = {*states, bits}, {*others, live}, [], []
    for equation in jaxpr.eqns:
        read = {var for var in equation.invars if isinstance(var, Var)}
        if read & late:
            late.update(equation.outvars)
        elif read & per_step:
            per_step.update(equation.outvars)
        # What follows from the inputs alone is in both parts.
        early_eqns += [equation] * (not read & late)
        late_eqns += [equation] * bool(read & late or not read & per_step)
    results = [var for n, var in enumerate(jaxpr.outvars) if n not in shared]
    needed = [*(var for equation in late_eqns for var in equation.invars), *results]
    drawn = list(dict.fromkeys(v for v in needed if isinstance(v, Var) and v in per_step))
    next_states = [jaxpr.outvars[n] for n in shared]
    pays = _FEWEST_BYTES <= bytes_of([shape_of(var) for var in drawn]) <= _MOST_BYTES
    if not pays or any(isinstance(var, Var) and var in late for var in next_states):
        return None

    def function(arguments: Leaves, eqns: Leaves, results: Leaves) -> Callable[..., Leaves]:
        part = jaxpr.replace(invars=arguments, eqns=eqns, outvars=results)
        return jaxpr_as_fun(ClosedJaxpr(part, closed.consts))

    return [
        function([*inputs, *states, bits], early_eqns, next_states),
        function([*inputs, *states, bits], early_eqns, drawn),
        function([*inputs, *others, live, *drawn], late_eqns, results),
    ]
