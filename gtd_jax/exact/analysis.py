"""Exact answers for one setting on one problem."""

import dataclasses
import functools

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.exact import memory, moments, slow_moments, spectra
from gtd_jax.exact.affine import Linearizer, System
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.problem import Problem
from gtd_jax.running.options import GivenParams, read_setting

_ETA_POWERS = range(16, -17, -1)
_RESOLUTION = 1e-12  # A mean-square radius this close to 1 cannot be told from 1.


@dataclasses.dataclass(frozen=True, repr=False)
class Stability:
    """Describes how a learner behaves in the long run. `gtd.exact.stability` returns one.

    Each attribute is computed when it is first read. Directions that no update moves, as with
    dependent features, are neutral: they have eigenvalue 0, and count towards neither verdict. A
    verdict that rounding would decide is unknown, and then None.

    Attributes:
        eigenvalues: The complex eigenvalues [d] of the expected change per step, to first order in
            the step sizes. d counts all the weights, including secondary ones.
        growth_rate: The largest real part among the modes that are not neutral.
        mean_stable: Whether, for small steps, no mode grows and the weights do not drift for ever.
        mean_square_radius: The factor by which the second moments grow per step, at these step
            sizes. It is unknown with traces, and then None.
        mean_square_stable: Whether the expected squared error stays bounded at these step sizes.
            It is unknown with traces, and then None.
        trace_radius: The factor by which the traces' second moments grow per step, or 0 if there
            are no traces.
        trace_variance_finite: Whether every trace has a bounded variance.
        fixed_point: The θ [n] at which the expected update is 0 for small steps, or None if
            there is none. It is NaN if that is unknown.

    Raises:
        ValueError: On reading `mean_square_radius` or `mean_square_stable`, or on printing, if the
            iterative eigensolver does not converge and the problem is too large for a dense one.

    Examples:
        >>> import gtd_jax as gtd
        >>> stability = gtd.exact.stability(gtd.td, {"alpha": 0.1}, gtd.problems.random_walk())
        >>> stability.mean_stable, stability.mean_square_stable, stability.fixed_point.shape
        (True, True, (5,))
    """

    _given: System

    @functools.cached_property
    def _separated(self) -> tuple[System, np.ndarray]:
        return spectra.separate_unread(self._given)

    @property
    def _system(self) -> System:
        return self._separated[0]

    @functools.cached_property
    def _without_faint_directions(self) -> tuple[spectra.Directions, np.ndarray]:
        return spectra.without_faint_directions(self._system)

    @property
    def _directions(self) -> spectra.Directions:
        return self._without_faint_directions[0]

    @functools.cached_property
    def _modes(self) -> np.ndarray:
        if self._system.infinite_mean:
            return np.array([np.inf], complex)
        return spectra.eigenvalues(self._system, self._directions)

    @functools.cached_property
    def _equilibrium(self) -> np.ndarray | None:
        system = self._system
        return None if system.infinite_mean else spectra.equilibrium(system, self._directions)

    @property
    def _has_idle_modes(self) -> bool:
        """Whether updates move the state in a direction from which nothing pulls it back."""
        return bool(np.count_nonzero(self._modes) < len(self._directions.moved.pivots))

    @functools.cached_property
    def _may_hide_a_mode(self) -> bool:
        """Whether weights still drift where terms cancel, whose rounding may hide a pull back."""
        if self._system.infinite_mean or not self._has_idle_modes:
            return False
        if spectra.is_at_rest(self._system, self._directions, self._equilibrium):
            return False
        return np.count_nonzero(self._modes) < spectra.most_modes(self._given)

    @property
    def eigenvalues(self) -> np.ndarray:
        """The eigenvalues [d] of the expected change per small step, largest real part first."""
        padded = np.pad(self._modes, (0, len(self._system.start) - 1 - len(self._modes)))
        return np.sort_complex(padded)[::-1]

    @property
    def growth_rate(self) -> float:
        """The largest real part among the modes that are not neutral."""
        return float(self._modes.real.max()) if self._modes.size else 0.0

    @property
    def mean_stable(self) -> bool | None:
        """Whether, for small steps, no mode grows and the weights do not drift for ever."""
        if self._system.infinite_mean or not spectra.is_stable(self._modes):
            return False
        if self._may_hide_a_mode:
            return None
        return not (self._has_idle_modes and self._equilibrium is None)

    @property
    def trace_radius(self) -> float:
        """The factor by which the traces' second moments grow per step, or 0 without traces."""
        return self._system.trace_radius

    @property
    def trace_variance_finite(self) -> bool:
        """Whether every trace has a bounded variance, which no number of seeds can show."""
        return self.trace_radius < memory.BOUNDED

    @functools.cached_property
    def mean_square_radius(self) -> float | None:
        """The factor by which second moments grow per step, at these step sizes."""
        if self._system.maps is None:
            return None
        return moments.mean_square_radius(self._system, self._directions)

    @functools.cached_property
    def mean_square_stable(self) -> bool | None:
        """Whether the expected squared error stays bounded at these step sizes."""
        if self.mean_square_radius is None:
            return None
        if self.mean_square_radius > 1 + _RESOLUTION:
            return False
        # A mode can grow too slowly to show in a number that is so close to 1.
        if not spectra.is_stable(self._modes[self._modes.real < _RESOLUTION]):
            return False
        if self._may_hide_a_mode:
            return None
        # An idle mode forgets nothing, so any noise that reaches it adds up.
        if self._has_idle_modes:
            return spectra.is_noiseless(self._system, self._directions, self._equilibrium)
        if self.mean_square_radius < 1 - _RESOLUTION:
            return True
        return slow_moments.are_bounded(self._system, self._directions.least_move)

    @property
    def fixed_point(self) -> np.ndarray | None:
        """The θ [n] at which the expected update is 0 for small steps, or None if none exists."""
        unknown = np.full(len(self._given.theta), np.nan)
        if self._may_hide_a_mode:
            return unknown
        if self._equilibrium is None:
            # Where every mode pulls or pushes there is one, so rounding has hidden it.
            return None if self._system.infinite_mean or self._has_idle_modes else unknown
        _, spurious_modes = self._without_faint_directions
        if spurious_modes.size:
            return unknown
        _, to_given = self._separated
        return to_given[self._given.theta] @ self._equilibrium

    def __repr__(self) -> str:
        second_moments = (
            f"trace_variance_finite={self.trace_variance_finite}, mean_square_radius=unknown"
        )
        if self.mean_square_radius is not None:
            second_moments = f"mean_square_radius={self.mean_square_radius:.6f}"
        mean_stable = "unknown" if self.mean_stable is None else self.mean_stable
        return (
            f"Stability(mean_stable={mean_stable}, growth_rate={self.growth_rate:.4g}, "
            f"{second_moments})"
        )


