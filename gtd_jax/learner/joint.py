"""One network that learns many predictions, with an output for each.

A rule sees prediction k as the value of an action k that is taken forever, with that prediction's
reward, discount and ratio. Each prediction has its own traces, and the directions are added up.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.learner.algorithm import Algorithm, DoesNotApply
from gtd_jax.learner.eligibility import Eligibility
from gtd_jax.learner.params import Params, build
from gtd_jax.learner.parts import Parts, Seed
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import FEATURE_FIELDS, Transition
from gtd_jax.learner.vectors import GradientOf, along
from gtd_jax.tracing.trees import tree_repeated
from gtd_jax.tracing.types import Array, Tree, Weights

T = TypeVar("T")


def _count(t: Transition) -> int:
    """The number of predictions, which is that of the entries in any field that has several."""
    for name in "action", "active":
        if name in t.given:
            raise ValueError(f"a network that makes many predictions takes no Transition.{name}")
    own = _own_fields(t)
    count = max(map(len, own.values()), default=1)
    for name, value in own.items():
        inputs.shaped(name, value, (count,), advice=" in this horde")
    return count


def _own_fields(t: Transition) -> dict[str, Array]:
    return {k: v for k, v in t.given.items() if k not in FEATURE_FIELDS and np.ndim(v)}


def _prediction(t: Transition, number: Array | int, own: dict[str, Array]) -> Transition:
    forever = jnp.asarray(jnp.arange(_count(t)) == number, float)
    return Transition(**t.given | own | {"action": number, "next_policy": forever})


def first_prediction(t: Transition) -> Transition:
    """The transition as a rule sees it for the first prediction."""
    return _prediction(t, 0, {name: value[0] for name, value in _own_fields(t).items()})


def _for_each(function: Callable[..., T], t: Transition, *memories: Tree) -> T:
    """Maps `function(transition, *memories)` over the predictions."""

    def call(number: Array, own: dict[str, Array], *memories: Tree) -> T:
        return function(_prediction(t, number, own), *memories)

    return jax.vmap(call)(jnp.arange(_count(t)), _own_fields(t), *memories)


def _start(single: Parts, parts: Parts, params: Params, theta: Weights, seed: Seed) -> State:
    for name, value in params._asdict().items():
        if isinstance(value, list | tuple) or np.ndim(value):
            raise ValueError(f"{name} must be one number, since the predictions share a network")
    example = first_prediction(seed.example)
    state = single.start(parts, params, theta, seed._replace(given_example=example))
    return state._replace(trace=tree_repeated(state.trace, _count(seed.example)))


def _trace_step(
    single: Parts, params: Params, state: State, t: Transition
) -> tuple[Eligibility, Tree]:
    """An eligibility may hold functions, which cannot leave a map. A direction makes it anew."""

    def advance(t: Transition, memory: Tree) -> Tree:
        return single.trace.advance(params, state._replace(trace=memory), t)[1]

    return Eligibility(jnp.zeros(()), extra=state), _for_each(advance, t, state.trace)


def _direction(
    single: Parts, name: str, params: Params, state: State, t: Transition, e: Eligibility
) -> GradientOf:
    before: State = e.extra
    if single.bounded:  # the steps add up in the shared weights, so each gets a share of the bound
        params = build(type(params), params._asdict() | {"kappa": params.kappa * _count(t)})

    def objective(weights: Tree, t: Transition, old_memory: Tree, memory: Tree) -> Array:
        own, _ = single.trace.advance(params, before._replace(trace=old_memory), t)
        direction = single.directions[name](params, state._replace(trace=memory), t, own)
        return along(direction, weights, single.network)

    def total(weights: Tree) -> Array:
        return _for_each(functools.partial(objective, weights), t, before.trace, state.trace).sum()

    return GradientOf(total)


class _Joint(Parts):
    """Parts whose transitions may have an entry for each prediction in any field but the inputs."""

    def check(self, theta: Weights, t: Transition) -> None:
        super().check(theta, first_prediction(t))

    def prepared(self, theta: Tree, t: Transition) -> Transition:
        return super().prepared(theta, t.replace(reward=jnp.broadcast_to(t.reward, _count(t))))


def _joined(single: Parts) -> Parts:
    fields = {field.name: vars(single)[field.name] for field in dataclasses.fields(single)}
    return dataclasses.replace(
        _Joint(**fields),
        directions={k: functools.partial(_direction, single, k) for k in single.directions},
        trace=dataclasses.replace(single.trace, step=functools.partial(_trace_step, single)),
        inner=single.inner and _joined(single.inner),
        start=functools.partial(_start, single),
    )


def joint(algorithm: Algorithm) -> Parts:
    """The parts by which a network learns many predictions. Refuses a rule that cannot."""
    parts = algorithm.parts
    if parts is None or not algorithm.has_parts:
        cause = "it is not made of parts"
    elif algorithm.values == "action":
        cause = "it learns action values"
    elif parts.observe:
        cause = "its statistics follow the steps of a single prediction"
    elif parts.decays_weights:
        cause = (
            "its directions hold the weights themselves, which each prediction would decay again"
        )
    else:
        return _joined(parts)
    raise DoesNotApply(
        f"a horde does not apply to {algorithm.name}: {cause}. Sweep each prediction as a problem "
        "of its own"
    )
