"""The built-in networks that have no memory."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.learner.network import Network
from gtd_jax.tracing.types import Array, Key

Activation = Callable[[Array], Array]
_FILTERS = 16
_SIDE = 3  # of a filter
_UNITS = 128


class Layer(NamedTuple):
    matrix: Array  # [inputs, units]
    bias: Array


def as_built_in(network: Network) -> Network:
    """Marks a network whose code is all ours or JAX's, so that no run looks for edits to it."""
    object.__setattr__(network, "built_in", True)
    return network


# Each call traces a rule anew to notice edits. JAX keeps the trace of what is jitted here.
@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _layer(key: Key, fan_in: int, units: int, sparsity: float, biased: bool) -> Layer:
    """Draws a layer uniformly in ±1/√n, where n is `fan_in`.

    Each unit has ⌈sparsity·n⌉ weights of 0, but always at least one that is not.
    """
    keys = jax.random.split(key, 3)
    bound = 1 / math.sqrt(fan_in)
    # Drawing in ±1 rounds nothing, so the weights are the same with or without fused multiply-adds.
    matrix = bound * jax.random.uniform(keys[0], (fan_in, units), jnp.float32, -1, 1)
    bias = bound * jax.random.uniform(keys[1], (units,), jnp.float32, -1, 1) * biased
    if zeros := min(math.ceil(round(sparsity * fan_in, 6)), fan_in - 1):
        rows = jnp.broadcast_to(jnp.arange(fan_in)[:, None], matrix.shape)
        matrix *= jax.random.permutation(keys[2], rows, independent=True) >= zeros
    return Layer(matrix.astype(float), bias.astype(float))


@jax.jit
def _normalised(x: Array) -> Array:
    centred = x - x.mean()
    return centred * jax.lax.rsqrt(jnp.mean(centred * centred) + 1e-5)


def _hidden(layers: Sequence[Layer], x: Array, norms: int, activation: Activation) -> Array:
    """Applies all layers but the last to `x`. The first `norms` of them have a layer norm."""
    for number, (matrix, bias) in enumerate(layers[:-1]):
        x = x @ matrix + bias
        x = activation(_normalised(x) if number < norms else x).ravel()
    return x


def _layered(
    name: str,
    init: Callable[[Key, Array, int], list[Layer]],
    hidden: Callable[[Sequence[Layer], Array], Array],
) -> Network:
    """Makes the network whose last layer is linear in `hidden`."""

    def apply(layers: Sequence[Layer], x: Array) -> Array:
        return hidden(layers, x) @ layers[-1].matrix + layers[-1].bias

    return Network(init, apply, name, input_dtype=float, hidden=hidden)


def _layers(key: Key, shapes: Sequence[tuple[int, int]], sparsity: float) -> list[Layer]:
    # A scaled first observation is exactly 0. With biases of 0, a layer norm would then see no
    # variance, and each would multiply the first gradient by 316.
    keys = jax.random.split(key, len(shapes))
    return [
        _layer(keys[i], *shape, sparsity, i + 1 < len(shapes)) for i, shape in enumerate(shapes)
    ]


def mlp(
    hidden: Sequence[int],
    *,
    layer_norm: bool | Literal["first"] = "first",
    activation: Activation = jax.nn.leaky_relu,
    sparsity: float = 0.0,
) -> Network:
    """Builds a network of fully connected layers on the flattened input.

    Args:
        hidden: The number of units in each hidden layer.
        layer_norm: Which hidden layers to normalise: the "first", all (True) or none (False). The
            norm comes before the activation, and has no scale or shift.
        activation: The activation function of the hidden layers.
        sparsity: The share of each unit's weights that start at 0.

    Returns:
        A `Network` with a linear output layer. The learner decides how many outputs it has.

    Raises:
        ValueError: If a size is not a positive integer, `layer_norm` is none of its three values, a
            normalised layer has only one unit, `activation` cannot be called, or `sparsity` is
            outside [0, 1].

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> network, x = gtd.networks.mlp([32, 32]), jax.numpy.ones(4)
        >>> network.apply(network.init(jax.random.key(0), x, 2), x).shape
        (2,)
    """
    sizes = tuple(inputs.count("hidden", size) for size in np.atleast_1d(hidden).tolist())
    if layer_norm not in (True, False, "first"):
        raise ValueError(f"layer_norm must be True, False or 'first', got {layer_norm!r}")
    norms = {"first": 1, True: len(sizes), False: 0}[layer_norm]
    if 1 in sizes[:norms]:
        raise ValueError("a layer norm makes a layer of one unit constant; pass layer_norm=False")
    activation = inputs.function("activation", activation)
    return _mlp(sizes, norms, activation, inputs.fraction("sparsity", sparsity))


@functools.lru_cache(maxsize=256)
def _mlp(hidden: tuple[int, ...], norms: int, activation: Activation, sparsity: float) -> Network:
    def init(key: Key, x: Array, outputs: int) -> list[Layer]:
        return _layers(key, list(itertools.pairwise([np.size(x), *hidden, outputs])), sparsity)

    network = _layered(
        "mlp", init, lambda layers, x: _hidden(layers, jnp.ravel(x), norms, activation)
    )
    from_jax = any(activation is f for module in (jax.nn, jnp) for f in vars(module).values())
    return as_built_in(network) if from_jax else network


