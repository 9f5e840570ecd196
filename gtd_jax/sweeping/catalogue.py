"""Which algorithms are the library's own. Their names mean the same in every release."""

from collections.abc import Iterable

from gtd_jax.algorithms import (
    damped,
    differential,
    factored,
    gradient,
    hybrid,
    least_squares,
    residual,
    td,
    true_online,
)
from gtd_jax.control.value_agent import ValueAgent
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.combinators import recompute_td_error, regularize

_FAMILIES = (
    damped,
    differential,
    factored,
    gradient,
    hybrid,
    least_squares,
    residual,
    td,
    true_online,
)


def is_built_in(algorithm: Algorithm, other_built_ins: Iterable[object] = ()) -> bool:
    """Whether an algorithm is in one of the families, or among `other_built_ins`.

    The regularised and "+" forms of those count too.
    """
    candidates = [
        *other_built_ins,
        *(value for family in _FAMILIES for value in vars(family).values()),
    ]
    known = {
        candidate.name: candidate for candidate in candidates if isinstance(candidate, Algorithm)
    }

    def named(name: str) -> Algorithm | None:
        if name in known:
            return known[name]
        for combinator, inner in [
            (regularize, name.removeprefix("regularized_")),
            (recompute_td_error, name.removesuffix("+")),
        ]:
            if inner != name and (base := named(inner)):
                return combinator(base)
        return None

    try:
        built_in = named(algorithm.name)
    except ValueError:  # no such combination exists
        return False
    return built_in is not None and _definition(built_in) == _definition(algorithm)


def _definition(algorithm: Algorithm) -> tuple[object, ...]:
    """Returns all that decides what an algorithm computes."""
    if isinstance(algorithm, ValueAgent):
        policies = algorithm.behaviour, algorithm.target, algorithm.cut_traces
        return _definition(algorithm.learner), policies
    return algorithm.init, algorithm.update