def stability(algorithm: Algorithm, params: GivenParams, problem: Problem) -> Stability:
    """Computes whether a linear learner converges on a finite problem, and to what.

    Sampling cannot tell slow divergence from convergence. This differentiates the learner's
    `update` in float64 instead, so it also works for a rule that you wrote.

    Args:
        algorithm: A linear learner whose update is affine in its weights and in its traces.
        params: One setting, as `algorithm.params(...)` or as a dict.
        problem: A finite problem with one prediction.

    Returns:
        A `Stability`, with the verdicts in the mean and in mean square, and the fixed point.

    Raises:
        ValueError: If the algorithm is an agent, has a network, draws at random or is not affine.
            If its state still moves with every hyper-parameter at 0, as with momentum, so that it
            has no limit of small steps. If `params` is not a valid setting. If the problem is not
            finite, has several predictions, is too large, or does not suit the algorithm.

    Examples:
        >>> import gtd_jax as gtd
        >>> baird = gtd.problems.baird()
        >>> gtd.exact.stability(gtd.td, gtd.td.params(alpha=0.01), baird).mean_stable
        False
        >>> emphatic = gtd.exact.stability(gtd.etd, {"alpha": 0.01}, baird)
        >>> emphatic.mean_stable, emphatic.trace_variance_finite
        (True, False)
    """
    system = Linearizer(
        algorithm, read_setting(algorithm, params), problem, second_moments=True
    ).system()
    spectra.drift(system)
    return Stability(system)


def _expected(
    metric: str, algorithm: Algorithm, params: GivenParams, problem: Problem, steps: int
) -> np.ndarray:
    steps = inputs.count("steps", steps)
    setting = read_setting(algorithm, params)
    linearizer = Linearizer(algorithm, setting, problem, second_moments=True)
    error = problem.error(metric)
    return moments.expected_errors(linearizer.system(), [error], steps)[0]


def expected_mspbe(
    algorithm: Algorithm, params: GivenParams, problem: Problem, *, steps: int
) -> np.ndarray:
    """Computes the expected MSPBE after each update, without sampling.

    This is the mean of RMSPBE² over infinitely many seeds. It allows for Markov sampling, restarts
    and time limits.

    Args:
        algorithm: A linear learner whose update is affine in its weights, and that has no traces.
        params: One setting, as `algorithm.params(...)` or as a dict.
        problem: A finite problem with one prediction.
        steps: How many updates to follow.

    Returns:
        A float64 array of shape [steps]. It is infinite from the step on which it overflows.

    Raises:
        ValueError: If the learner has traces, the problem has no RMSPBE, or `steps` is not a
            positive integer or needs too much memory. Also if the learner, the setting or the
            problem is one that `gtd.exact.stability` refuses, except that the update needs no
            limit of small steps.

    Examples:
        >>> import gtd_jax as gtd
        >>> walk = gtd.problems.random_walk()
        >>> curve = gtd.exact.expected_mspbe(gtd.td, {"alpha": 0.1}, walk, steps=100)
        >>> curve.shape, bool(curve[-1] < curve[0])
        ((100,), True)
    """
    return _expected("rmspbe", algorithm, params, problem, steps)


