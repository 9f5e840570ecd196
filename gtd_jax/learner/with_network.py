"""`with_network`, and the trial that decides whether a rule means anything with a network."""

import dataclasses
import functools
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.learner.algorithm import Algorithm, cached
from gtd_jax.learner.combinators import parts_of, rebuilt
from gtd_jax.learner.lifting import Secondary, lift
from gtd_jax.learner.network import Network, check_is_network
from gtd_jax.learner.observations import PerAction
from gtd_jax.learner.params import Hyper, Params, build
from gtd_jax.learner.parts import Parts, Seed
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import FEATURE_FIELDS, Transition
from gtd_jax.tracing import flags
from gtd_jax.tracing.dependence import depends_on
from gtd_jax.tracing.types import Array, Weights

_STEPS, _ACTIONS, _FEATURES = 12, 3, 5
# The trial scales features and rewards by each of these pairs, since a rule may clip or normalise
# only what is very large or very small.
_UNITS = 2.0 ** np.array([(0, 0), (20, 0), (-12, 0), (0, 20)])
_Switches = tuple[tuple[str, object], ...]
_LINEAR = Network(
    lambda key, x, outputs: jnp.zeros((x.size, outputs)),
    lambda weights, x: x @ weights,
    input_dtype=float,
    hidden=lambda weights, x: x,
)


@cached
def with_network(
    algorithm: Algorithm, network: Network, secondary: Secondary = "network"
) -> Algorithm:
    """Gives a linear rule a network's values.

    In the rule, θ·φ becomes the network's value and φ its gradient. The rule is first tried on
    random steps, where a linear network must give the same weights as the rule itself.

    Args:
        algorithm: A linear rule that is made of parts, built in or from `gtd.from_parts`.
        network: From `gtd.networks`, or a `gtd.Network`.
        secondary: What φ·w becomes: the value of a second "network", that of a "head" on the
            network's `hidden` features, or the product of the gradient with a "tangent" vector.

    Returns:
        An algorithm with the same hyper-parameters, whose `state.theta` is the network's pytree.

    Raises:
        ValueError: If `network` is no `Network`, or `secondary` is unknown. If the algorithm is not
            made of parts, has a network already, or is an agent. If the rule does more with
            features than add them up and multiply them with weights. If its secondary weights
            predict nothing, and `secondary` is not "tangent".

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.with_network(gtd.hybrid_gq, gtd.networks.mlp([32, 32]))
        <Algorithm hybrid_gq_mlp(alpha, eta=1.0): action values>
    """
    parts = parts_of(algorithm, "with_network")
    check_is_network(network)
    inputs.one_of("secondary", secondary, dict.fromkeys(get_args(Secondary)))
    refusal = f"with_network does not apply to {algorithm.name}"
    if parts.network:
        raise ValueError(f"{refusal}: it has a network already")
    if parts.observe:
        raise ValueError(
            f"{refusal}: its statistics need the gradients themselves. For Damped TD, use "
            "gtd.deep.damped_td(network)"
        )
    fields, decays_weights = _try_out(algorithm, secondary, refusal, ())
    lifted = lift(parts, network, secondary, fields)

    def start(parts: Parts, params: Params, theta: Weights, seed: Seed) -> State:
        if switches := _switches(algorithm, params):
            _try_out(algorithm, secondary, refusal, switches)
        return lifted.start(parts, params, theta, seed)

    kind = "" if secondary == "network" else f"_{secondary}"
    return rebuilt(
        algorithm,
        dataclasses.replace(lifted, start=start, decays_weights=decays_weights),
        0,
        name=f"{algorithm.name}_{network.name}{kind}",
        label=f"{algorithm.label} ({network.name}{kind.replace('_', ', ')})",
    )


def _bare(parts: Parts) -> Parts:
    """Returns the parts without their stages and optimiser."""
    inner = parts.inner and _bare(parts.inner)
    return dataclasses.replace(parts, optimizer=None, stages={}, inner=inner)


def _switches(algorithm: Algorithm, params: Params) -> _Switches:
    """Lists the flags, text and functions that are not at their defaults.

    They may turn the rule into another one, which needs a trial of its own.
    """
    switches = []
    for name, declared in algorithm.hyper.items():
        value = getattr(params, name)
        if isinstance(value, jax.Array) and value.dtype == bool:  # swept, so it takes both values
            value = declared.default is not True
        if (isinstance(value, bool | str) or callable(value)) and value != declared.default:
            switches.append((name, value))
    return tuple(switches)


def _stand_in(declared: Hyper, number: int) -> object:
    """Chooses a value of a hyper-parameter at which no term of a rule drops out."""
    default = None if declared.required else declared.default
    if default is not None and (declared.integer or type(default) not in (int, float)):
        return default
    least = max(declared.at_least, declared.above or 0)
    if declared.integer:
        return int(min(least + 2, declared.at_most))
    return least + (min(declared.at_most, least + 1) - least) / (3 + number / 7)


