"""Recurrent networks: a layer of independent units, and a head that reads them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.learner.network import Apply, Network, check_is_network, refuse_recurrent
from gtd_jax.learner.recurrence import Recurrence, RecurrentWeights, Successive
from gtd_jax.networks.feedforward import as_built_in, mlp
from gtd_jax.tracing.dtypes import is_float
from gtd_jax.tracing.types import Array, Key, Tree

UnitWeights = TypeVar("UnitWeights")
Unit: TypeAlias = dict[str, Array]  # the weights of one built-in unit


def recurrent(
    init: Callable[[Key, Array], UnitWeights],
    step: Callable[[UnitWeights, Array, Array], Array],
    head: Network,
    *,
    units: int,
    size: int | Callable[[Array], int],
    output: Callable[[Array], Array] | None = None,
    window: int | None = None,
    name: str = "recurrent",
) -> Network:
    """Builds a recurrent network from the functions of one unit.

    The units do not read each other. That is what makes the exact gradient cheap: it costs `size`²
    operations for each weight and step, however long the episode is.

    Args:
        init: `(key, x) -> weights` of one unit, a pytree of floats. `x` is an example input.
        step: `(weights, m, x) -> m`, where m is that unit's hidden state. It starts at 0.
        head: A network without memory. It reads the outputs of all units, followed by the input.
        units: How many there are.
        size: The length of m, or a function from an example input to that length.
        output: `m -> vector`, what the head reads of a unit. Default: m itself.
        window: Lets gradients reach back only this many steps, the present one included. That is
            truncated backpropagation through time. Default: the exact gradient.
        name: What the network is called in errors and labels.

    Returns:
        A `Network` whose weights have the fields `units` and `head`. A learner keeps its memory in
        `state.carry`.

    Raises:
        ValueError: If a function cannot be called, a count is not a positive integer, or `head` is
            no network without memory. The network raises it if `init` gives anything but floats,
            or `step` changes the shape of m.

    Examples:
        >>> import gtd_jax as gtd, jax, jax.numpy as jnp
        >>> def init(key, x):
        ...     return {"decay": 2.0, "input": jax.random.normal(key, x.shape)}
        >>> def step(weights, m, x):
        ...     return jax.nn.sigmoid(weights["decay"]) * m + jnp.tanh(weights["input"] @ x)
        >>> gtd.networks.recurrent(init, step, gtd.networks.mlp([16]), units=8, size=1)
        <Network recurrent>
    """
    inputs.function("init", init)
    inputs.function("step", step)
    read = (lambda m: m) if output is None else inputs.function("output", output)
    check_is_network(head)
    refuse_recurrent(head, "a head", "only the units have memory")
    units = inputs.count("units", units)
    if not callable(size):
        inputs.count("size", size)

    def shape(x: Array) -> tuple[int, int]:
        return units, inputs.count("size", size(x) if callable(size) else size)

    def checked_step(weights: Tree, m: Array, x: Array) -> Array:
        new = jnp.asarray(step(cast(UnitWeights, weights), m, x))
        return inputs.shaped(f"the result of the step of {name}", new, m.shape)

    recurrence = Recurrence(
        checked_step, shape, None if window is None else inputs.count("window", window)
    )

    def head_input(hidden: Array, x: Array) -> Array:
        return jnp.concatenate([jax.vmap(read)(hidden).ravel(), x.ravel()])

    def draw(key: Key, x: Array, outputs: int) -> RecurrentWeights:
        for_units, for_head = jax.random.split(key)
        weights = jax.vmap(lambda key: init(key, x))(jax.random.split(for_units, units))
        if not all(map(is_float, jax.tree.leaves(weights))):
            raise ValueError(f"the init of {name} must return only floats, which are learned")
        example = head_input(jnp.zeros(shape(x)), x)
        return RecurrentWeights(weights, head.draw(for_head, example, outputs))

    def through(function: Apply) -> Apply:
        def apply(weights: RecurrentWeights, x: Array | Successive) -> Array:
            latest = x.second if isinstance(x, Successive) else x
            return function(weights.head, head_input(recurrence.hidden(weights, x), latest))

        return apply

    def is_learned(path: str) -> bool:
        assert head.trainable
        part, _, within = path.partition("/")
        return part == "units" or not within or head.trainable(within)

    return Network(
        draw,
        through(head.apply),
        name,
        input_dtype=float,
        hidden=head.hidden and through(head.hidden),
        trainable=head.trainable and is_learned,
        recurrence=recurrence,
    )


def _draw_rotation(horizon: float | None, key: Key, x: Array) -> Unit:
    for_rates, for_matrix = jax.random.split(key)
    u, other = jax.random.uniform(for_rates, (2,), jnp.float32, 1e-6, 1 - 1e-6).astype(float)
    if horizon is None:
        nu = jnp.log(-0.5 * jnp.log(u))
        phi = jnp.log(2 * jnp.pi * other)
    else:
        nu = -u * math.log(horizon)
        phi = jnp.log(jnp.pi * other) + nu
    matrix = jax.random.uniform(for_matrix, (2, x.size), jnp.float32, -1, 1).astype(float)
    return {"nu": nu, "phi": phi, "B": math.sqrt(3 / x.size) * matrix}


def _rotated(weights: Unit, m: Array) -> Array:
    """y = r(m₁ cos ω − m₂ sin ω, m₁ sin ω + m₂ cos ω), with r = exp(−exp ν) and ω = exp φ"""
    r = jnp.exp(-jnp.exp(weights["nu"]))
    omega = jnp.exp(weights["phi"])
    return r * jnp.cos(omega) * m + r * jnp.sin(omega) * (np.array([-1, 1], m.dtype) * m[::-1])


def _gain(weights: Unit) -> Array:
    """c = √(1 − r²), with which white noise leaves a unit as large as it entered"""
    return jnp.sqrt(-jnp.expm1(-2 * jnp.exp(weights["nu"])))


def _rtu_step(weights: Unit, m: Array, x: Array) -> Array:
    """m = y + cBo"""
    return _rotated(weights, m) + _gain(weights) * (weights["B"] @ x.ravel())


def _lru_step(weights: Unit, m: Array, x: Array) -> Array:
    """m = y + cBo, with log c learned"""
    return _rotated(weights, m) + jnp.exp(weights["log_c"]) * (weights["B"] @ x.ravel())


def _read_horizon(horizon: float | None) -> float | None:
    if horizon is None:
        return None
    steps = inputs.shaped("horizon", inputs.numbers("horizon", horizon), ())
    if steps < 1:
        raise ValueError(f"horizon is a number of steps, and must be at least 1, got {horizon!r}")
    return float(steps)


def rtu(
    units: int, hidden: Sequence[int] = (), *, horizon: float | None = 100, nonlinear: bool = False
) -> Network:
    """Builds a network of Recurrent Trace Units, with exact gradients (Elelimy et al. 2024).

    Each unit holds two numbers, which it shrinks and turns by learned amounts at every step.

    Args:
        units: How many there are.
        hidden: The hidden layers of the head, which is `mlp(hidden)`.
        horizon: The units start by remembering for between 1 and this many steps. None gives the
            published draw, whose units mostly forget within a few steps.
        nonlinear: Whether a unit applies tanh within its step. Otherwise its step is linear, and a
            ReLU follows it.

    Returns:
        A recurrent `Network`. Each unit has the weights "nu", "phi" and "B".

    Raises:
        ValueError: If a count is not a positive integer, or `horizon` is below 1.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.qrc(gtd.networks.rtu(16, [32])).label
        'QRC(λ)'
    """
    return _rtu(inputs.count("units", units), mlp(hidden), _read_horizon(horizon), bool(nonlinear))


@functools.lru_cache(maxsize=256)
def _rtu(units: int, head: Network, horizon: float | None, nonlinear: bool) -> Network:
    def step(weights: Unit, m: Array, x: Array) -> Array:
        new = _rtu_step(weights, m, x)
        return jnp.tanh(new) if nonlinear else new

    init = functools.partial(_draw_rotation, horizon)
    output = None if nonlinear else jax.nn.relu
    return as_built_in(recurrent(init, step, head, units=units, size=2, output=output, name="rtu"))


def lru(units: int, hidden: Sequence[int] = (), *, horizon: float | None = 100) -> Network:
    """Builds a network of linear recurrent units, with exact gradients.

    They step as the units of `rtu` do, but each learns the gain of its input, and has no ReLU.

    Args:
        units: How many there are.
        hidden: The hidden layers of the head, which is `mlp(hidden)`.
        horizon: As in `rtu`.

    Returns:
        A recurrent `Network`. Each unit has the weights "nu", "phi", "B" and "log_c".

    Raises:
        ValueError: If a count is not a positive integer, or `horizon` is below 1.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.networks.lru(16)
        <Network lru>
    """
    return _lru(inputs.count("units", units), mlp(hidden), _read_horizon(horizon))


@functools.lru_cache(maxsize=256)
def _lru(units: int, head: Network, horizon: float | None) -> Network:
    def init(key: Key, x: Array) -> Unit:
        weights = _draw_rotation(horizon, key, x)
        return weights | {"log_c": jnp.log(_gain(weights))}

    return as_built_in(recurrent(init, _lru_step, head, units=units, size=2, name="lru"))


def gru(size: int, hidden: Sequence[int] = (), *, window: int | None = None) -> Network:
    """Builds a network with a gated recurrent unit (Cho et al. 2014).

    Its exact gradient costs `size`² operations for each weight. With a `window`, the cost is about
    `window` operations for each weight, but nothing is learned about earlier steps.

    Args:
        size: The length of the hidden state.
        hidden: The hidden layers of the head, which is `mlp(hidden)`.
        window: How many steps a gradient reaches back, as in `recurrent`. Default: all.

    Returns:
        A recurrent `Network`.

    Raises:
        ValueError: If a count is not a positive integer.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.networks.gru(32, window=10)
        <Network gru>
    """
    window = None if window is None else inputs.count("window", window)
    return _gru(inputs.count("size", size), mlp(hidden), window)


@functools.lru_cache(maxsize=256)
def _gru(size: int, head: Network, window: int | None) -> Network:
    def init(key: Key, x: Array) -> Unit:
        shapes = {"input": (x.size, 3 * size), "hidden": (size, 3 * size), "bias": (3 * size,)}
        return {
            name: jax.random.uniform(key, shape, jnp.float32, -1, 1).astype(float) * size**-0.5
            for key, (name, shape) in zip(jax.random.split(key, 3), shapes.items(), strict=True)
        }

    def step(weights: Unit, m: Array, x: Array) -> Array:
        from_input = jnp.split(x.ravel() @ weights["input"] + weights["bias"], 3)
        from_hidden = jnp.split(m @ weights["hidden"], 3)
        reset = jax.nn.sigmoid(from_input[0] + from_hidden[0])
        kept = jax.nn.sigmoid(from_input[1] + from_hidden[1])
        return kept * m + (1 - kept) * jnp.tanh(from_input[2] + reset * from_hidden[2])

    return as_built_in(recurrent(init, step, head, units=1, size=size, window=window, name="gru"))


def _no_weights(key: Key, x: Array) -> tuple[()]:
    return ()


def frame_stack(frames: int, hidden: Sequence[int] = ()) -> Network:
    """Builds a network that reads the latest observations, and learns nothing about what to keep.

    Args:
        frames: How many it reads, the present one included. Those before an episode's start are 0.
        hidden: The hidden layers of the head, which is `mlp(hidden)`.

    Returns:
        A recurrent `Network` whose memory has no weights.

    Raises:
        ValueError: If a count is not a positive integer.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.networks.frame_stack(4, [32, 32])
        <Network frame_stack>
    """
    return _frame_stack(inputs.count("frames", frames), mlp(hidden))


@functools.lru_cache(maxsize=256)
def _frame_stack(frames: int, head: Network) -> Network:
    network = recurrent(
        _no_weights,
        lambda weights, m, x: jnp.concatenate([m[x.size :], x.ravel()]),
        head,
        units=1,
        size=lambda x: frames * x.size,
        output=lambda m: m.reshape(frames, -1)[:-1],  # the head gets the present one anyway
        name="frame_stack",
    )
    return as_built_in(network)


def observation_traces(decays: Sequence[float], hidden: Sequence[int] = ()) -> Network:
    """Builds a network that reads fading means of the observations, m ← βm + (1 − β)o.

    Args:
        decays: A β from 0 to 1 for each mean. One remembers for about 1/(1 − β) steps.
        hidden: The hidden layers of the head, which is `mlp(hidden)`.

    Returns:
        A recurrent `Network` whose memory has no weights.

    Raises:
        ValueError: If there is no decay, or one is outside [0, 1].

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.networks.observation_traces([0.5, 0.9, 0.99], [32, 32])
        <Network observation_traces>
    """
    rates = np.ravel(inputs.unit_interval("decays", decays))
    inputs.count("the number of decays", rates.size)
    return _observation_traces(tuple(rates.tolist()), mlp(hidden))


@functools.lru_cache(maxsize=256)
def _observation_traces(decays: tuple[float, ...], head: Network) -> Network:
    def step(weights: tuple[()], m: Array, x: Array) -> Array:
        decay = np.repeat(decays, x.size).astype(m.dtype)
        return decay * m + (1 - decay) * jnp.tile(x.ravel(), len(decays))

    network = recurrent(
        _no_weights,
        step,
        head,
        units=1,
        size=lambda x: len(decays) * x.size,
        name="observation_traces",
    )
    return as_built_in(network)
