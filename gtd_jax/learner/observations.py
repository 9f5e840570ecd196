"""Observations that have parts, such as dicts and tuples, and those with a row for each action."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.learner.sparse import Features, Sparse, densify
from gtd_jax.tracing.dtypes import is_float
from gtd_jax.tracing.types import Array, Tree

T = TypeVar("T")
PartShapes: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]  # by name, in their order


class PerAction(NamedTuple):
    """Marks an array as a row of features for each action, so that it is not taken for an image.

    Pass one to an agent as its observation, or return one from a problem's `features`. A network
    then has one output, and is applied to each row.

    Attributes:
        rows: [A, n]. Row a is φ(s, a).

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> agent, x = gtd.deep.q_lambda(gtd.networks.linear()), gtd.PerAction(jax.numpy.eye(2, 5))
        >>> agent.start(agent.params(alpha=0.1), jax.random.key(0), x, actions=2).theta.shape
        (5, 1)
    """

    rows: Array


@dataclasses.dataclass(frozen=True, eq=False)
class ActionFeatureMap:
    """A feature map that is known to give a row for each action, though as a plain array."""

    function: Callable[[Tree], Features]

    def __post_init__(self) -> None:
        vars(self)["__name__"] = self.function.__name__  # by which a record names it

    def __call__(self, observation: Tree) -> Features:
        return self.function(observation)


ROWS_OR_IMAGE = (
    "could be a row of features for each action, or an image with as many rows as there are "
    "actions. Write gtd.PerAction(rows) for the first, or image[..., None] for the second"
)


def unmarked(features: T | PerAction) -> T | Array:
    """Returns the rows of a `PerAction`, and any other features as they are."""
    return features.rows if isinstance(features, PerAction) else features


def is_whole_number(observation: Features | jax.ShapeDtypeStruct) -> bool:
    """Whether an observation is a single integer or flag, as the number of a state is."""
    if isinstance(observation, Sparse):
        return False
    return observation.size == 1 and observation.dtype.kind in "biu"


def as_pytree(observation: Tree) -> Tree:
    """Turns the mappings that JAX cannot look into, such as a `UserDict`, into dicts."""
    return jax.tree.map(
        lambda leaf: as_pytree(dict(leaf)) if isinstance(leaf, Mapping) else leaf, observation
    )


def has_parts(observation: Tree) -> bool:
    """Whether an observation is a container, and not one array or a list of its numbers."""
    if observation is None or isinstance(observation, Sparse | PerAction | list):
        return False
    return isinstance(observation, Mapping) or not jax.tree_util.all_leaves([observation])


def part_shapes(observation: Tree) -> PartShapes:
    """Lists the parts in the order in which they are joined. A plain array has none."""
    parts = _parts(observation) if has_parts(observation) else {}
    return tuple((name, part.shape) for name, part in parts.items() if name)


def joined(observation: Tree, like: PartShapes = (), name: str = "the observation") -> Array:
    """Joins the parts into a vector. A single part keeps its shape.

    Args:
        observation: Any mapping's parts come in the order of their keys, however it was filled.
        like: If the observation has parts, they must be these, and are put in this order.
        name: What the observation is called in errors.
    """
    named = _parts(observation)
    if like and "" not in named:
        _check_same(name, {key: part.shape for key, part in named.items()}, dict(like))
        named = {key: named[key] for key, _ in like}
    parts = list(named.values())
    if any(map(is_float, parts)):
        parts = [part.astype(float) for part in parts]
    return parts[0] if len(parts) == 1 else jnp.concatenate([part.ravel() for part in parts])


def arranged(name: str, observation: Tree, like: Tree) -> Tree:
    """Puts the parts of an observation into containers like those of another, by their names."""
    if len({jax.tree.structure(observation), jax.tree.structure(like)}) == 1:
        return observation
    parts, expected = _by_name(observation), _by_name(like)
    _check_same(name, *(jax.tree.map(np.shape, named) for named in (parts, expected)))
    return jax.tree.unflatten(jax.tree.structure(like), [parts[key] for key in expected])


def _check_same(name: str, found: Mapping[str, object], expected: Mapping[str, object]) -> None:
    if found != expected:
        raise ValueError(f"{name} has the parts {found}, but must have the parts {expected}")


def _by_name(tree: Tree, is_leaf: Callable[[Tree], bool] | None = None) -> dict[str, Tree]:
    leaves = jax.tree.leaves_with_path(tree, is_leaf)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
    if len(named) < len(leaves):
        raise ValueError(f"two parts of an observation have the same name, among {list(named)}")
    return named


def _parts(observation: Tree) -> dict[str, Array]:
    named = _by_name(densify(_with_dicts(observation)), is_written_array)
    return {name: jnp.atleast_1d(jnp.asarray(part)) for name, part in named.items()}


def _with_dicts(tree: Tree) -> Tree:
    """JAX sorts the keys of a dict, but not those of an `OrderedDict`."""
    if isinstance(tree, Mapping):
        return {key: _with_dicts(part) for key, part in tree.items()}
    return jax.tree.map(
        lambda node: _with_dicts(node) if isinstance(node, Mapping) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Mapping),
    )


def is_written_array(node: Tree) -> bool:
    """Whether it is a list or a tuple of numbers, or a list of such lists of one length."""
    if not (isinstance(node, list) or type(node) is tuple):  # a named tuple has parts
        return False
    if type(node) is list and all(type(entry) is list for entry in node):
        return len(set(map(len, node))) == 1 and all(map(is_written_array, node))
    return not any(isinstance(x, list) or has_parts(x) or np.shape(x) for x in node)
