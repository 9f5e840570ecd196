"""The returns that followed the rows of a stream, as far as the rows show them."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from gtd_jax.checks.machine import aligned_zeros, fits_memory

_UNKNOWN_SHARE = 1e-3  # a return counts as known once the future beyond the data weighs less
_ROWS_AT_ONCE = 2**13
_FACTOR = 2  # by which the mean importance weight may miss 1


@dataclasses.dataclass(frozen=True)
class Targets:
    """All that defines the returns. Row t + 1 of an array holds its value for the step from row t.

    Attributes:
        shape: () for a single prediction, or (K,).
        cumulants: [T] or [T, K].
        discounts: A number, or [K].
        row_discounts: [T] or [T, K], a factor on those.
        ratios: [T] or [T, K].
        ends: [T], whether a row is the last of its recording.
    """

    shape: tuple[int, ...]
    cumulants: np.ndarray
    discounts: np.ndarray
    row_discounts: np.ndarray | None
    ratios: np.ndarray | None
    ends: np.ndarray

    def returns(self, held: int) -> np.ndarray:
        """G = ρ(c + γG′) up to the last row where it is known, with NaN where it is not.

        `held` is the number of bytes that the stream takes already.
        """
        known = self._known()
        rows = np.flatnonzero(known)[-1] + 1
        blocks = 4 * 8 * min(len(known), _ROWS_AT_ONCE)  # the sums are in float64
        fits_memory(
            held + math.prod(self.shape) * (int(rows) * self.cumulants.itemsize + blocks),
            f"the stream, with returns of shape {(int(rows), *self.shape)},",
            "Pass fewer rows, cumulants or discounts",
        )
        returns = aligned_zeros((int(rows), *self.shape), self.cumulants.dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # `why_unscored` then says so
            for block, sums in self._sums(lambda block: self._next(self.cumulants, block)):
                returns[block] = sums[: len(returns[block])]
        returns[~known[:rows]] = np.nan
        return returns

    def _known(self) -> np.ndarray:
        """For each row, whether its recording shows the returns of all predictions."""
        known = np.zeros(len(self.ends), bool)
        if self.row_discounts is None:
            largest = self.discounts.max()
            needed = math.ceil(math.log(_UNKNOWN_SHARE, largest)) if largest else 1
            last_rows = np.flatnonzero(self.ends)
            lengths = np.diff(last_rows, prepend=-1)
            known = np.repeat(last_rows, lengths) - np.arange(len(known)) >= needed
            if not known.any():
                longest = "the stream" if len(lengths) == 1 else "the longest recording"
                raise ValueError(
                    f"{longest} has {lengths.max():,} rows, but a return with discount "
                    f"{largest:g} is only known after {needed:,} further rows. Lower the "
                    "discount, or pass more rows"
                )
            return known
        # The ratios play no part, since rows that were picked by them would bias the returns.
        for block, weights in dataclasses.replace(self, ratios=None)._weights():
            known[block] = (weights >= 1 - _UNKNOWN_SHARE).reshape(len(weights), -1).all(axis=1)
        if not known.any():
            raise ValueError(
                "no return is known, since row_discounts never shrink what follows a row to a "
                "thousandth within its recording. Lower the discounts, or pass more rows"
            )
        return known

    def why_unscored(self) -> str:
        """Why the ratios leave the returns far from the target policy's. Empty if they do not."""
        if self.ratios is None:
            return ""
        known = self._known()
        with np.errstate(over="ignore", invalid="ignore"):
            total = sum(weights[known[block]].sum(axis=0) for block, weights in self._weights())
        means = np.ravel(total / known.sum())
        if (fits := (means > 1 / _FACTOR) & (means < _FACTOR)).all():
            return ""
        return (
            f"the importance weights of a return should average 1, but those of prediction "
            f"{fits.argmin()} average {means[fits.argmin()]:.2g}. Either the ratios are not those "
            "of the steps into their rows, or the target policy is never followed for long enough "
            "to show its returns. Lower the discount, or learn with metrics=[] and "
            "keep_state=True, and score that state on a recording of the target policy"
        )

    def variances(self, returns: np.ndarray) -> np.ndarray:
        """Of each prediction's known returns. For one that is constant, its square, or else 1."""
        blocks = [returns[i : i + _ROWS_AT_ONCE] for i in range(0, len(returns), _ROWS_AT_ONCE)]
        with np.errstate(over="ignore", invalid="ignore"):
            count = np.maximum(sum((~np.isnan(block)).sum(axis=0) for block in blocks), 1)
            mean = sum(np.nansum(block, axis=0, dtype=float) for block in blocks) / count
            squares = sum(np.nansum((block.astype(float) - mean) ** 2, axis=0) for block in blocks)
            # A constant return seems to vary, by the share of it that is unknown.
            given = (x for x in (self.cumulants, self.row_discounts, self.ratios) if x is not None)
            varies = sum(np.ptp(x[1:], axis=0) > 0 for x in given) * squares > 0
            return np.where(varies, squares / count, np.where(mean != 0, mean**2, 1))

    def _weights(self) -> Iterator[tuple[slice, np.ndarray]]:
        """The returns of the cumulant 1 − γ. They average 1 if the data show all that follows."""
        return self._sums(lambda block: 1 - self._discounts(block))

    def _discounts(self, block: slice) -> np.ndarray:
        return self.discounts * self._next(self.row_discounts, block)

    def _next(self, column: np.ndarray | None, block: slice) -> np.ndarray:
        """The values for the steps from a block of rows. They are 1 if there is no column."""
        if column is None:
            return np.ones(())
        values = column[1:][block].astype(float)
        return values[:, None] if values.ndim <= len(self.shape) else values

    def _sums(self, paid: Callable[[slice], np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields the discounted sums of what is `paid`, by blocks of rows from the last one."""
        steps = len(self.ends) - 1
        following = np.zeros(self.shape)
        for first in reversed(range(0, steps, _ROWS_AT_ONCE)):
            block = slice(first, min(first + _ROWS_AT_ONCE, steps))
            goes_on = ~self.ends[block].reshape(-1, *(1 for _ in self.shape))
            weights = goes_on * self._next(self.ratios, block) * np.ones(self.shape)
            sums = weights * paid(block)
            factors = weights * self._discounts(block)
            sums[-1] += factors[-1] * following
            for doubling in range((len(sums) - 1).bit_length()):  # each doubles the rows summed
                reach = 2**doubling
                sums[:-reach] += factors[:-reach] * sums[reach:]
                factors[:-reach] *= factors[reach:]
            following = sums[0]
            yield block, sums
