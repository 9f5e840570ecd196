"""Functions from algorithm to algorithm, which transform its parts."""

import dataclasses
from collections.abc import Callable
from typing import Any

from gtd_jax.learner.algorithm import Algorithm, cached
from gtd_jax.learner.eligibility import Trace
from gtd_jax.learner.params import extended, non_negative
from gtd_jax.learner.parts import Parts

# Added to `Algorithm.variant`, so that a composition has a line style of its own.
_RECOMPUTED, _REGULARIZED, OPTIMIZED, _RETRACED, REPLAYED = 1, 8, 16, 32, 64


def parts_of(algorithm: Algorithm, combinator: str) -> Parts:
    """The parts that `combinator` will transform."""
    if not isinstance(algorithm, Algorithm):
        raise ValueError(f"{combinator} needs a gtd.Algorithm, got {algorithm!r}")
    if algorithm.parts is None or not algorithm.has_parts:
        raise ValueError(
            f"{combinator} does not apply to {algorithm.name}, whose update is opaque: it has no "
            "separate directions. Build it with gtd.from_parts, and apply horde or agent last"
        )
    return algorithm.parts


def rebuilt(algorithm: Algorithm, parts: Parts, variant: int, **changes: Any) -> Algorithm:
    """The algorithm with other parts, and a line style of its own."""
    doc = f"{changes['label']}, made from {algorithm.label}."
    return algorithm.with_parts(parts, doc=doc, variant=algorithm.variant + variant, **changes)


def _on_secondary(algorithm: Algorithm, combinator: str, change: Callable[[Parts], Parts]) -> Parts:
    """Apply `change` to the learner that has secondary weights, which may be an inner one."""
    parts = parts_of(algorithm, combinator)
    if parts.secondary:
        return change(parts)
    if parts.inner and parts.inner.secondary:
        return dataclasses.replace(parts, inner=change(parts.inner))
    raise ValueError(
        f"{combinator} does not apply to {algorithm.name}: it has no secondary weights"
    )


@cached
def recompute_td_error(algorithm: Algorithm) -> Algorithm:
    """The "+" form: θ moves first, and the secondary weights then see the new θ (Hackman 2012).

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.recompute_td_error(gtd.gq).label
        'GQ+'
    """

    def change(parts: Parts) -> Parts:
        if parts.recompute or parts.look_ahead or parts.trace.holds_step_size:
            raise ValueError(
                f"recompute_td_error does not apply to {algorithm.name}, "
                "which already takes the change in θ into account"
            )
        return dataclasses.replace(parts, recompute=True)

    parts = _on_secondary(algorithm, "recompute_td_error", change)
    name, label = f"{algorithm.name}+", f"{algorithm.label}+"
    return rebuilt(algorithm, parts, _RECOMPUTED, name=name, label=label)


@cached
def regularize(algorithm: Algorithm) -> Algorithm:
    """Add TDRC's penalty, −reg·w, to the secondary directions (Ghiassian et al. 2020).

    `reg` is a new hyper-parameter with default 1. The factored forms are penalised on the
    combination of weights that stands for w, since a penalty on a factor would move the solution.
    """

    parts = _on_secondary(
        algorithm,
        "regularize",
        lambda unpenalised: dataclasses.replace(unpenalised, penalised=True),
    )
    if "reg" in algorithm.params._fields:
        raise ValueError(f"regularize does not apply to {algorithm.name}: it already has `reg`")
    return rebuilt(
        algorithm,
        parts,
        _REGULARIZED,
        name=f"regularized_{algorithm.name}",
        label=f"Regularised {algorithm.label}",
        params=extended(algorithm.params, {"reg": non_negative(1.0)}),
    )


@cached
def with_trace(algorithm: Algorithm, trace: Trace) -> Algorithm:
    """Give an algorithm another kind of trace from `gtd.traces`, where the mathematics allows.

    TD takes any. TDC and GTD2 take those that only vary λ from step to step: tree backup and
    action-dependent bootstrapping.
    """
    parts = parts_of(algorithm, "with_trace")
    if not isinstance(trace, Trace):
        raise ValueError(f"trace must be one of gtd.traces, got {trace!r}")
    if not (
        parts.other_traces == "any" or (parts.other_traces == "decaying" and trace.only_decays)
    ):
        raise ValueError(
            f"the directions of {algorithm.name} do not hold for the {trace.name} trace"
        )
    return rebuilt(
        algorithm,
        dataclasses.replace(parts, trace=trace),
        _RETRACED,
        name=f"{algorithm.name}_{trace.name}",
        label=f"{algorithm.label} ({trace.name.replace('_', ' ')})",
        params=extended(algorithm.params, trace.hyper, without=parts.trace.hyper),
        values=algorithm.values if trace.values == "both" else trace.values,
    )
