"""Ranges of hyper-parameters, and settings that are drawn from them."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.axes import Fixed, split_axes
from gtd_jax.checks.machine import fits_memory


@dataclasses.dataclass(frozen=True)
class Range:
    """A range of a hyper-parameter, from `gtd.uniform` or `gtd.log_uniform`."""

    low: float
    high: float
    logarithmic: bool

    def __post_init__(self) -> None:
        check = inputs.positive if self.logarithmic else inputs.numbers
        low, high = (inputs.shaped(k, check(k, getattr(self, k)), ()) for k in ("low", "high"))
        if low >= high:
            raise ValueError(f"low must be below high, got {self.low!r} and {self.high!r}")

    def at(self, share: float) -> float:
        """The value with that share of the range below it."""
        if self.logarithmic:
            return float(min(self.high, self.low * (self.high / self.low) ** share))
        return float(min(self.high, self.low + share * (self.high - self.low)))


def uniform(low: float, high: float) -> Range:
    """Makes a range of a hyper-parameter in which equal lengths are equally likely.

    Args:
        low: The lowest value.
        high: The highest value.

    Returns:
        A range for the `space` of `gtd.random_settings` or for `gtd.rank`.

    Raises:
        ValueError: If a bound is not one finite number, or `low` is not below `high`.

    Examples:
        >>> import gtd_jax as gtd
        >>> settings = gtd.random_settings({"lam": gtd.uniform(0.5, 1)}, 20)
        >>> all(0.5 <= setting["lam"] <= 1 for setting in settings)
        True
    """
    return Range(low, high, logarithmic=False)


def log_uniform(low: float, high: float) -> Range:
    """Makes a range of a hyper-parameter in which equal ratios are equally likely.

    Use it for a step size, or whatever else may span several orders of magnitude.

    Args:
        low: The lowest value.
        high: The highest value.

    Returns:
        A range for the `space` of `gtd.random_settings` or for `gtd.rank`.

    Raises:
        ValueError: If a bound is not one finite, positive number, or `low` is not below `high`.

    Examples:
        >>> import gtd_jax as gtd
        >>> settings = gtd.random_settings({"alpha": gtd.log_uniform(1e-3, 1)}, 3)
        >>> [round(setting["alpha"], 3) for setting in settings]
        [0.044, 0.14, 0.064]
    """
    return Range(low, high, logarithmic=True)


def varying(space: Mapping[str, object]) -> dict[str, Range | Sequence[object]]:
    """The entries that are ranges, or values to choose from."""
    choices = {name: axis.values for name, axis in split_axes(space)[0].items()}
    return {
        name: entry if isinstance(entry, Range) else choices[name]
        for name, entry in space.items()
        if isinstance(entry, Range) or name in choices
    }


def settings_at(space: Mapping[str, object], points: np.ndarray) -> list[dict[str, object]]:
    """A setting for each point of the unit cube, which has an axis per varying entry."""

    def value(candidates: Range | Sequence[object], share: float) -> object:
        if isinstance(candidates, Range):
            return candidates.at(share)
        chosen = candidates[min(int(share * len(candidates)), len(candidates) - 1)]
        return Fixed(chosen) if np.ndim(chosen) else chosen

    varied = varying(space)
    return [
        {**space, **dict(zip(varied, map(value, varied.values(), point), strict=True))}
        for point in points
    ]


def random_settings(
    space: Mapping[str, object], count: int, *, seed: int = 0
) -> list[dict[str, object]]:
    """Draws independent settings of hyper-parameters, for a random search with `gtd.sweep`.

    Args:
        space: A dict that gives each hyper-parameter a `uniform` or `log_uniform` range, values to
            choose from, or one value.
        count: How many settings to draw. A larger count begins with the same ones.
        seed: Fixes the draws.

    Returns:
        A list of `count` dicts, each with one value for every name in `space`.

    Raises:
        ValueError: If `space` is no dict, `count` is not a positive integer, `seed` is not an
            integer from 0 to 2³² − 1, or the settings would not fit in memory.

    Examples:
        >>> import gtd_jax as gtd
        >>> space = {"alpha": gtd.log_uniform(1e-3, 1), "lam": [0, 0.9], "eta": 1}
        >>> gtd.random_settings(space, 50)[0]  # doctest: +ELLIPSIS
        {'alpha': 0.0443..., 'lam': 0.9, 'eta': 1}
    """
    if not isinstance(space, Mapping):
        raise ValueError(f"space must be a dict of ranges by hyper-parameter, got {space!r}")
    count = inputs.count("count", count)
    fits_memory(2000 * count, f"{count:,} settings", "Lower count")
    # RandomState's streams are frozen, so a seed means the same settings in every NumPy release.
    generator = np.random.RandomState(inputs.count("seed", seed, 0, 2**32 - 1))
    return settings_at(space, generator.uniform(size=(count, len(varying(space)))))
