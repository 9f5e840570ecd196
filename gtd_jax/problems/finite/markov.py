"""Visit frequencies and values of Markov chains, in NumPy float64."""

import numpy as np

_ROUNDING = 1e-12


def reachable(links: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Marks the `sources`, and every state that `links[from, to]` lead to from them."""
    reached = sources.copy()
    frontier = sources
    while frontier.any():
        frontier = links[frontier].any(axis=0) & ~reached
        reached |= frontier
    return reached


def always_ends(moves: np.ndarray, ends: np.ndarray, start: np.ndarray) -> bool:
    """Whether every state that an episode can reach still leads to an end."""
    links = moves > 0
    return bool(reachable(links.T, ends > 0)[reachable(links, start > 0)].all())


def visit_frequencies(
    moves: np.ndarray, ends: np.ndarray, start: np.ndarray, time_limit: int | None
) -> np.ndarray:
    """Computes how often each state is visited in the long run, restarts included.

    Args:
        moves: [S, S] probabilities of going on to each state within the episode.
        ends: [S] probabilities that the episode ends.
        start: [S] probabilities of an episode's first state.
        time_limit: Episodes are cut after this many steps.
    """
    visits = np.zeros_like(start)
    if time_limit is not None:
        occupancy = start
        for _ in range(time_limit):
            visits += occupancy
            occupancy = occupancy @ moves
            if occupancy.sum() < 1e-17:
                break
    elif always_ends(moves, ends, start):
        reached = reachable(moves > 0, start > 0)
        visits[reached] = _expected_visits(moves, reached, start)
    else:
        visits = _limit(moves + np.outer(ends, start), start)
    visits = np.maximum(visits, 0)
    return visits / visits.sum()


def _expected_visits(chain: np.ndarray, among: np.ndarray, start: np.ndarray) -> np.ndarray:
    return np.linalg.solve(np.eye(among.sum()) - chain[np.ix_(among, among)].T, start[among])


def _limit(chain: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Mixes the closed classes' stationary distributions, by the chance of entering each."""
    from scipy.sparse.csgraph import connected_components  # slow to import, and rarely needed

    _, classes = connected_components(chain > 0, connection="strong")
    leaves = ((chain > 0) & (classes[:, None] != classes)).any(axis=1)
    transient = np.isin(classes, classes[leaves])
    arrivals = start + _expected_visits(chain, transient, start) @ chain[transient]
    limit = np.zeros_like(start)
    reached = reachable(chain > 0, start > 0)
    for label in np.unique(classes[reached & ~transient]):
        inside = classes == label
        balance = np.eye(inside.sum()) - chain[np.ix_(inside, inside)].T + 1
        limit[inside] = arrivals[inside].sum() * np.linalg.solve(balance, np.ones(inside.sum()))
    return limit


def state_values(discounted: np.ndarray, reward: np.ndarray) -> np.ndarray:
    """Solves v = r + γPv. A state whose sum of rewards does not converge gets inf."""
    backwards = (discounted > 0).T
    earning = reachable(backwards, reward != 0)
    fading = reachable(backwards, (discounted.sum(axis=1) < 1 - _ROUNDING) | ~earning)
    divergent = reachable(backwards, ~fading)
    values = np.where(divergent, np.inf, 0.0)
    solved = earning & ~divergent
    system = np.eye(solved.sum()) - discounted[np.ix_(solved, solved)]
    values[solved] = np.linalg.solve(system, reward[solved])
    return values


def differential_values(moves: np.ndarray, reward: np.ndarray) -> tuple[float, np.ndarray] | None:
    """Finds the rate r̄, and the v with v = r − r̄ + Pv whose long-run mean is 0.

    It returns None if the chain has several closed classes, since each has a separate rate and
    offset.
    """
    visits = _limit(moves, np.full(len(moves), 1 / len(moves)))
    if not reachable(moves.T > 0, np.arange(len(moves)) == visits.argmax()).all():
        return None
    rate = visits @ reward
    return rate, np.linalg.solve(np.eye(len(moves)) - moves + visits, reward - rate)
