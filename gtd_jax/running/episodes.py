"""The returns and lengths of an agent's episodes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gtd_jax.numerics.sums import Sum
from gtd_jax.tracing.types import Array, Flag, Scalar


class Episodes(NamedTuple):
    """Tracks an agent's episodes, each as a [2] array of its undiscounted return and its length."""

    running: Sum
    first: Array  # the first one that finished; 0 if none has
    finished: Array  # the last one that did
    longest: Array  # the length of the longest that finished; 0 if none has

    @classmethod
    def none(cls) -> "Episodes":
        return cls(Sum.zero(2), jnp.zeros(2), jnp.zeros(2), jnp.zeros(()))

    def after(self, reward: Scalar, ended: Flag) -> "Episodes":
        running = self.running.plus(jnp.array([reward, 1], self.finished.dtype))
        return Episodes(
            jax.tree.map(lambda leaf: jnp.where(ended, 0, leaf), running),
            jnp.where(ended & (self.longest == 0), running.total, self.first),
            jnp.where(ended, running.total, self.finished),
            jnp.where(ended, jnp.maximum(self.longest, running.total[1]), self.longest),
        )

    @property
    def reported(self) -> Array:
        """The last finished episode, unless the running one has outlasted every finished one.

        The agent may then be stuck, so it gets the length so far, and the lower of the two returns.
        """
        so_far, length = self.running.total
        lower = jnp.where(self.longest > 0, jnp.minimum(so_far, self.finished[0]), so_far)
        return jnp.where(length > self.longest, jnp.array([lower, length]), self.finished)