def expected_msve(
    algorithm: Algorithm, params: GivenParams, problem: Problem, *, steps: int
) -> np.ndarray:
    """Computes the expected MSVE after each update, without sampling.

    This is the mean of RMSVE² over infinitely many seeds. It allows for Markov sampling, restarts
    and time limits.

    Args:
        algorithm: A linear learner whose update is affine in its weights, and that has no traces.
        params: One setting, as `algorithm.params(...)` or as a dict.
        problem: A finite problem with one prediction.
        steps: How many updates to follow.

    Returns:
        A float64 array of shape [steps]. It is infinite from the step on which it overflows.

    Raises:
        ValueError: If the learner has traces, the problem has no RMSVE, or `steps` is not a
            positive integer or needs too much memory. Also if the learner, the setting or the
            problem is one that `gtd.exact.stability` refuses, except that the update needs no
            limit of small steps.

    Examples:
        >>> import gtd_jax as gtd
        >>> walk = gtd.problems.random_walk()
        >>> curve = gtd.exact.expected_msve(gtd.td, {"alpha": 0.1}, walk, steps=100)
        >>> curve.shape, bool(curve[-1] < curve[0])
        ((100,), True)
    """
    return _expected("rmsve", algorithm, params, problem, steps)


def expected_weights(
    algorithm: Algorithm, params: GivenParams, problem: Problem, *, steps: int
) -> np.ndarray:
    """Computes the expected weights E[θ] after each update, without sampling.

    The curve is exact for a one-step rule. With traces it is right to first order in the step
    sizes.

    Args:
        algorithm: A linear learner whose update is affine in its weights and in its traces.
        params: One setting, as `algorithm.params(...)` or as a dict.
        problem: A finite problem with one prediction.
        steps: How many updates to follow.

    Returns:
        A float64 array of shape [steps, n]. It is infinite from the step on which it overflows.

    Raises:
        ValueError: If the update reads a trace whose mean is infinite, or `steps` is not a positive
            integer or needs too much memory. Also if the learner, the setting or the problem is one
            that `gtd.exact.stability` refuses, except that an update without traces needs no limit
            of small steps.

    Examples:
        >>> import gtd_jax as gtd
        >>> walk = gtd.problems.random_walk()
        >>> gtd.exact.expected_weights(gtd.td, {"alpha": 0.1}, walk, steps=100).shape
        (100, 5)
    """
    steps = inputs.count("steps", steps)
    setting = read_setting(algorithm, params)
    return moments.expected_weights(Linearizer(algorithm, setting, problem, False).system(), steps)


def smallest_stable_eta(algorithm: Algorithm, params: GivenParams, problem: Problem) -> float:
    """Finds the step-size ratio η above which a learner is stable in the mean.

    It tries powers of two from 2¹⁶ down to 2⁻¹⁶, and bisects between the first unstable one and
    the one before it.

    Args:
        algorithm: A linear learner with an affine update and the hyper-parameter `eta`.
        params: One setting, as `algorithm.params(...)` or as a dict. Its α and η do not matter.
        problem: A finite problem with one prediction.

    Returns:
        The threshold. It is 0 if every power of two is stable, and inf if the largest is not.

    Raises:
        ValueError: If the algorithm has no `eta`, or if the learner, the setting or the problem is
            one that `gtd.exact.stability` refuses. If the verdict at an η that it tries is unknown.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.exact.smallest_stable_eta(gtd.gtd2, {"alpha": 0.01}, gtd.problems.random_walk())
        0.0
    """
    linearizer = Linearizer(
        algorithm, read_setting(algorithm, params), problem, second_moments=False
    )
    if "eta" not in linearizer.traced_params:
        raise ValueError(
            f"{algorithm.name} has no eta; ask gtd.exact.stability whether it is stable"
        )

    def stable(power: float) -> bool:
        verdict = Stability(linearizer.system(eta=2.0**power)).mean_stable
        if verdict is None:
            raise ValueError(
                f"whether {algorithm.name} is stable at eta={2.0**power:.4g} is unknown: a mode is "
                "0 to within float64's rounding. Centre or drop features that are nearly "
                "dependent, or move the discount or the policies off this borderline"
            )
        return verdict

    low = next((float(power) for power in _ETA_POWERS if not stable(power)), None)
    if low is None or low == _ETA_POWERS[0]:
        return 0.0 if low is None else np.inf
    high = low + 1
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (low, middle) if stable(middle) else (middle, high)
    return 2.0**high
