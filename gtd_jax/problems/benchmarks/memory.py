"""Two problems that cannot be solved without memory."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.machine import fits_memory
from gtd_jax.problems.recipe import recorded
from gtd_jax.problems.simulated.environment import from_environment
from gtd_jax.problems.simulated.simulator import SimulatedProblem
from gtd_jax.problems.streams.reading import from_stream
from gtd_jax.problems.streams.stream import Stream
from gtd_jax.tracing.types import Array, Key

_CUE_STEPS = 4  # a distractor lasts as long
_SIGNAL_STEPS = 2
_PAUSE = 80, 120  # from the start of a signal to the next trial
_NORTH, _EAST, _SOUTH, _WEST = range(4)


@recorded
def trace_conditioning(
    steps: int = 100_000, *, interval: int = 10, distractors: int = 10, seed: int = 0
) -> Stream:
    """Makes a stream in which a cue foretells a signal, but is gone before that comes.

    A trial begins with four steps of the cue. The signal starts `interval` steps after the cue did,
    give or take a third, and lasts for two. The next trial starts 80 to 120 steps later. The
    distractors come at random, and look like cues (Rafiee et al. 2022).

    Args:
        steps: The length of one pass.
        interval: The mean delay of the signal. The discount is 1 − 1/`interval`.
        distractors: How many there are. Number j starts with chance 1/(10j) on each step.
        seed: Draws the stream, which is the same for every run of a sweep.

    Returns:
        A stream whose columns are the signal, the cue and the distractors. The signal is the
        cumulant.

    Raises:
        ValueError: If a count is not a whole number in its range, or the stream is too short to
            show any return.

    Examples:
        >>> import gtd_jax as gtd
        >>> stream = gtd.problems.trace_conditioning(1000)
        >>> stream.steps, stream.observations.shape
        (1000, (1001, 12))
    """
    rows = inputs.count("steps", steps) + 1
    interval = inputs.count("interval", interval)
    columns = 2 + inputs.count("distractors", distractors, least=0)
    fits_memory(24 * rows * columns, "the stream", "Lower steps")
    random = np.random.RandomState(inputs.count("seed", seed, least=0))
    table = np.zeros((rows, columns), np.float32)

    cue = 0
    while cue < rows:
        signal = cue + interval + random.randint(-(interval // 3), interval // 3 + 1)
        table[cue : cue + _CUE_STEPS, 1] = 1
        table[signal : signal + _SIGNAL_STEPS, 0] = 1
        cue = signal + random.randint(_PAUSE[0], _PAUSE[1] + 1)
    for number, column in enumerate(table.T[2:], 1):
        free = 0  # the first step on which it may start
        while (start := free + random.geometric(1 / (10 * number)) - 1) < rows:
            column[start : start + _CUE_STEPS] = 1
            free = start + _CUE_STEPS + 1
    return from_stream(table, table[:, 0], 1 - 1 / interval)


@dataclasses.dataclass(frozen=True)
class _TMaze:
    """Its state is the cell, and the action that leads from the last cell to the goal."""

    num_actions: ClassVar[int] = 4

    length: int

    def reset(self, key: Key) -> tuple[tuple[Array, Array], Array]:
        state = jnp.int32(0), jnp.where(jax.random.bernoulli(key), _NORTH, _SOUTH)
        return state, self._observation(*state)

    def step(
        self, key: Key, state: tuple[Array, Array], action: Array
    ) -> tuple[tuple[Array, Array], Array, Array, Array, bool]:
        cell, goal = state
        move = jnp.where(action == _EAST, 1, 0) - jnp.where(action == _WEST, 1, 0)
        reached = jnp.clip(cell + move, 0, self.length)
        turned = (cell == self.length) & (move == 0)
        reward = jnp.where(turned & (action == goal), 4.0, jnp.where(reached == cell, -0.1, 0.0))
        return (reached, goal), self._observation(reached, goal), reward, turned, False

    def _observation(self, cell: Array, goal: Array) -> Array:
        sign = jnp.where(goal == _NORTH, jnp.array([0.0, 1, 1]), jnp.array([1.0, 1, 0]))
        later = jnp.where(cell == self.length, jnp.array([0.0, 1, 0]), jnp.array([1.0, 0, 1]))
        return jnp.where(cell == 0, sign, later)


@recorded
def t_maze(length: int = 10, *, discount: float = 0.98) -> SimulatedProblem:
    """Makes a corridor whose first cell shows which way to turn at its end (Bakker 2001).

    The actions are north, east, south and west. The first cell shows 011 if the goal is north, and
    110 if it is south. The corridor shows 101, and its last cell 010. Turning there ends the
    episode, and pays 4 for the right way or −0.1 for the wrong one. Hitting a wall pays −0.1 too.

    Args:
        length: The number of steps from the first cell to the last.
        discount: The discount γ.

    Returns:
        A problem for agents, whose episodes are truncated after 20 × `length` steps. The best
        return is 4 with memory, and 1.95 on average without.

    Raises:
        ValueError: If `length` is not a positive integer, or `discount` is outside [0, 1].

    Examples:
        >>> import gtd_jax as gtd
        >>> maze = gtd.problems.t_maze(5)
        >>> maze.actions, maze.time_limit
        (4, 100)
    """
    length = inputs.count("length", length, most=10**8)
    return from_environment(_TMaze(length), discount=discount, time_limit=20 * length)
