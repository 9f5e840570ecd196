"""Whether the second moments grow, when their radius is too close to 1 to show it.

A step on the moments is the chain's own step plus a small change. The chain's step keeps their sum
over the nodes, so the change of that sum can be computed without adding it to 1. How the nodes
deviate from their shares of the sum settles quickly, and is eliminated.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
from scipy.sparse.csgraph import connected_components

from gtd_jax.exact import graded, spectra
from gtd_jax.exact.affine import System
from gtd_jax.exact.chain import Chain
from gtd_jax.exact.moments import LARGEST_DENSE

_SLOW = 1e-9  # For faster modes the deviations have no time to settle, but the radius shows those.


def are_bounded(system: System, least_move: float) -> bool | None:
    """Whether every slow mode of the second moments decays, or None if that cannot be told."""
    verdicts = {_decay(chain, changes) for chain, changes in _closed_classes(system, least_move)}
    if False in verdicts:
        return False
    return None if None in verdicts else True


def _closed_classes(system: System, least_move: float) -> Iterator[tuple[Chain, np.ndarray]]:
    """Yields each part of the chain that a run never leaves, with its changes on what is active."""
    whole = system.chain.recurrent().renumbered()
    count, labels = connected_components(whole.moves() > 0, connection="strong")
    for label in range(count):
        visits = whole.frequency * (labels == label)
        chain = whole._replace(frequency=visits / visits.sum()).recurrent()
        part = dataclasses.replace(system, changes=system.changes[np.unique(chain.kind)])
        yield chain.renumbered(), spectra.directions(part, least_move).restricted(part.changes)


def _decay(chain: Chain, changes: np.ndarray) -> bool | None:
    size = changes.shape[-1]
    if not size:
        return True
    if len(chain.start) * size * (size + 1) // 2 > LARGEST_DENSE:
        return None
    rates = spectra.modes(*_change_of_the_sum(chain, graded.balanced(changes)))
    if not spectra.is_stable(rates[np.abs(rates) < _SLOW]):
        return False
    return True if rates.all() else None


def _packed(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Gives Q → left Q rightᵀ as a matrix on the upper triangle of a symmetric Q."""
    i, j = np.triu_indices(len(left))
    return left[i][:, i] * right[j][:, j] + (i != j) * left[i][:, j] * right[j][:, i]


def _change_of_moments(change: np.ndarray) -> np.ndarray:
    """Gives Q → (I + C)Q(I + C)ᵀ − Q, for the change C."""
    identity = np.eye(len(change))
    return _packed(change, identity) + _packed(identity, change) + _packed(change, change)


def _change_of_the_sum(chain: Chain, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the change per step of the sum of the moments, and the sizes of its terms."""
    nodes = len(chain.start)
    shares = chain.frequency
    count = changes.shape[-1] * (changes.shape[-1] + 1) // 2
    step = np.zeros((nodes + 1, count, nodes, count))  # [to, entry, from, entry]
    sizes = np.zeros((count, count))
    edges = zip(chain.source, chain.destination, chain.probability, chain.kind, strict=True)
    for source, destination, probability, kind in edges:
        step[destination, :, source] += probability * _change_of_moments(changes[kind])
        sizes += shares[source] * probability * _change_of_moments(np.abs(changes[kind]))
    step = step[:-1] + np.multiply.outer(chain.start, step[-1])

    # The deviations add up to 0, so the first node's follows from the others.
    by_sum = np.einsum("tasb,s->tab", step, shares)
    if nodes == 1:
        return by_sum[0], sizes
    by_deviations = (step[:, :, 1:] - step[:, :, :1]).reshape(nodes, count, -1)

    def deviations(moments: np.ndarray) -> np.ndarray:
        return np.vstack(moments[1:] - np.multiply.outer(shares[1:], moments.sum(axis=0)))

    mixing = (chain.moves() - np.eye(nodes))[1:]
    settling = np.kron(mixing[:, 1:] - mixing[:, :1], np.eye(count)) + deviations(by_deviations)
    settled = -np.linalg.solve(settling, deviations(by_sum))
    feedback = by_deviations.sum(axis=0)
    return by_sum.sum(axis=0) + feedback @ settled, sizes + np.abs(feedback) @ np.abs(settled)
