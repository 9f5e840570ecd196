"""The table of what each action can lead to."""

import numpy as np

from gtd_jax.problems.finite import markov
from gtd_jax.problems.finite.mdp import Outcomes
from gtd_jax.problems.sampling import tails


def compact_outcomes(probability: np.ndarray, **tables: np.ndarray) -> Outcomes:
    """Keeps the possible outcomes of [S, A, any] tables, and pads them to a power of two."""
    most_outcomes = int((probability > 0).sum(axis=-1).max())
    order = np.argsort(probability == 0, axis=-1, kind="stable")[..., :most_outcomes]
    padding = ((0, 0), (0, 0), (0, (1 << (most_outcomes - 1).bit_length()) - most_outcomes))

    def keep(table: np.ndarray) -> np.ndarray:
        table = np.broadcast_to(table, probability.shape)
        possible = np.where(probability > 0, table, np.zeros((), table.dtype))
        return np.pad(np.take_along_axis(possible, order, axis=-1), padding)

    kept = {name: keep(table) for name, table in tables.items()}
    kept["discount"] = np.where(kept["terminal"], 0.0, kept["discount"])
    kept["successor"] = kept["successor"].astype(np.int32)
    return Outcomes(keep(probability), tails(keep(probability)), **kept)


def ended_at_absorbing_states(
    outcomes: Outcomes, start: np.ndarray, limited: bool
) -> tuple[Outcomes, np.ndarray]:
    """Ends the episode on entering a state that is never left and pays nothing.

    Otherwise all long-run visits would be there, and no error would count any other state.

    Args:
        outcomes: The outcomes of every action.
        start: [S] probabilities of an episode's first state.
        limited: Whether there is a time limit, which brings the other states back anyway.

    Returns:
        The changed outcomes, and the [S] mask of the states that now end an episode.

    Raises:
        ValueError: If an absorbing state keeps paying, and there is no time limit.
    """
    states = np.arange(len(start))
    going_on = (outcomes.probability > 0) & ~outcomes.terminal
    loops = going_on & (outcomes.successor == states[:, None, None])
    links = np.zeros((len(start), len(start)), bool)
    links[np.nonzero(going_on & ~loops)[0], outcomes.successor[going_on & ~loops]] = True
    entered = links[markov.reachable(links, start > 0)].any(axis=0)
    absorbing = entered & (loops | (outcomes.probability == 0)).all(axis=(1, 2))
    paying = absorbing & outcomes.reward.any(axis=(1, 2))
    if paying.any() and not limited:
        raise ValueError(
            f"state {paying.argmax()} is absorbing and keeps paying, so the behaviour would stay "
            "there and no error would count other states. Mark it as terminal, or pass time_limit"
        )
    ends = absorbing & ~paying & ~(limited & (start > 0))
    terminal = outcomes.terminal | (going_on & ends[outcomes.successor])
    return outcomes._replace(
        terminal=terminal, discount=np.where(terminal, 0.0, outcomes.discount)
    ), ends