def _experience(by_action: bool) -> tuple[Transition, Transition]:
    """Draws random steps, and returns them both for linear weights and for a network."""
    random = np.random.RandomState(0)
    phi, next_phi, second_next_phi = random.normal(size=(3, _STEPS, _ACTIONS, _FEATURES)) / 3
    target, behaviour = random.dirichlet(np.ones(_ACTIONS), (2, _STEPS))
    names = "reward discount rho trace_rho target_prob behaviour_prob discount_sampled"
    scalars = {name: random.uniform(0.3, 1, _STEPS) for name in names.split()}
    scalars |= {"reward": random.normal(size=_STEPS), "truncated": np.arange(_STEPS) == 6}
    linear = Transition(phi=phi[:, 0], next_phi=next_phi[:, 0], **scalars)
    if not by_action:
        return (linear.replace(next_phi_sampled=second_next_phi[:, 0]),) * 2
    return linear.replace(
        next_phi=np.einsum("ta,tan->tn", target, next_phi),
        next_phi_behaviour=np.einsum("ta,tan->tn", behaviour, next_phi),
        next_phi_sampled=next_phi[:, 1],
    ), linear.replace(
        phi=PerAction(phi),
        next_phi=PerAction(next_phi),
        action=np.zeros(_STEPS, int),
        next_policy=target,
        next_behaviour=behaviour,
        next_action=np.ones(_STEPS, int),
    )


@functools.lru_cache(maxsize=256)
@flags.with_plain_arithmetic
def _try_out(
    algorithm: Algorithm, secondary: Secondary, refusal: str, switches: _Switches
) -> tuple[tuple[str, ...], bool]:
    """Returns the feature vectors that a rule reads, and whether it decays its weights.

    Refuses a rule that a linear network changes.
    """
    setting = {k: _stand_in(declared, i) for i, (k, declared) in enumerate(algorithm.hyper.items())}
    with jax.core.eval_context(), jax.enable_x64(True):
        return _compared(algorithm, setting | dict(switches), secondary, refusal)


def _compared(
    algorithm: Algorithm, setting: dict[str, object], secondary: Secondary, refusal: str
) -> tuple[tuple[str, ...], bool]:
    parts = _bare(parts_of(algorithm, "with_network"))
    params = build(algorithm.params, setting)
    theta = np.linspace(-1, 2, _FEATURES)
    linear_stream, network_stream = _experience(algorithm.values != "state")
    first = jax.tree.map(lambda column: column[0], linear_stream)

    def step(changes: dict[str, Array]) -> State:
        return parts.update(params, parts.init(params, theta), Transition(**first.given | changes))

    def final_theta(rule: Parts, theta: np.ndarray, stream: Transition, units: Array) -> Array:
        """θ after the stream, with features and rewards in other units and a step size to match."""
        feature, reward = units
        features = {k: v for k, v in stream.given.items() if k in FEATURE_FIELDS}
        features = jax.tree.map(lambda vectors: feature * vectors, features)
        stream = stream.replace(reward=reward * stream.reward, **features)
        scaled = build(algorithm.params, setting | {"alpha": params.alpha / feature**2})
        example = jax.tree.map(lambda column: column[0], stream)
        state = rule.init(scaled, theta * reward / feature, key=jax.random.key(0), example=example)
        state = jax.lax.scan(lambda s, t: (rule.update(scaled, s, t), None), state, stream)[0]
        return state.theta.ravel()

    def run_both() -> tuple[Array, Array, bool | Array, Array]:
        lifted = lift(parts, _LINEAR, secondary, fields)
        expected = jax.vmap(functools.partial(final_theta, parts, theta, linear_stream))(_UNITS)
        actual = jax.vmap(functools.partial(final_theta, lifted, theta[:, None], network_stream))(
            _UNITS
        )
        return expected, actual, _predicts(parts, params, first), _decays(parts, params, first)

    try:
        optional = (k for k in FEATURE_FIELDS[2:] if k in first.given)
        fields = (
            *FEATURE_FIELDS[:2],
            *(k for k in optional if depends_on(step, {k: first.given[k]})),
        )
        expected, actual, predicts, decays = jax.device_get(jax.jit(run_both)())
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"{refusal}: it fails on features of another length ({error})") from error
    tolerance = 1e-9 * np.abs(expected).max(axis=1, keepdims=True)
    if not (np.abs(actual - expected) <= tolerance).all():
        raise ValueError(
            f"{refusal}: it does more with features than add them up and multiply them with "
            "weights, or mixes a head with θ, so a linear network would not give the rule back"
        )
    if secondary != "tangent" and not predicts:
        raise ValueError(
            f"{refusal} with a {secondary}: its secondary weights average updates, and predict "
            "nothing. Pass secondary='tangent'"
        )
    return fields, bool(decays)


def _decays(parts: Parts, params: Params, t: Transition) -> Array:
    """Whether a direction is anything but 0 where all features are."""
    ones = jnp.ones(_FEATURES)
    weights = {name: ones * 2**number for number, name in enumerate(parts.directions)}
    state = parts.init(params, ones)._replace(**weights)
    t = t.replace(**{k: 0 * v for k, v in t.given.items() if k in FEATURE_FIELDS})
    e = parts.trace.advance(params, state, t)[0]
    return jnp.array([f(params, state, t, e) for f in parts.directions.values()]).any()


def _predicts(parts: Parts, params: Params, t: Transition) -> bool | Array:
    """Whether every secondary direction reads its own weights otherwise than to decay them."""
    state = parts.init(params, jnp.ones(_FEATURES))
    change = jnp.linspace(1, 2, _FEATURES)
    e = parts.trace.advance(params, state, t)[0]

    def reads(name: str) -> Array:
        direction = functools.partial(parts.directions[name], params)
        moved = state._replace(**{name: change})
        gap = jnp.subtract(direction(moved, t, e), direction(state, t, e))
        return jnp.ptp(gap / change) > 1e-9

    return jnp.array([reads(name) for name in parts.secondary], bool).all()
