"""The long-run moments of a learner's traces.

A learner's short memory, such as the last discount, is decided by the last few transitions. Once it
is part of the sampler's nodes, an edge takes the traces e to Fe + f, whatever the weights are. So
the expectation of the traces at each node solves a linear system.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import eigs, spsolve

from gtd_jax.exact.chain import MOST_ENTRIES, Chain
from gtd_jax.exact.maps import Update
from gtd_jax.exact.roles import Roles

BOUNDED = 1 - 1e-12  # Moments stay bounded if their radius is below this.
_LARGEST_DENSE = 1500


class Edges(NamedTuple):
    """The recurrent chain, with a node per value of the short memory, and an edge per restart.

    Edges with the same kind of transition and the same short memory look alike to the learner.
    They form one case.
    """

    source: np.ndarray
    destination: np.ndarray
    probability: np.ndarray
    case: np.ndarray
    frequency: np.ndarray  # [nodes]
    kinds: np.ndarray  # [cases]
    points: np.ndarray  # [cases, entries of the state], with the short memory filled in

    @property
    def weights(self) -> np.ndarray:
        """The long-run frequency of each case."""
        return np.bincount(self.case, self.frequency[self.source] * self.probability)


def _join(left: np.ndarray, right: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Finds every pair of indices (i, j) at which `left[i] == right[j]`."""
    a, b = (
        sparse.csr_array(
            (np.ones(len(labels)), (np.arange(len(labels)), labels)), (len(labels), size)
        )
        for labels in (left, right)
    )
    return (a @ b.T).nonzero()


