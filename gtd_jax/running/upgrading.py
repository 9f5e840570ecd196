"""Makes up for what the states in results of earlier releases lack. Nothing else knows of those.

`load` cannot do this: it has no algorithm to say which arrays are needed, and it changes no number.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np

from gtd_jax.control.agent import Agent
from gtd_jax.control.state import AgentState, stored_part
from gtd_jax.learner.algorithm import Algorithm, LearnerState
from gtd_jax.learner.network import Network
from gtd_jax.results.record import state_names
from gtd_jax.running.start_shapes import Arrays, StartShapes
from gtd_jax.tracing.types import Tree

if TYPE_CHECKING:
    import xarray as xr

ROWS = "state.replay.rows.transitions."


def upgraded(kept: "xr.Dataset", like: Tree) -> "xr.Dataset":
    """Kept states in the present form. `like` has the shapes of the state that goes on."""
    learner = stored_part(like)
    kept = _with_centres(kept, learner)
    if kept.attrs.get("gtd_jax_version") != "0.2.0" or not isinstance(learner, LearnerState):
        return kept
    return _with_masks(_from_0_2_0(kept, learner), learner)


def _with_centres(kept: "xr.Dataset", like: Tree) -> "xr.Dataset":
    """Values that were learned without a centre go on with one that stays at 0."""
    for path, leaf in jax.tree.leaves_with_path(like):
        name = f"state{jax.tree_util.keystr(path)}"
        scaling, found, part = name.partition(".scaling.centre.")
        if found and name not in kept and f"{scaling}.scaling.returns.count" in kept:
            value = np.full(leaf.shape, np.inf if part == "weight.total" else 0, leaf.dtype)
            kept = kept.assign({name: ([f"{name}_{axis}" for axis in range(leaf.ndim)], value)})
    return kept


def _with_masks(kept: "xr.Dataset", like: LearnerState) -> "xr.Dataset":
    """Adds the masks that a buffer of release 0.2.0 lacked where every action was available."""
    name = f"{ROWS}next_available"
    shapes = {
        f"state{jax.tree_util.keystr(k)}": v.shape for k, v in jax.tree.leaves_with_path(like)
    }
    if name in kept or name not in shapes:
        return kept
    return kept.assign({name: ((f"{name}_0", f"{name}_1"), np.ones(shapes[name], bool))})


def _from_0_2_0(kept: "xr.Dataset", like: LearnerState) -> "xr.Dataset":
    """Converts states of release 0.2.0, which learned all leaves and stored scaled rows.

    Each row was scaled by the statistics of its own time, which are lost. So the buffer is emptied.
    """
    needed = {f"state{path}" for path in _paths(like)}

    def is_unlearned(name: str) -> bool:
        """Whether it is the part of a trace or a moment for an array of θ that is no weight."""
        vectors = (name.removesuffix(path) for path in _paths(like.theta) if name.endswith(path))
        return name not in needed and any(
            other.startswith(vector) for vector in vectors for other in needed
        )

    kept = kept.drop_vars([name for name in state_names(kept) if is_unlearned(name)])
    if f"{ROWS}reward" not in kept or getattr(like, "scaling", None) is None:
        return kept
    emptied = [name for name in state_names(kept) if name.startswith((ROWS, "state.replay.count"))]
    return kept.assign({name: kept[name].copy(data=np.zeros_like(kept[name])) for name in emptied})


def _paths(tree: object) -> set[str]:
    return {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)}


def first_that_fits(
    cell: "xr.Dataset", algorithm: Algorithm, rebuild: Callable[[StartShapes], Tree]
) -> Tree:
    """Rebuilds the state of a result that does not record the shapes that it began with."""
    stored = {name: (cell[name].shape, cell[name].dtype.name) for name in state_names(cell)}
    cause = ValueError(
        f"the state in this result does not fit {algorithm.name}, or does not show what it takes "
        "as input. In that case, go on from it for a step with gtd.run(..., state=cell, steps=1)"
    )
    for shapes in _inferred(algorithm, stored):
        try:
            state = rebuild(shapes)
        except ValueError as error:
            cause = error
            continue
        if not isinstance(state, AgentState):
            return state
        spaces = dataclasses.replace(state.setup.spaces, shape=None)
        return state._replace(setup=dataclasses.replace(state.setup, spaces=spaces))
    raise cause


def _inferred(algorithm: Algorithm, stored: Arrays) -> Iterator[StartShapes]:
    """Shapes that may have given a stored state.

    They give the right pytree if the arrays fit it, but need not be the observations' own.
    """
    acts = isinstance(algorithm, Agent)
    network = algorithm.network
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


def _from_buffer(rows: Arrays, acts: bool, linear_weights: tuple[int, ...] | None) -> StartShapes:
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


def _network_shapes(network: Network, stored: Arrays) -> Iterator[tuple[tuple[int, ...], int]]:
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


def _for_network(algorithm: Algorithm, input_shape: tuple[int, ...], outputs: int) -> StartShapes:
    per_action = algorithm.values == "action" and outputs == 1
    actions = 2 if per_action else outputs
    weights = (math.prod(input_shape),)
    features = ((actions, *input_shape) if per_action else input_shape, "float")
    if isinstance(algorithm, Agent):
        return StartShapes({"example": features}, weights, actions, not per_action)
    suffix = ".rows" if per_action else ""
    scalar = ((), "float")
    fields = {f"phi{suffix}": features, f"next_phi{suffix}": features}
    fields |= {"reward": scalar, "discount": scalar}
    if actions > 1:
        fields |= {"action": ((), "int32"), "next_policy": ((actions,), "float")}
    return StartShapes({f"example.{path}": array for path, array in fields.items()}, weights)