def minatar(*, sparsity: float = 0.9) -> Network:
    """Builds a small convolutional network for images: 16 filters of 3 × 3, then 128 units.

    Both layers have a layer norm and a leaky ReLU (Young and Tian 2019; Elsayed et al. 2024).

    Args:
        sparsity: The share of each unit's weights that start at 0.

    Returns:
        A `Network` whose input has the shape [height, width, channels].

    Raises:
        ValueError: If `sparsity` is outside [0, 1]. The network raises it for an input that does
            not have three axes, or is smaller than 3 × 3.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> network, image = gtd.networks.minatar(), jax.numpy.ones((10, 10, 4))
        >>> layers = jax.eval_shape(lambda key: network.init(key, image, 3), jax.random.key(0))
        >>> [layer.matrix.shape for layer in layers]
        [(36, 16), (1024, 128), (128, 3)]
    """
    return _minatar(inputs.fraction("sparsity", sparsity))


@functools.lru_cache(maxsize=256)
def _minatar(sparsity: float) -> Network:
    def init(key: Key, x: Array, outputs: int) -> list[Layer]:
        positions, patch_size = jax.eval_shape(_patches, x).shape
        shapes = [(patch_size, _FILTERS), (positions * _FILTERS, _UNITS), (_UNITS, outputs)]
        return _layers(key, shapes, sparsity)

    def hidden(layers: Sequence[Layer], x: Array) -> Array:
        return _hidden(layers, _patches(x), 2, jax.nn.leaky_relu)

    return as_built_in(_layered("minatar", init, hidden))


def _patches(image: Array) -> Array:
    """Cuts out patches, [positions, 3 · 3 · channels], so a convolution is one matrix product."""
    if image.ndim != 3 or min(image.shape[:2]) < _SIDE:
        raise ValueError(
            f"minatar needs an image of shape (height, width, channels), got {image.shape}"
        )
    height, width = (size - _SIDE + 1 for size in image.shape[:2])
    shifted = [image[i : i + height, j : j + width] for i, j in np.ndindex(_SIDE, _SIDE)]
    return jnp.concatenate(shifted, axis=-1).reshape(height * width, -1)


@functools.cache
def linear() -> Network:
    """Builds a network with no hidden layer and no bias.

    Returns:
        A `Network` whose weights have the shape [n, outputs]. In a run they start at the problem's
        initial weights, and `init` gives zeros.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> gtd.networks.linear().init(jax.random.key(0), jax.numpy.ones(4), 2).shape
        (4, 2)
    """
    network = Network(
        lambda key, x, outputs: jnp.zeros((np.size(x), outputs)),
        lambda weights, x: jnp.ravel(x) @ weights,
        "linear",
        from_linear=lambda weights, outputs: jnp.tile(weights[:, None], outputs),
        input_dtype=float,
        hidden=lambda weights, x: x,
    )
    return as_built_in(network)


@functools.cache
def spiral() -> Network:
    """Builds the network of one weight on which TD diverges in `gtd.problems.spiral()`.

    The three states have the values v = exp(0.05θ)(a cos ωθ − b sin ωθ), with fixed vectors a and b
    and ω = √3/2 (Tsitsiklis and Van Roy 1997).

    Returns:
        A `Network` with one output, whose scalar weight θ starts at 0. Its input is the state as a
        one-hot vector [3], and it raises a ValueError for any other shape.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> gtd.networks.spiral().apply(0.0, jax.numpy.array([1.0, 0, 0])).tolist()
        [100.0]
    """
    omega = math.sqrt(3) / 2
    a, b = np.array([100.0, -70, -30]), np.array([-20.0, -65, 85]) / omega

    def apply(theta: Array, x: Array) -> Array:
        inputs.shaped("the spiral's input", x, (3,), advice=", as in gtd.problems.spiral()")
        values = jnp.exp(0.05 * theta) * (a * jnp.cos(omega * theta) - b * jnp.sin(omega * theta))
        return (x @ values)[None]

    def init(key: Key, x: Array, outputs: int) -> Array:
        return jnp.zeros(())

    return as_built_in(Network(init, apply, "spiral", input_dtype=float, hidden=lambda theta, x: x))


@functools.cache
def aliased() -> Network:
    """Makes the actor for `gtd.problems.off_pac_counterexample()`.

    It is linear, with one feature for the first state and one that the two later states share. It
    starts by taking action 0 with probability 0.9 everywhere.

    Returns:
        A network with weights [2, 2], from three tabular features to two preferences.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> actor = gtd.networks.aliased()
        >>> weights = actor.init(jax.random.key(0), jax.numpy.ones(3), 2)
        >>> round(float(jax.nn.softmax(actor.apply(weights, jax.numpy.eye(3)[2]))[0]), 3)
        0.9
    """

    def hidden(weights: Array, x: Array) -> Array:
        inputs.shaped("the aliased actor's input", x, (3,), advice=", as in its counterexample")
        return jnp.stack([x[0], x[1] + x[2]])

    def apply(weights: Array, x: Array) -> Array:
        return hidden(weights, x) @ weights

    def init(key: Key, x: Array, outputs: int) -> Array:
        return jnp.array([[math.log(9), 0.0]] * 2)

    return as_built_in(Network(init, apply, "aliased", input_dtype=float, hidden=hidden))
