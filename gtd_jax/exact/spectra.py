"""The modes of a learner's expected update, and the directions that matter for its stability.

No step size, and no unit of a feature or a reward, may decide what counts as zero. So every
tolerance here applies to rows and columns that have been brought to one scale.
"""

from typing import NamedTuple

import numpy as np

from gtd_jax.errors.quadratic import RANK_TOLERANCE
from gtd_jax.exact import graded
from gtd_jax.exact.affine import System

_GROWTH_TOLERANCE = 1e-10  # A mode grows if its real part is above this share of its modulus.
_ROUNDING = 1e-13


class Directions(NamedTuple):
    """The directions in a learner's state that updates move, and those that they also read.

    Along any direction that is not active, the state never changes or never affects a change.

    Attributes:
        moved: The directions that updates move.
        active: [d, m]. The moved directions that updates also read.
        coordinates: [m, d]. Takes a moved direction to its coefficients in `active`.
        sizes: [d, d + 1]. The largest magnitude of each entry of a change, over the transitions.
        rows: [d]. The scale of the changes to each entry of the state.
    """

    moved: graded.Span
    active: np.ndarray
    coordinates: np.ndarray
    sizes: np.ndarray
    rows: np.ndarray

    def restricted(self, maps: np.ndarray) -> np.ndarray:
        """Restricts the linear part of affine maps of z to the active directions."""
        return self.coordinates @ maps[..., :-1, :-1] @ self.active


def directions(system: System) -> Directions:
    """Sorts the directions by what single transitions do with them."""
    changes = system.changes[:, :-1]
    sizes = np.abs(changes).max(axis=0)
    rows, columns = graded.scales(sizes[:, :-1])
    reading = sizes[:, :-1].any(axis=1)
    reward_scale = (sizes[:, -1] / rows)[reading].max(initial=0) or 1.0
    rows = np.where(reading | (sizes[:, -1] == 0), rows, sizes[:, -1] / reward_scale)
    scaled = changes / rows[:, None] / np.append(columns, reward_scale)
    linear, offsets = (  # a transition with small features counts like any other
        part / np.maximum(np.abs(part).max(axis=(1, 2), keepdims=True), 1e-8)
        for part in (scaled[..., :-1], scaled[..., -1:])
    )
    moved = graded.span(np.hstack([*linear, *offsets]), rows, RANK_TOLERANCE)
    basis = columns[:, None] * moved.basis
    lengths = np.abs(basis).max(axis=0)
    # A direction that is read only faintly can still be a slowly growing mode.
    read = graded.span((np.vstack(linear) @ (basis / lengths)).T, lengths, 1e-12)
    coordinates = read.basis.T @ np.eye(len(rows))[moved.pivots]
    return Directions(moved, moved.basis[:, read.pivots], coordinates, sizes, rows)


def drift(system: System) -> np.ndarray:
    """Gives the expected update in the limit of small steps, or raises if there is none."""
    if system.drift is None:
        raise ValueError(
            "this update has no limit of small steps: it still moves its state with every "
            "hyper-parameter at 0, as momentum or a built-in step size does"
        )
    return system.drift


def _sizes_of_terms(system: System) -> np.ndarray:
    """Gives the size [d, d + 1] of the terms that the drift averages, which sets its rounding."""
    assert system.drift_terms is not None  # It exists whenever the drift does.
    return system.drift_terms[:-1]


def _range(matrix: np.ndarray, sizes: np.ndarray) -> graded.Span:
    rows, columns = graded.scales(sizes)
    return graded.span(matrix / rows[:, None] / columns, rows, _ROUNDING)


def eigenvalues(system: System, subspaces: Directions) -> np.ndarray:
    """Computes the drift's eigenvalues on the active directions. Mere rounding counts as 0."""
    matrix = subspaces.restricted(drift(system))
    sizes = (
        np.abs(subspaces.coordinates) @ _sizes_of_terms(system)[:, :-1] @ np.abs(subspaces.active)
    )
    while len((reach := _range(matrix, sizes)).pivots) < len(matrix):
        matrix = matrix[reach.pivots] @ reach.basis
        sizes = sizes[reach.pivots] @ np.abs(reach.basis)
    return np.pad(graded.eigenvalues(matrix), (0, subspaces.active.shape[1] - len(matrix)))


def is_stable(eigenvalues: np.ndarray) -> bool:
    """Whether no mode grows."""
    return bool((eigenvalues.real <= _GROWTH_TOLERANCE * np.abs(eigenvalues)).all())


def equilibrium(system: System, subspaces: Directions) -> np.ndarray | None:
    """Finds the z within reach of the initial weights where the expected update is 0, or None."""
    update, terms, (basis, pivots) = drift(system)[:-1], _sizes_of_terms(system), subspaces.moved
    reach = _range(update[pivots, :-1] @ basis, terms[pivots, :-1] @ np.abs(basis))
    basis, pivots = basis @ reach.basis, pivots[reach.pivots]
    rows, columns = graded.scales(terms[pivots, :-1] @ np.abs(basis))
    inverse = np.linalg.pinv(update[pivots, :-1] @ basis / rows[:, None] / columns, 1e-14)
    point = system.start.copy()
    for _ in range(3):  # The start may dwarf the answer, so later passes remove its rounding.
        point[:-1] -= basis @ (inverse @ (update[pivots] @ point / rows) / columns)
    sizes = np.abs(update) + 1e-7 * terms
    return point if _vanishes(update, sizes, point, system.start, subspaces.rows) else None


def is_noiseless(system: System, subspaces: Directions, point: np.ndarray | None) -> bool:
    """Whether every transition leaves the state z = `point` where it is."""
    changes = system.changes[:, :-1]
    return point is not None and _vanishes(
        changes, subspaces.sizes, point, system.start, subspaces.rows
    )


def _vanishes(
    changes: np.ndarray, sizes: np.ndarray, point: np.ndarray, start: np.ndarray, rows: np.ndarray
) -> bool:
    """Whether `changes @ point` is tiny beside its terms, or beside rounding left by `start`."""
    terms = sizes @ (np.abs(point) + _ROUNDING**2 * np.abs(start))
    return bool(np.abs(changes @ point / rows).max() <= 1e-6 * (terms / rows).max())
