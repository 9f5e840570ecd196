"""`gtd.save_state` and `gtd.load_state`, which keep one whole state in a file."""

import os
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from gtd_jax.results.storage import load, save
from gtd_jax.running.start import arrays_by_path, check_shapes
from gtd_jax.tracing.dtypes import cast, dtypes_of, with_raw_keys, with_typed_keys

AnyState = TypeVar("AnyState")
_MARK = "gtd_jax_state"


def save_state(state: object, path: str | os.PathLike[str]) -> None:
    """Writes the whole state of an agent or a learner to a file, without pickle.

    The file has the format of `gtd.save`, so every later release reads it. It holds no code and no
    hyper-parameters.

    Args:
        state: From `start`, `init`, `update`, `gtd.run` or `gtd.state_of`.
        path: The file to write. An existing one is replaced whole or not at all.

    Raises:
        ValueError: If the state holds anything but arrays and numbers.
        OSError: If the file cannot be written.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> agent = gtd.deep.stream_ac(gtd.networks.mlp([8]))
        >>> gtd.save_state(agent.start(agent.params(), jax.random.key(0), [0.0, 1], 3), "agent.nc")
    """
    variables = {}
    for name, leaf in arrays_by_path(state).items():
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise ValueError(
                f"save_state takes a state whose leaves are arrays, but {name} is a "
                f"{type(leaf).__name__}. For the result of a sweep, use gtd.save or gtd.state_of"
            )
        variables[name] = [f"{name}_{axis}" for axis in range(np.ndim(leaf))], np.asarray(leaf)
    save(xr.Dataset(variables, attrs={_MARK: 1}), path)


def load_state(path: str | os.PathLike[str], *, like: AnyState) -> AnyState:
    """Reads a state that `gtd.save_state` wrote.

    Args:
        path: The file to read.
        like: A new state of the same algorithm on the same observations and actions, as `start` or
            `init` makes it. It gives the structure, and none of its numbers are used.

    Returns:
        The saved state, in the structure of `like`.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is damaged or holds no state, or if its arrays have other names or
            shapes than those of `like`.

    Examples:
        >>> import gtd_jax as gtd, jax.numpy as jnp
        >>> params = gtd.tdc.params(alpha=0.1)
        >>> gtd.save_state(gtd.tdc.init(params, jnp.ones(2)), "learner.nc")
        >>> gtd.load_state("learner.nc", like=gtd.tdc.init(params, jnp.zeros(2))).theta.tolist()
        [1.0, 1.0]
    """
    stored = load(path)
    if not (isinstance(stored, xr.Dataset) and _MARK in stored.attrs):
        raise ValueError(
            f"{os.fspath(path)!r} was not written by gtd.save_state. Read it with gtd.load, and "
            "take a run's state from it with gtd.state_of"
        )
    expected = arrays_by_path(like)
    check_shapes(
        {str(name): array.shape for name, array in stored.data_vars.items()},
        {name: np.shape(leaf) for name, leaf in expected.items()},
        "Make `like` with the algorithm, the hyper-parameters and the spaces of the saved state",
    )
    # The dtypes are the saved ones, since a leaf may start as the int 0 and hold floats later.
    leaves = [jnp.asarray(stored[name].values) for name in expected]
    state = with_typed_keys(jax.tree.unflatten(jax.tree.structure(with_raw_keys(like)), leaves))
    return cast(state, dtypes_of(state))
