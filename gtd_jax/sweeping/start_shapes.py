"""The shapes that a run's first state was made from.

A result holds a state as named arrays. Starting the algorithm again on these shapes gives the
pytree that they belong in, with no need for the problem.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gtd_jax.control.actor_critic import ActorCritic
from gtd_jax.control.agent import Agent
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.encoder import NetworkEncoder
from gtd_jax.learner.network import Network
from gtd_jax.learner.observations import PerAction
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.sparse import Sparse
from gtd_jax.learner.transition import Transition
from gtd_jax.running import interaction
from gtd_jax.running.kept import ROWS
from gtd_jax.running.probing import Compatibility
from gtd_jax.tracing.fingerprints import fingerprint

Shape = tuple[int, ...]
Arrays = Mapping[str, tuple[Shape, str]]  # the shape and the dtype, by path


class StartShapes(NamedTuple):
    """The shapes that a run started from.

    Attributes:
        arrays: The shapes and dtypes of an agent's observation, under "example", or of a learner's
            transition, under names such as "example.phi".
        weights: The shape of the problem's initial weights.
        actions: How many actions an agent has, or their `Box`. None for a learner.
        image: Whether features with several axes are one input.
        network: A fingerprint of the network, if the algorithm has one.
    """

    arrays: Arrays
    weights: Shape
    actions: int | Box | None = None
    image: bool = False
    network: str = ""

    @classmethod
    def of(cls, compatibility: Compatibility) -> "StartShapes":
        """Reads the shapes of a run from its compatibility check."""
        problem, leaves = compatibility.problem, {"example": compatibility.example}
        arrays = {
            jax.tree_util.keystr(path, simple=True, separator="."): (leaf.shape, leaf.dtype.name)
            for path, leaf in jax.tree.leaves_with_path(leaves)
        }
        actions = interaction.actions_of(problem) if compatibility.spec.is_agent else None
        shapes = cls(arrays, problem.initial_weights.shape, actions, problem.encoder.image)
        code = shapes.fingerprint(compatibility.spec.algorithm, compatibility.state)
        return shapes._replace(network=code)

    def as_json(self) -> dict[str, Any]:
        """For a result's record."""
        if isinstance(box := self.actions, Box):
            return self._asdict() | {"actions": [box.low.tolist(), box.high.tolist()]}
        return self._asdict()

    @classmethod
    def read(cls, recorded: Mapping[str, Any]) -> "StartShapes":
        """The inverse of `as_json`."""
        shapes, actions = cls(**recorded), recorded["actions"]
        return shapes._replace(actions=Box(*actions)) if isinstance(actions, list) else shapes

    def fingerprint(self, algorithm: Algorithm, state: Any) -> str:
        """Returns a hash of what the algorithm's networks compute on such inputs, or ""."""
        state = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)
        example, observe = self.example(), NetworkEncoder(self.image).observe
        if isinstance(algorithm, ActorCritic):
            return _actor_critic_fingerprint(algorithm, state, example)
        if (network := algorithm.network) is None:
            return ""
        x = example.phi if self.actions is None else example
        return fingerprint(lambda theta, x: network.values(theta, observe(x)), state.theta, x)

    def example(self) -> Any:
        """The observation or the transition, without data. None if the learner needs neither."""
        if self.actions is not None:
            return self._features("example")
        fields = {path.split(".")[1] for path in self.arrays}
        arrays: dict[str, Any] = {name: self._features(f"example.{name}") for name in fields}
        return Transition(**arrays) if arrays else None

    def _features(self, path: str) -> Any:
        if path in self.arrays:
            shape, dtype = self.arrays[path]
            return jax.ShapeDtypeStruct(tuple(shape), jax.dtypes.canonicalize_dtype(dtype))
        if f"{path}.rows" in self.arrays:
            return PerAction(self._features(f"{path}.rows"))
        parts = self._features(f"{path}.indices"), self._features(f"{path}.values")
        return Sparse(*parts, self.weights[-1])


