"""Exact answers for one setting on one problem."""

import dataclasses
import functools

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.exact import memory, moments, spectra
from gtd_jax.exact.affine import Linearizer, System
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.problem import Problem
from gtd_jax.running.options import GivenParams, read_setting

_ETA_POWERS = range(16, -17, -1)
_RESOLUTION = 1e-12  # of the mean-square radius


@dataclasses.dataclass(frozen=True, repr=False)
class Stability:
    """How a learner behaves in the long run. Each attribute is computed when it is first read.

    Directions that no update moves, as with dependent features, are neutral: they have eigenvalue
    0, and count towards neither verdict. With traces, the two attributes in mean square are
    unknown, which they say by being None.
    """

    _system: System

    @functools.cached_property
    def _directions(self) -> spectra.Directions:
        return spectra.directions(self._system)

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

    @property
    def eigenvalues(self) -> np.ndarray:
        """[d], of the expected change per step, to first order in the step sizes; highest first."""
        padded = np.pad(self._modes, (0, len(self._system.start) - 1 - len(self._modes)))
        return np.sort_complex(padded)[::-1]

    @property
    def growth_rate(self) -> float:
        """The largest real part among the modes that are not neutral."""
        return float(self._modes.real.max()) if self._modes.size else 0.0

    @property
    def mean_stable(self) -> bool:
        """In the limit of small steps no mode grows, and the weights do not drift for ever."""
        if self._system.infinite_mean or not spectra.is_stable(self._modes):
            return False
        return not (self._has_idle_modes and self._equilibrium is None)

    @property
    def trace_radius(self) -> float:
        """The factor by which the second moments of its traces grow per step; 0 without any."""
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

    @property
    def mean_square_stable(self) -> bool | None:
        """The expected squared error stays bounded at these step sizes."""
        if self.mean_square_radius is None:
            return None
        if self.mean_square_radius > 1 + _RESOLUTION:
            return False
        # A mode can grow too slowly to show in a number that is so close to 1.
        if not spectra.is_stable(self._modes[self._modes.real < _RESOLUTION]):
            return False
        # An idle mode forgets nothing, so any noise that reaches it adds up.
        if self._has_idle_modes:
            return spectra.is_noiseless(self._system, self._directions, self._equilibrium)
        return True

    @property
    def fixed_point(self) -> np.ndarray | None:
        """[n]. The θ at which the expected update is 0 for small steps; None if there is none."""
        return None if self._equilibrium is None else self._equilibrium[self._system.theta]

    def __repr__(self) -> str:
        second_moments = (
            f"trace_variance_finite={self.trace_variance_finite}, mean_square_radius=unknown"
        )
        if self.mean_square_radius is not None:
            second_moments = f"mean_square_radius={self.mean_square_radius:.6f}"
        return (
            f"Stability(mean_stable={self.mean_stable}, growth_rate={self.growth_rate:.4g}, "
            f"{second_moments})"
        )


def stability(algorithm: Algorithm, params: GivenParams, problem: Problem) -> Stability:
    """Whether a linear learner converges on a finite problem, and to what.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.exact.stability(gtd.td, gtd.td.params(alpha=0.01), gtd.problems.baird()).mean_stable
        False
        >>> found = gtd.exact.stability(gtd.etd, {"alpha": 0.01}, gtd.problems.baird())
        >>> found.mean_stable, found.trace_variance_finite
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
    steps, setting = inputs.count("steps", steps), read_setting(algorithm, params)
    linearizer = Linearizer(algorithm, setting, problem, second_moments=True)
    error = problem.error(metric)
    return moments.expected_errors(linearizer.system(), [error], steps)[0]


def expected_mspbe(
    algorithm: Algorithm, params: GivenParams, problem: Problem, *, steps: int
) -> np.ndarray:
    """[steps]. E[MSPBE] after each update: the mean of RMSPBE² over infinitely many seeds."""
    return _expected("rmspbe", algorithm, params, problem, steps)


def expected_msve(
    algorithm: Algorithm, params: GivenParams, problem: Problem, *, steps: int
) -> np.ndarray:
    """[steps]. E[MSVE] after each update: the mean of RMSVE² over infinitely many seeds."""
    return _expected("rmsve", algorithm, params, problem, steps)


def expected_weights(
    algorithm: Algorithm, params: GivenParams, problem: Problem, *, steps: int
) -> np.ndarray:
    """[steps, n]. E[θ] after each update; with traces, to first order in the step sizes."""
    steps, setting = inputs.count("steps", steps), read_setting(algorithm, params)
    return moments.expected_weights(Linearizer(algorithm, setting, problem, False).system(), steps)


def smallest_stable_eta(algorithm: Algorithm, params: GivenParams, problem: Problem) -> float:
    """The η above which the learner is mean-stable. Neither α nor the η in `params` matters.

    Powers of two are tried from 2¹⁶ down to 2⁻¹⁶, and the first gap is bisected. The answer is 0 if
    all are stable, and inf if the largest is not.
    """
    linearizer = Linearizer(
        algorithm, read_setting(algorithm, params), problem, second_moments=False
    )
    if "eta" not in linearizer.traced_params:
        raise ValueError(
            f"{algorithm.name} has no eta; ask gtd.exact.stability whether it is stable"
        )

    def stable(power: float) -> bool:
        return Stability(linearizer.system(eta=2.0**power)).mean_stable

    low = next((float(power) for power in _ETA_POWERS if not stable(power)), None)
    if low is None or low == _ETA_POWERS[0]:
        return 0.0 if low is None else np.inf
    high = low + 1
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (low, middle) if stable(middle) else (middle, high)
    return 2.0**high
