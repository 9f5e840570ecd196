"""Adapters for the modules of Flax and Equinox."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import jax

from gtd_jax.checks import inputs
from gtd_jax.learner.network import Network
from gtd_jax.tracing.types import Array, Key, Tree

if TYPE_CHECKING:
    from flax import linen, nnx

Module = TypeVar("Module", bound=Callable[..., Array])
LinenModule = TypeVar("LinenModule", bound="linen.Module")


def from_linen(
    module: LinenModule,
    *,
    input_dtype: type | None = None,
    hidden: Callable[[LinenModule, Array], Array] | None = None,
) -> Network:
    """Makes a network of a module of `flax.linen`. Only its "params" are learned.

    Args:
        module: Maps one input to the vector of outputs.
        input_dtype: As in `gtd.Network`. An embedding needs `int`.
        hidden: `(module, x) -> [units]`, the input of the last layer, such as one of the module's
            methods. A head needs it.

    Returns:
        A `Network` whose weights are the module's variables.

    Raises:
        ValueError: If `module` is no module of `flax.linen`, or `gtd.Network` refuses an option.

    Examples:
        >>> import gtd_jax as gtd
        >>> from flax import linen
        >>> gtd.networks.from_linen(linen.Dense(2))
        <Network network>
    """
    from flax import linen

    if not isinstance(module, linen.Module):
        raise ValueError(f"module must be a module of flax.linen, as Dense(2) is, got {module!r}")
    return Network(
        lambda key, x, outputs: module.init(key, x),
        module.apply,
        input_dtype=input_dtype,
        hidden=hidden and functools.partial(module.apply, method=inputs.function("hidden", hidden)),
        trainable=lambda path: path.startswith("params/"),
    )


def from_nnx(
    make: Callable[["nnx.Rngs"], Module],
    *,
    input_dtype: type | None = None,
    hidden: Callable[[Module, Array], Array] | None = None,
) -> Network:
    """Makes a network of a module of `flax.nnx`. Only its `nnx.Param` variables are learned.

    Args:
        make: `rngs -> module`, so that each seed draws its own weights. The module maps one input
            to the vector of outputs.
        input_dtype: As in `gtd.Network`. An embedding needs `int`.
        hidden: `(module, x) -> [units]`, the input of the last layer. A head needs it.

    Returns:
        A `Network` whose weights are the module's `nnx.state`.

    Raises:
        ValueError: If `make` is a module already, or `gtd.Network` refuses an option.

    Examples:
        >>> import gtd_jax as gtd
        >>> from flax import nnx
        >>> gtd.networks.from_nnx(lambda rngs: nnx.Linear(4, 2, rngs=rngs))
        <Network network>
    """
    from flax import nnx

    if isinstance(make, nnx.Module):
        raise ValueError("make must draw a module, as in lambda rngs: nnx.Linear(4, 2, rngs=rngs)")
    graph = nnx.graphdef(inputs.function("make", make)(nnx.Rngs(0)))
    return _of_module(
        lambda key: nnx.state(make(nnx.Rngs(key))),
        lambda weights: nnx.merge(graph, weights),
        input_dtype,
        hidden,
    )


def from_equinox(
    make: Callable[[Key], Module],
    *,
    input_dtype: type | None = None,
    hidden: Callable[[Module, Array], Array] | None = None,
    trainable: Callable[[str], bool] = lambda path: True,
) -> Network:
    """Makes a network of a module of Equinox.

    Args:
        make: `key -> module`, so that each seed draws its own weights. The module maps one input
            to the vector of outputs.
        input_dtype: As in `gtd.Network`. An embedding needs `int`.
        hidden: `(module, x) -> [units]`, the input of the last layer. A head needs it.
        trainable: Whether the floats at a path such as "layers/0/weight" are learned.

    Returns:
        A `Network` whose weights are the module's arrays.

    Raises:
        ValueError: If `make` is a module already, or `gtd.Network` refuses an option.

    Examples:
        >>> import equinox as eqx, gtd_jax as gtd
        >>> gtd.networks.from_equinox(lambda key: eqx.nn.MLP(4, 2, 32, 2, key=key))
        <Network network>
    """
    import equinox as eqx

    if isinstance(make, eqx.Module):
        raise ValueError("make must draw a module, as in lambda key: eqx.nn.Linear(4, 2, key=key)")
    _, rest = eqx.partition(inputs.function("make", make)(jax.random.key(0)), eqx.is_array)
    return _of_module(
        lambda key: eqx.filter(make(key), eqx.is_array),
        lambda weights: eqx.combine(weights, rest),
        input_dtype,
        hidden,
        trainable,
    )


def _of_module(
    draw: Callable[[Key], Tree],
    module_with: Callable[[Tree], Module],
    input_dtype: type | None,
    hidden: Callable[[Module, Array], Array] | None,
    trainable: Callable[[str], bool] = lambda path: True,
) -> Network:
    """Makes a network of a module that holds its own weights."""
    if hidden is not None:
        inputs.function("hidden", hidden)
    return Network(
        lambda key, x, outputs: draw(key),
        lambda weights, x: module_with(weights)(x),
        input_dtype=input_dtype,
        hidden=hidden and (lambda weights, x: hidden(module_with(weights), x)),
        trainable=trainable,
    )
