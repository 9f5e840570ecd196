"""Functions from algorithm to algorithm, which transform its parts."""

import dataclasses
from collections.abc import Callable

from gtd_jax.learner.algorithm import Algorithm, cached
from gtd_jax.learner.eligibility import Trace
from gtd_jax.learner.params import extended, non_negative
from gtd_jax.learner.parts import Parts

# Added to `Algorithm.variant`, so that a composition has a line style of its own.
_RECOMPUTED = 1
_REGULARIZED = 8
OPTIMIZED = 16
_RETRACED = 32
REPLAYED = 64
BOUNDED = 128
AVERAGED = 256


def parts_of(algorithm: Algorithm, combinator: str) -> Parts:
    """Returns the parts that `combinator` will transform. Refuses an algorithm without any."""
    if not isinstance(algorithm, Algorithm):
        raise ValueError(f"{combinator} needs a gtd.Algorithm, got {algorithm!r}")
    if algorithm.parts is None or not algorithm.has_parts:
        raise ValueError(
            f"{combinator} does not apply to {algorithm.name}, whose update is opaque: it has no "
            "separate directions. Build it with gtd.from_parts, and apply with_averaging, horde or "
            "agent last"
        )
    return algorithm.parts


def rebuilt(
    algorithm: Algorithm, parts: Parts, variant: int, *, label: str, **changes: object
) -> Algorithm:
    """Returns the algorithm with other parts, and a line style of its own."""
    doc = f"{label}, made from {algorithm.label}."
    variant += algorithm.variant
    return algorithm.with_parts(parts, label=label, doc=doc, variant=variant, **changes)


def _on_secondary(algorithm: Algorithm, combinator: str, change: Callable[[Parts], Parts]) -> Parts:
    """Applies `change` to the learner that has secondary weights, which may be an inner one."""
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
    """Makes the "+" form of an algorithm, whose secondary weights see the new θ (Hackman 2012).

    θ moves first. The secondary directions, and the TD error in them, are then taken at the new θ.

    Args:
        algorithm: An algorithm that is made of parts and has secondary weights.

    Returns:
        The algorithm in that form, with "+" after its name and its label.

    Raises:
        ValueError: If the algorithm is not made of parts, has no secondary weights, or already
            takes the change in θ into account.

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
    return rebuilt(
        algorithm, parts, _RECOMPUTED, name=f"{algorithm.name}+", label=f"{algorithm.label}+"
    )


@cached
def regularize(algorithm: Algorithm) -> Algorithm:
    """Adds TDRC's penalty, −reg·w, to the secondary directions (Ghiassian et al. 2020).

    The factored forms are penalised on the combination of weights that stands for w, since a
    penalty on a factor would move the solution.

    Args:
        algorithm: An algorithm that is made of parts and has secondary weights.

    Returns:
        The algorithm with the penalty, and the new hyper-parameter `reg`, whose default is 1.

    Raises:
        ValueError: If the algorithm is not made of parts, has no secondary weights, already has
            `reg`, or keeps statistics of its own steps, as Damped TD does.

    Examples:
        >>> import gtd_jax as gtd
        >>> regularized = gtd.regularize(gtd.gtd2)
        >>> regularized.name, regularized.params(alpha=0.1).reg
        ('regularized_gtd2', 1.0)
    """

    def change(parts: Parts) -> Parts:
        if parts.observe:
            raise ValueError(
                f"regularize does not apply to {algorithm.name}: its statistics follow its own "
                "steps, and would miss those of a penalty"
            )
        return dataclasses.replace(parts, penalised=True)

    parts = _on_secondary(algorithm, "regularize", change)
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
    """Gives an algorithm another kind of trace, where the mathematics allows it.

    TD takes any trace. TDC and GTD2 take those that only vary λ from step to step: tree backup and
    action-dependent bootstrapping.

    Args:
        algorithm: An algorithm that is made of parts.
        trace: One of `gtd.traces`.

    Returns:
        The algorithm with that trace, whose hyper-parameters replace those of the old one. If the
        trace is only for state values or only for action values, so is the result.

    Raises:
        ValueError: If the algorithm is not made of parts, `trace` is no `Trace`, or the algorithm's
            directions do not hold for it.

    Examples:
        >>> import gtd_jax as gtd
        >>> algorithm = gtd.with_trace(gtd.tdc, gtd.traces.tree_backup)
        >>> algorithm.name, algorithm.values
        ('tdc_tree_backup', 'state')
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