def _distinct(numbers: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Finds the distinct (number, row) pairs, and the index among them of each given pair."""
    pairs, which = np.unique(np.column_stack([numbers, rows + 0.0]), axis=0, return_inverse=True)
    return pairs[:, 0].astype(int), pairs[:, 1:], which.ravel()


def with_short_memory(chain: Chain, update: Update, roles: Roles) -> Edges:
    """Adds the short memory to the nodes, by stepping until it has forgotten its first value."""
    chain = chain.recurrent()
    indices = update.indices(roles.short_memory)
    nodes = len(chain.start)
    starts = np.flatnonzero(chain.start)
    leads_to = np.append(np.arange(nodes), starts)
    edge, route = _join(
        chain.destination, np.append(np.arange(nodes), [nodes] * len(starts)), nodes + 1
    )
    chances = chain.probability[edge] * np.append(np.ones(nodes), chain.start[starts])[route]

    base = np.arange(nodes)
    frequency = chain.frequency
    short_memory = np.tile(update.start[indices], (nodes, 1))
    for _ in range(len(roles.short_memory) + 1):
        source, taken = _join(base, chain.source[edge], nodes)
        kinds, case_memory, case = _distinct(chain.kind[edge[taken]], short_memory[source])
        if max(len(source) * len(update.start), len(kinds) * len(update.start) ** 2) > MOST_ENTRIES:
            raise ValueError(
                f"{update.problem.name} is too large to analyse exactly with traces: it has "
                f"{len(source):,} transitions once what they remember counts"
            )
        points = np.tile(update.start, (len(kinds), 1))
        points[:, indices] = case_memory
        next_memory = update.step(kinds, points)[:, indices]
        base, short_memory, destination = _distinct(leads_to[route[taken]], next_memory[case])
        edges = Edges(source, destination, chances[taken], case, frequency, kinds, points)
        frequency = np.bincount(destination, frequency[source] * chances[taken])
    return edges


def _operator(edges: Edges, matrices: np.ndarray) -> sparse.csr_array:
    """Builds one step on a frequency-weighted vector per node. Each edge applies its matrix."""
    size = matrices.shape[-1]
    entries = sparse.csr_array(matrices.reshape(len(matrices), -1))[edges.case].tocoo()
    (row, column) = np.divmod(entries.col, size)
    edge = entries.row
    indices = [edges.destination[edge] * size + row, edges.source[edge] * size + column]
    rows, columns = np.array(indices, np.int32)  # SciPy 1.14's graphs take no wider indices
    shape = (len(edges.frequency) * size,) * 2
    return sparse.csr_array((entries.data * edges.probability[edge], (rows, columns)), shape)


def _inflow(edges: Edges, offsets: np.ndarray) -> np.ndarray:
    """Sums the offsets of the edges into each node, weighted by how often each edge is taken."""
    total = np.zeros((len(edges.frequency), offsets.shape[-1]))
    flow = edges.frequency[edges.source] * edges.probability
    np.add.at(total, edges.destination, flow[:, None] * offsets[edges.case])
    return total.ravel()


def _downstream(operator: sparse.csr_array, sources: np.ndarray) -> np.ndarray:
    """Marks the unknowns that the operator can reach from `sources`."""
    steps = csgraph.dijkstra(operator.T != 0, indices=np.flatnonzero(sources), min_only=True)
    return np.isfinite(steps)


def _radii(operator: sparse.csr_array, among: np.ndarray) -> np.ndarray:
    """Gives each unknown the spectral radius of the cycles that it lies on, within `among`."""
    inside = operator[among][:, among]
    radii = np.abs(inside.diagonal())
    _, labels = csgraph.connected_components(inside != 0, connection="strong")
    radius_by_block: dict[bytes, float] = {}  # Most entries of a trace decay alike.
    for label in np.flatnonzero(np.bincount(labels) > 1):
        block = inside[labels == label][:, labels == label]
        if (key := block.data.tobytes() + block.indices.tobytes()) not in radius_by_block:
            size = block.shape[0]
            modes = (
                np.linalg.eigvals(block.toarray())
                if size <= _LARGEST_DENSE
                else eigs(block, 1, which="LR", v0=np.ones(size), ncv=80)[0]
            )
            radius_by_block[key] = np.abs(modes).max()
        radii[labels == label] = radius_by_block[key]
    all_radii = np.zeros(len(among))
    all_radii[among] = radii
    return all_radii


class Moments(NamedTuple):
    """The long-run moments of the traces.

    Attributes:
        means: [cases, entries]. The expected traces before a step of each case.
        infinite_mean: [entries]. True where the mean does not exist. It is then 0 in `means`.
        radius: The factor by which the second moments grow per step.
    """

    means: np.ndarray
    infinite_mean: np.ndarray
    radius: float


def moments(edges: Edges, maps: np.ndarray) -> Moments:
    """Computes the traces' moments from their affine map in each case."""
    linear = maps[:, :-1, :-1]
    offsets = maps[:, :-1, -1]
    size = maps.shape[-1] - 1
    step = _operator(edges, linear)
    feeds = _operator(edges, np.abs(linear))
    fed = _downstream(feeds, _inflow(edges, np.abs(offsets)) > 0)

    # In the right order the maps are block triangular, and the diagonal blocks decide the growth.
    count, groups = csgraph.connected_components(linear.any(axis=0), connection="strong")
    radius = 0.0
    visited_blocks = set()
    for entries in (np.flatnonzero(groups == label) for label in range(count)):
        block = linear[:, entries][:, :, entries]
        alive = fed.reshape(-1, size)[:, entries]
        if (key := block.tobytes() + alive.tobytes()) not in visited_blocks:
            visited_blocks.add(key)
            squares = np.einsum("kab,kcd->kacbd", block, block).reshape(
                len(block), len(entries) ** 2, -1
            )
            pairs = (alive[:, :, None] & alive[:, None]).ravel()
            radius = max(radius, _radii(_operator(edges, squares), pairs).max())

    infinite_mean = np.zeros_like(fed)
    if radius >= BOUNDED:
        infinite_mean = _downstream(feeds, _radii(step, fed) >= BOUNDED)
    solved = fed & ~infinite_mean
    weighted = np.zeros(len(fed))
    if solved.any():
        system = sparse.eye_array(solved.sum()) - step[solved][:, solved]
        weighted[solved] = spsolve(system.tocsc(), _inflow(edges, offsets)[solved])
    by_case = sparse.csr_array(
        (edges.probability, (edges.case, edges.source)), (len(maps), len(edges.frequency))
    )
    means = by_case @ weighted.reshape(-1, size) / np.maximum(edges.weights, 1e-300)[:, None]
    return Moments(means, infinite_mean.reshape(-1, size).any(axis=0), float(radius))
