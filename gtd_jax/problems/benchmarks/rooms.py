"""The Rooms task (Ghiassian and Sutton 2021)."""

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.problems.finite.arrays import from_arrays
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.finite.predictions import many_predictions
from gtd_jax.problems.recipe import recorded

# Rooms are letters and hallways digits; y grows upwards.
_MAP = """
    ccccc#ddddd
    ccccc#ddddd
    ccccc3ddddd
    ccccc#ddddd
    ccccc#ddddd
    #1####ddddd
    aaaaa###4##
    aaaaa#bbbbb
    aaaaa#bbbbb
    aaaaa2bbbbb
    aaaaa#bbbbb
"""
_HALLWAYS = {"a": "12", "b": "24", "c": "13", "d": "34"}
_MOVES = {"up": (0, 1), "right": (1, 0), "down": (0, -1), "left": (-1, 0)}
_PREFERRED = {(1, 1): "left", (1, 8): "left", (8, 1): "right", (8, 8): "right"}


@recorded
def rooms(high_variance: bool = False) -> FiniteProblem:
    """Makes the Rooms task, with eight predictions (Ghiassian and Sutton 2021).

    Each of four rooms has two hallways. For each room and hallway, a target policy takes a
    shortest way there, and reaching the hallway pays 1, with γ = 0.9. The behaviour policy moves
    at random and never stops. The 104 cells are numbered along x, then y, from (0, 0).

    Args:
        high_variance: Whether the behaviour policy strongly prefers one move in four of the cells,
            which makes importance ratios of up to 50.

    Returns:
        A finite problem for state values, with features of shape [104, 12] and weights of shape
        [8, 12]. `gtd.run` and `gtd.sweep` learn its predictions with a horde.

    Raises:
        ValueError: If `high_variance` is neither true nor false.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem = gtd.problems.rooms()
        >>> problem.predictions, problem.true_values.shape
        (8, (8, 104))
    """
    rows = _MAP.split()[::-1]
    cells = {(x, y): c for y, row in enumerate(rows) for x, c in enumerate(row) if c != "#"}
    index = {cell: i for i, cell in enumerate(cells)}
    kinds = np.array(list(cells.values()))
    successor = np.array(
        [[index.get((x + dx, y + dy), index[x, y]) for dx, dy in _MOVES.values()] for x, y in cells]
    )
    transitions = np.eye(len(cells))[successor]
    behaviour = np.full(successor.shape, 0.25)
    if inputs.flags("high_variance", high_variance):
        for cell, preferred in _PREFERRED.items():
            behaviour[index[cell]] = [0.97 if move == preferred else 0.01 for move in _MOVES]
    tiles = [[4 * t + (x >= c) + 2 * (y >= c) for t, c in enumerate((10, 7, 4))] for x, y in cells]

    def prediction(room: str, goal: str, other_hallway: str) -> FiniteProblem:
        active = (kinds == room) | (kinds == other_hallway)
        distance = np.where(kinds == goal, 0, np.inf)
        for _ in range(active.sum()):
            distance = np.where(active, 1 + distance[successor].min(axis=1), distance)
        shorter = distance[successor] < distance[:, None]
        target = np.where(active[:, None], shorter, 1.0)
        inside = active[:, None, None]
        return from_arrays(
            transitions,
            rewards=transitions * inside * (kinds == goal),
            discount=np.broadcast_to(0.9 * active, transitions.shape),
            behaviour=behaviour,
            target=target / target.sum(axis=1, keepdims=True),
            features=np.eye(12)[tiles].sum(axis=1),
            start=np.arange(len(cells)) == index[0, 0],
            active=active,
        )

    return many_predictions(
        [
            prediction(room, *hallways)
            for room, pair in _HALLWAYS.items()
            for hallways in (pair, pair[::-1])
        ]
    )
