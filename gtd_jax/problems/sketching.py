"""Tells problems apart by arrays whose last digits depend on the hardware that computed them."""

from collections.abc import Sequence

import jax
import numpy as np

from gtd_jax.results.record import Sketch
from gtd_jax.tracing.fingerprints import digest
from gtd_jax.tracing.types import Tree

_PROJECTIONS = 2
_GOLDEN_RATIO = np.float64(1.618033988749895)
_ZERO = 1e-30  # stands in for the size of a column of zeros


def sketch(exact: Tree, rounded: Tree) -> Sketch:
    """Hashes the `exact` arrays and the shapes of the `rounded` ones, and projects the latter.

    No hash can ignore rounding, since some number always lies next to where the hash would change.
    """
    arrays = [np.atleast_2d(_as_floats(np.asarray(leaf))) for leaf in jax.tree.leaves(rounded)]
    shapes = [np.int64(array.shape) for array in arrays]
    return Sketch(
        digest([exact, shapes]),
        [projection for array in arrays for projection in _projections(array)],
    )


def joined(sketches: Sequence[Sketch]) -> Sketch:
    """Combines the sketches of several problems into that of a problem made of them."""
    outline = digest([np.bytes_(part.outline) for part in sketches])
    return Sketch(outline, [projection for part in sketches for projection in part.projections])


def _as_floats(array: np.ndarray) -> np.ndarray:
    """Integers are scattered over [0, 1), so that neighbouring indices do not pass for rounding."""
    return array * _GOLDEN_RATIO % 1 if array.dtype.kind in "iu" else array.astype(np.float64)


def _projections(array: np.ndarray) -> list[float]:
    """Projects an array on random vectors.

    Each column is scaled to size 1 first, so that all count alike whatever their units. The
    logarithms of the sizes are projected too, so that a change of scale still shows.
    """
    columns = array.reshape(-1, array.shape[-1])
    sizes = np.maximum(np.abs(columns).max(axis=0), _ZERO)
    generator = np.random.RandomState(0)
    return [
        round(float(_along(generator, columns / sizes) + _along(generator, np.log(sizes))), 9)
        for _ in range(_PROJECTIONS)
    ]


def _along(generator: np.random.RandomState, numbers: np.ndarray) -> np.float64:
    weights = generator.uniform(-1, 1, numbers.shape)
    return (weights * numbers).sum() / np.sqrt(numbers.size)
