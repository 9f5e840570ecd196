"""The long-run moments of a learner's traces.

With its echoes in the sampler's nodes, an edge takes the traces e to Fe + f whatever the weights
are. So their expectation at each node solves a linear system.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import eigs, spsolve

from gtd_jax.exact.chain import MOST_ENTRIES, Chain
from gtd_jax.exact.maps import Update
from gtd_jax.exact.roles import Roles

BOUNDED = 1 - 1e-12  # a radius below this
_LARGEST_DENSE = 1500


class Edges(NamedTuple):
    """The recurrent chain, with a node for each value of the echoes and with restarts written out.

    Edges that the learner cannot tell apart, by their kind and its echoes, are of one case.
    """

    source: np.ndarray
    destination: np.ndarray
    probability: np.ndarray
    case: np.ndarray
    frequency: np.ndarray  # [nodes]
    kinds: np.ndarray  # [cases]
    points: np.ndarray  # [cases, entries of the state], with the echoes filled in

    @property
    def weights(self) -> np.ndarray:
        """How often each case comes."""
        return np.bincount(self.case, self.frequency[self.source] * self.probability)


def _join(left: np.ndarray, right: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of places at which two arrays hold the same number."""
    a, b = (
        sparse.csr_array((np.ones(len(own)), (np.arange(len(own)), own)), (len(own), size))
        for own in (left, right)
    )
    return (a @ b.T).nonzero()


def _distinct(numbers: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct pairs of a number and a row, and which of them each given pair is."""
    pairs, which = np.unique(np.column_stack([numbers, rows + 0.0]), axis=0, return_inverse=True)
    return pairs[:, 0].astype(int), pairs[:, 1:], which.ravel()


def with_echoes(chain: Chain, update: Update, roles: Roles) -> Edges:
    """Follow the long-run visits until the echoes have forgotten their start."""
    chain, places = chain.recurrent(), update.places(roles.echoes)
    nodes, starts = len(chain.start), np.flatnonzero(chain.start)
    leads_to = np.append(np.arange(nodes), starts)
    edge, way = _join(
        chain.destination, np.append(np.arange(nodes), [nodes] * len(starts)), nodes + 1
    )
    chances = chain.probability[edge] * np.append(np.ones(nodes), chain.start[starts])[way]

    base, frequency = np.arange(nodes), chain.frequency
    echoes = np.tile(update.start[places], (nodes, 1))
    for _ in range(len(roles.echoes) + 1):
        source, taken = _join(base, chain.source[edge], nodes)
        kinds, heard, case = _distinct(chain.kind[edge[taken]], echoes[source])
        if max(len(source) * len(update.start), len(kinds) * len(update.start) ** 2) > MOST_ENTRIES:
            raise ValueError(
                f"{update.problem.name} is too large to analyse exactly with traces: it has "
                f"{len(source):,} transitions once what they remember counts"
            )
        points = np.tile(update.start, (len(kinds), 1))
        points[:, places] = heard
        following = update.step(kinds, points)[:, places]
        base, echoes, destination = _distinct(leads_to[way[taken]], following[case])
        found = Edges(source, destination, chances[taken], case, frequency, kinds, points)
        frequency = np.bincount(destination, frequency[source] * chances[taken])
    return found


def _operator(edges: Edges, matrices: np.ndarray) -> sparse.csr_array:
    """On a vector per node, weighted by how often that comes: each edge applies its matrix."""
    size = matrices.shape[-1]
    entries = sparse.csr_array(matrices.reshape(len(matrices), -1))[edges.case].tocoo()
    (row, column), edge = np.divmod(entries.col, size), entries.row
    places = [edges.destination[edge] * size + row, edges.source[edge] * size + column]
    rows, columns = np.array(places, np.int32)  # SciPy 1.14's graphs take no wider indices
    shape = (len(edges.frequency) * size,) * 2
    return sparse.csr_array((entries.data * edges.probability[edge], (rows, columns)), shape)


def _inflow(edges: Edges, offsets: np.ndarray) -> np.ndarray:
    total = np.zeros((len(edges.frequency), offsets.shape[-1]))
    flow = edges.frequency[edges.source] * edges.probability
    np.add.at(total, edges.destination, flow[:, None] * offsets[edges.case])
    return total.ravel()


def _downstream(operator: sparse.csr_array, sources: np.ndarray) -> np.ndarray:
    steps = csgraph.dijkstra(operator.T != 0, indices=np.flatnonzero(sources), min_only=True)
    return np.isfinite(steps)


def _radii(operator: sparse.csr_array, among: np.ndarray) -> np.ndarray:
    """For each unknown, the spectral radius of the cycles that it lies on, within `among`."""
    inside = operator[among][:, among]
    radii = np.abs(inside.diagonal())
    _, labels = csgraph.connected_components(inside != 0, connection="strong")
    known: dict[bytes, float] = {}  # the entries of a trace mostly decay alike
    for label in np.flatnonzero(np.bincount(labels) > 1):
        block = inside[labels == label][:, labels == label]
        if (key := block.data.tobytes() + block.indices.tobytes()) not in known:
            size = block.shape[0]
            modes = (
                np.linalg.eigvals(block.toarray())
                if size <= _LARGEST_DENSE
                else eigs(block, 1, which="LR", v0=np.ones(size), ncv=80)[0]
            )
            known[key] = np.abs(modes).max()
        radii[labels == label] = known[key]
    every = np.zeros(len(among))
    every[among] = radii
    return every


class Moments(NamedTuple):
    """Of the traces.

    Attributes:
        means: [cases, entries], before a step of that case.
        endless: [entries]. Their mean does not exist, and is 0 in `means`.
        radius: The factor by which their second moments grow per step.
    """

    means: np.ndarray
    endless: np.ndarray
    radius: float


def moments(edges: Edges, maps: np.ndarray) -> Moments:
    """From the affine map of the traces in each case."""
    linear, offsets, size = maps[:, :-1, :-1], maps[:, :-1, -1], maps.shape[-1] - 1
    step, feeds = _operator(edges, linear), _operator(edges, np.abs(linear))
    fed = _downstream(feeds, _inflow(edges, np.abs(offsets)) > 0)

    # In the right order the maps are block triangular, and the diagonal blocks decide the growth.
    count, groups = csgraph.connected_components(linear.any(axis=0), connection="strong")
    radius, seen = 0.0, set()
    for own in (np.flatnonzero(groups == label) for label in range(count)):
        block, alive = linear[:, own][:, :, own], fed.reshape(-1, size)[:, own]
        if (key := block.tobytes() + alive.tobytes()) not in seen:
            seen.add(key)
            squares = np.einsum("kab,kcd->kacbd", block, block).reshape(
                len(block), len(own) ** 2, -1
            )
            pairs = (alive[:, :, None] & alive[:, None]).ravel()
            radius = max(radius, _radii(_operator(edges, squares), pairs).max())

    endless = np.zeros_like(fed)
    if radius >= BOUNDED:
        endless = _downstream(feeds, _radii(step, fed) >= BOUNDED)
    solved, weighted = fed & ~endless, np.zeros(len(fed))
    if solved.any():
        system = sparse.eye_array(solved.sum()) - step[solved][:, solved]
        weighted[solved] = spsolve(system.tocsc(), _inflow(edges, offsets)[solved])
    by_case = sparse.csr_array(
        (edges.probability, (edges.case, edges.source)), (len(maps), len(edges.frequency))
    )
    means = by_case @ weighted.reshape(-1, size) / np.maximum(edges.weights, 1e-300)[:, None]
    return Moments(means, endless.reshape(-1, size).any(axis=0), float(radius))
