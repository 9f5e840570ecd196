"""The shapes that a run's first state was made from.

A result holds a state as named arrays. Starting the algorithm again on these shapes gives the
pytree that they belong in, with no need for the problem.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from gtd_jax.learner.observations import PerAction
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.sparse import Sparse
from gtd_jax.learner.transition import Transition
from gtd_jax.results.record import Json
from gtd_jax.running.adapters import Adapter, Example
from gtd_jax.tracing.fingerprints import fingerprint_of_jaxpr, recorded
from gtd_jax.tracing.types import Tree

Arrays = Mapping[str, tuple[tuple[int, ...], str]]  # the shape and the dtype, by path


class StartShapes(NamedTuple):
    """An `Example` as a result records it.

    Attributes:
        arrays: The shapes and dtypes of an agent's observation, under "example", or of a learner's
            transition, under names such as "example.phi".
        weights: The shape of the problem's initial weights.
        actions: How many actions an agent has, or their `Box`. None for a learner.
        image: Whether features with several axes are one input.
        network: A fingerprint of the network, if the algorithm has one.
        masks: Whether some actions are not always available.
    """

    arrays: Arrays
    weights: tuple[int, ...]
    actions: int | Box | None = None
    image: bool = False
    network: str = ""
    masks: bool = False

    @classmethod
    def of(cls, example: Example, network: str) -> "StartShapes":
        arrays = {
            jax.tree_util.keystr(path, simple=True, separator="."): (leaf.shape, leaf.dtype.name)
            for path, leaf in jax.tree.leaves_with_path({"example": example.experience})
        }
        weights = example.weights.shape
        return cls(arrays, weights, example.actions, example.image, network, example.masks)

    def as_json(self) -> Json:
        if isinstance(box := self.actions, Box):
            return self._asdict() | {"actions": [box.low.tolist(), box.high.tolist()]}
        return self._asdict()

    @classmethod
    def read(cls, fields: Any) -> "StartShapes":
        """The inverse of `as_json`."""
        shapes = cls(**fields)
        actions = fields["actions"]
        return shapes._replace(actions=Box(*actions)) if isinstance(actions, list) else shapes

    def example(self) -> Example:
        """The inverse of `of`, without data."""
        if self.actions is not None:
            experience = self._features("example")
        else:
            names = {path.split(".")[1] for path in self.arrays}
            fields = {name: self._features(f"example.{name}") for name in names}
            experience = Transition(**fields) if fields else None
        weights = jax.ShapeDtypeStruct(tuple(self.weights), jax.dtypes.canonicalize_dtype(float))
        return Example(experience, weights, self.actions, self.masks, self.image)

    def _features(self, path: str) -> Any:
        if path in self.arrays:
            shape, dtype = self.arrays[path]
            return jax.ShapeDtypeStruct(tuple(shape), jax.dtypes.canonicalize_dtype(dtype))
        if f"{path}.rows" in self.arrays:
            return PerAction(self._features(f"{path}.rows"))
        indices = self._features(f"{path}.indices")
        return Sparse(indices, self._features(f"{path}.values"), self.weights[-1])


def network_fingerprint(adapter: Adapter, state: Tree, example: Example) -> str:
    """A hash of what an algorithm's networks compute, or "" if it has none."""
    values = adapter.values
    policy = adapter.policy
    if not (values and (adapter.algorithm.network or policy)):
        return ""

    def outputs(state: Tree, observation: Tree) -> Tree:
        return values(state)(observation), policy and policy(state, observation, None)

    # Arrays that decide no output may differ with the hyper-parameters, as a buffer does.
    state = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)
    traced = jax.make_jaxpr(outputs)(state, example.observation)
    return recorded(fingerprint_of_jaxpr(traced, with_inputs=False))
