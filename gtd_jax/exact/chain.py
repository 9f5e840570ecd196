"""Every step that a finite problem's sampler can take, as a Markov chain.

A node holds what the past says about the next transition. That is the state, and also the action if
the update has already seen it as `next_phi_sampled`. With a time limit, it holds the episode step.
"""

from typing import NamedTuple

import numpy as np

from gtd_jax.problems.finite import markov
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.tracing.types import Array

MOST_ENTRIES = 2**26  # The limit on the size of the maps, and of the moments on all the edges.


class Kinds(NamedTuple):
    """The distinct transitions, as indices into the problem's tables."""

    state: Array
    action: Array
    outcome: Array
    other_action: Array  # the next action, or that of a second sample
    other_outcome: Array
    truncated: Array


class Chain(NamedTuple):
    """Edges between N nodes. The destination N means a restart."""

    source: np.ndarray
    destination: np.ndarray
    probability: np.ndarray
    kind: np.ndarray
    start: np.ndarray  # [N]
    frequency: np.ndarray  # [N], the long-run share of visits to each node

    def recurrent(self) -> "Chain":
        """Drops the nodes that are visited only finitely often."""
        keep = self.frequency > 0
        new_index = np.append(np.cumsum(keep) - 1, keep.sum())
        edges = keep[self.source]
        source, destination = new_index[self.source[edges]], new_index[self.destination[edges]]
        return Chain(
            source,
            destination,
            self.probability[edges],
            self.kind[edges],
            self.start[keep],
            self.frequency[keep],
        )

    def renumbered(self) -> "Chain":
        """Numbers the kinds that occur from 0, in their order."""
        return self._replace(kind=np.unique(self.kind, return_inverse=True)[1])

    def moves(self) -> np.ndarray:
        """Gives the probabilities [to, from] of a step between nodes, restarts included."""
        flow = np.zeros((len(self.start) + 1, len(self.start)))
        np.add.at(flow, (self.destination, self.source), self.probability)
        return flow[:-1] + np.outer(self.start, flow[-1])


def count_kinds(problem: FiniteProblem, sampled: bool) -> int:
    """Bounds the number of distinct transitions from above, without listing them."""
    possible = problem.outcomes.probability > 0
    others = possible.shape[1] if problem.values == "action" else possible.sum(axis=(1, 2)).max()
    return int(possible.sum() * (others if sampled else 1))


def enumerate_steps(problem: FiniteProblem, sampled: bool) -> tuple[Kinds, Chain]:
    """Lists the distinct transitions, and builds the chain that samples them.

    `sampled` says whether the update reads `next_phi_sampled` or its discount.
    """
    outcomes = problem.outcomes
    mu = problem.behaviour.probability
    actions = mu.shape[1]
    by_pair = sampled and problem.values == "action"
    chance = mu[..., None, None, None] * outcomes.probability[..., None, None]
    if by_pair:
        chance = (chance > 0) * (outcomes.probability[..., None] * mu[outcomes.successor])[
            ..., None
        ]
    elif sampled:
        chance = (
            chance * (problem.target.probability[..., None] * outcomes.probability)[:, None, None]
        )
    index = np.nonzero(chance)
    state, action, outcome, other_action, _ = index
    source = state
    destination = outcomes.successor[state, action, outcome]
    start = problem.start
    if by_pair:
        source, destination = state * actions + action, destination * actions + other_action
        start = (start[:, None] * mu).ravel()
    nodes = len(start)
    probability = chance[index]
    destination = np.where(outcomes.terminal[state, action, outcome], nodes, destination)

    flow = np.zeros((nodes, nodes + 1))
    np.add.at(flow, (source, destination), probability)
    moves = flow[:, :-1]
    ends = flow[:, -1]
    kind = np.arange(len(source))
    if (limit := problem.time_limit) is None:
        frequency = markov.visit_frequencies(moves, ends, start, None)
        chain = Chain(source, destination, probability, kind, start, frequency)
        return Kinds._make([*index, np.zeros(len(kind), bool)]), chain

    occupancy = [start]
    for _ in range(limit - 1):
        occupancy.append(occupancy[-1] @ moves)
    episode_step = np.arange(limit)[:, None]
    ended = destination == nodes
    last = episode_step == limit - 1
    chain = Chain(
        (source + episode_step * nodes).ravel(),
        np.where(ended | last, limit * nodes, destination + (episode_step + 1) * nodes).ravel(),
        np.tile(probability, limit),
        (kind + last * len(kind)).ravel(),
        np.pad(start, (0, (limit - 1) * nodes)),
        np.ravel(occupancy) / np.sum(occupancy),
    )
    return Kinds._make([*np.tile(index, 2), np.append(np.zeros_like(ended), ~ended)]), chain