def _actor_critic_fingerprint(agent: ActorCritic, state: Any, observation: Any) -> str:
    """Takes in only the arrays that decide values and actions. Others may change their dtypes."""
    deciding = jax.tree.leaves((state.theta, state.actor, getattr(state, "scaling", None)))

    def outputs(arrays: list[Any], observation: Any) -> Any:
        traced = dict(zip(map(id, deciding), arrays, strict=True))
        with_arrays = jax.tree.map(lambda leaf: traced.get(id(leaf), leaf), state)
        return agent.policy(with_arrays, observation), agent.predict(with_arrays, observation)

    return fingerprint(outputs, deciding, observation)


def inferred(algorithm: Algorithm, stored: Arrays) -> Iterator[StartShapes]:
    """Shapes that may have given a stored state. Results of release 0.2.0 do not record them.

    They give the right pytree if the arrays fit it, but need not be the observations' own.
    """
    acts, network = isinstance(algorithm, Agent), algorithm.network
    rows = {
        name.removeprefix(ROWS): (shape[1:], dtype)
        for name, (shape, dtype) in stored.items()
        if name.startswith(ROWS)
    }
    if rows:
        yield _from_buffer(rows, acts, stored["state.theta"][0] if network is None else None)
    elif network:
        for input_shape, outputs in _network_shapes(network, stored):
            yield _for_network(algorithm, input_shape, outputs)
    elif "state.theta" in stored:
        weights = stored["state.theta"][0]
        observation = {"example": ((2, weights[-1]), "float")}
        yield StartShapes(observation, weights, 2) if acts else StartShapes({}, weights)


def _from_buffer(rows: Arrays, acts: bool, linear_weights: Shape | None) -> StartShapes:
    field = "next_phi_actions" if linear_weights and acts else "phi"
    features = {
        f"example{path.removeprefix(field).removesuffix('.rows')}": array
        for path, array in rows.items()
        if path.split(".")[0] == field
    }
    shape = next(iter(features.values()))[0]
    image = "phi" in rows and not linear_weights
    weights = linear_weights or (math.prod(shape) if image else shape[-1],)
    if not acts:
        return StartShapes({f"example.{path}": array for path, array in rows.items()}, weights)
    return StartShapes(features, weights, rows.get("next_policy", (shape,))[0][0], image)


def _network_shapes(network: Network, stored: Arrays) -> Iterator[tuple[Shape, int]]:
    """The inputs and numbers of outputs for which a network has weights of the stored shapes."""
    shapes = sorted(shape for name, (shape, _) in stored.items() if name.startswith("state.theta"))
    sizes = sorted({1, *itertools.chain(*shapes)})
    scaled = stored.get("state.scaling.observations.mean.total")
    for input_shape in [scaled[0]] if scaled else [(size,) for size in sizes]:
        for outputs in sizes:
            x = jax.ShapeDtypeStruct(input_shape, np.float32)
            try:
                drawn = jax.eval_shape(
                    lambda x, n=outputs: network.init(jax.random.key(0), x, n), x
                )
            except (TypeError, ValueError):
                continue
            if sorted(leaf.shape for leaf in jax.tree.leaves(drawn)) == shapes:
                yield input_shape, outputs


def _for_network(algorithm: Algorithm, input_shape: Shape, outputs: int) -> StartShapes:
    per_action = algorithm.values == "action" and outputs == 1
    actions, weights = 2 if per_action else outputs, (math.prod(input_shape),)
    features = ((actions, *input_shape) if per_action else input_shape, "float")
    if isinstance(algorithm, Agent):
        return StartShapes({"example": features}, weights, actions, not per_action)
    suffix, scalar = ".rows" * per_action, ((), "float")
    fields = {f"phi{suffix}": features, f"next_phi{suffix}": features}
    fields |= {"reward": scalar, "discount": scalar}
    if actions > 1:
        fields |= {"action": ((), "int32"), "next_policy": ((actions,), "float")}
    return StartShapes({f"example.{path}": array for path, array in fields.items()}, weights)
