"""One step of experience, as every learner sees it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Required, TypeAlias, TypedDict, Unpack, cast, overload

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from gtd_jax.checks import inputs
from gtd_jax.learner.observations import (
    PerAction,
    as_pytree,
    has_parts,
    is_written_array,
    joined,
    part_shapes,
)
from gtd_jax.learner.sparse import Sparse, with_float_values
from gtd_jax.tracing.types import Array, Flag, Numbers, Scalar, Tree

FEATURE_FIELDS = ("phi", "next_phi", "next_phi_behaviour", "next_phi_sampled")
_PER_ACTION = ("next_policy", "next_behaviour", "available", "next_available", "next_phi_actions")
_ONE_AT_A_TIME = ". An update takes one transition; go through a batch with lax.scan"
_Observation: TypeAlias = Numbers | Sparse | PerAction | Mapping[Any, object] | tuple[object, ...]


class _Optional(TypedDict, total=False):
    rho: Numbers | None
    trace_rho: Numbers | None
    next_phi_behaviour: Numbers | Sparse | None
    next_phi_sampled: Numbers | Sparse | None
    discount_sampled: Numbers | None
    target_prob: Numbers | None
    behaviour_prob: Numbers | None
    interest: Numbers | None
    truncated: Numbers | None
    ended: Numbers | None
    active: Numbers | None
    action: Numbers | None
    next_policy: Numbers | None
    next_behaviour: Numbers | None
    next_action: Numbers | None
    available: Numbers | None
    next_available: Numbers | None
    next_phi_actions: Numbers | Sparse | None


class _Fields(_Optional, total=False):
    phi: Required[_Observation]
    reward: Required[Numbers]
    discount: Required[Numbers]
    next_phi: Required[_Observation]


class _Changes(_Optional, total=False):
    phi: _Observation
    reward: Numbers
    discount: Numbers
    next_phi: _Observation


class _SameAsDiscount:
    def __get__(self, t: "Transition | None", owner: type) -> Scalar | None:
        return t and t.discount


class _EndedByDefault:
    def __get__(self, t: "Transition | None", owner: type) -> Flag | None:
        # By the name, a run sees that an update asks for this field, and then gives it.
        return t and checkpoint_name(jnp.logical_or(t.discount == 0, t.truncated), ENDED_NAME)


ENDED_NAME = "Transition.ended"
_DISCOUNT = cast(float, _SameAsDiscount())
_ENDED = cast(bool, _EndedByDefault())


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Transition:
    """Holds one step of experience. It is built by keyword.

    `phi`, `reward`, `discount` and `next_phi` are required. A field that is left out is no pytree
    leaf, so a transition of stacked arrays can be scanned or vmapped without spelling out the
    defaults. Features may be `Sparse`, which stands in for an array; an update that needs more of
    one gets them dense.

    For a network, `phi` and `next_phi` are its inputs at s and s′. Action values then need `action`
    and `next_policy`. For an agent, they are the observations, and `action` is all that it needs.
    An observation may be a tuple or any mapping, as it may be in `act`.

    Attributes:
        phi: [n]. φ(s), or φ(s, a) for action values.
        reward: Scalar.
        discount: Scalar. γ, or 0 on termination.
        next_phi: [n]. φ(s′), or Σ π(a′|s′) φ(s′, a′) for action values.
        rho: π(a|s) / μ(a|s) for state values.
        trace_rho: π(a|s) / μ(a|s) for action values, where only a trace needs it.
        next_phi_behaviour: [n]. Σ μ(a′|s′) φ(s′, a′), for action values.
        next_phi_sampled: [n]. φ(s′, a′) of the action taken next; for state values, an
            independent second successor under the target policy.
        discount_sampled: The discount that goes with `next_phi_sampled`. Default `discount`.
        target_prob: π of the action taken.
        behaviour_prob: μ of the action taken.
        interest: How much this state matters to an emphatic learner.
        truncated: A time limit ended the episode here.
        ended: The episode is over, so a recurrent network forgets it. Default: the discount is 0,
            or it is truncated. Pass False where a discount of 0 ends nothing.
        active: Whether to learn from this step. If not, only a learner's traces advance, and an
            agent stays as it is.
        action: The action taken, for an agent or for a network of action values.
        next_policy: [A]. π(·|s′), for a network of action values.
        next_behaviour: [A]. μ(·|s′), likewise.
        next_action: The action taken next, likewise.
        available: [A]. For an agent, the actions that s allows. Default: all.
        next_available: [A]. The actions that s′ allows, likewise.
        next_phi_actions: [A, n]. For a linear agent, φ(s′, ·).

    Raises:
        ValueError: If a keyword is no field, or a tuple could be either parts or a stack of steps.
        TypeError: If a required field is left out.

    Examples:
        >>> import gtd_jax as gtd
        >>> t = gtd.Transition(phi=[1.0, 0.0], reward=1.0, discount=0.9, next_phi=[0.0, 1.0])
        >>> t.phi.shape, t.rho, t.replace(rho=2.0).rho
        ((2,), 1.0, 2.0)
    """

    phi: Array
    reward: Scalar
    discount: Scalar
    next_phi: Array
    rho: Scalar = 1.0
    trace_rho: Scalar = 1.0
    next_phi_behaviour: Array | None = None
    next_phi_sampled: Array | None = None
    discount_sampled: Scalar = _DISCOUNT
    target_prob: Scalar | None = None
    behaviour_prob: Scalar | None = None
    interest: Scalar = 1.0
    truncated: Flag = False
    ended: Flag = _ENDED
    active: Flag = True
    action: Array | None = None
    next_policy: Array | None = None
    next_behaviour: Array | None = None
    next_action: Array | None = None
    available: Array | None = None
    next_available: Array | None = None
    next_phi_actions: Array | None = None

    def __init__(self, **fields: Unpack[_Fields]) -> None:
        if unknown := sorted(fields.keys() - _FIELDS):
            raise ValueError(f"Transition has no field {unknown[0]!r}; its fields are {_FIELDS}")
        if missing := [name for name in _REQUIRED if fields.get(name) is None]:
            raise TypeError(f"Transition needs the field {missing[0]!r}")
        for name, value in fields.items():
            if name in FEATURE_FIELDS and has_parts(value) and not _is_array(name, fields):
                vars(self)[name] = as_pytree(value)
            elif value is not None:
                vars(self)[name] = jnp.asarray(value) if type(value) in (list, tuple) else value

    @property
    def given(self) -> dict[str, Any]:
        """The fields that were passed, by name."""
        return dict(vars(self))

    def __repr__(self) -> str:
        return f"Transition({', '.join(f'{k}={v!r}' for k, v in self.given.items())})"

    @overload
    def need(
        self, name: Literal["next_phi_behaviour", "next_phi_sampled", "next_phi_actions"]
    ) -> Array: ...

    @overload
    def need(
        self, name: Literal["next_policy", "next_behaviour", "action", "next_action"]
    ) -> Array: ...

    @overload
    def need(self, name: Literal["target_prob", "behaviour_prob"]) -> Scalar: ...

    def need(self, name: str) -> Scalar:
        """Gets an optional field that a rule cannot do without.

        Args:
            name: The field's name, such as "next_phi_sampled".

        Returns:
            The field's value.

        Raises:
            ValueError: If the field is absent.
        """
        if (value := getattr(self, name)) is None:
            raise ValueError(f"this algorithm needs Transition.{name}, which is absent")
        return value

    def replace(self, **changes: Unpack[_Changes]) -> "Transition":
        """Copies the transition with some fields changed.

        Args:
            **changes: New values by field. None returns an optional field to its default.

        Returns:
            A new `Transition`.

        Raises:
            ValueError: If a keyword is no field.
        """
        return Transition(**self.given | dict[str, Any](changes))

    def with_joined_features(self) -> "Transition":
        """Joins the parts of each observation into one array."""
        parted = {k: v for k, v in vars(self).items() if k in FEATURE_FIELDS and has_parts(v)}
        like = part_shapes(self.phi)
        arrays: dict[str, Any] = {k: joined(v, like, f"Transition.{k}") for k, v in parted.items()}
        return self.replace(**arrays) if arrays else self

    def with_float_features(self) -> "Transition":
        """Turns features into floats, as the difference of uint8 or boolean vectors is wrong."""
        names = [name for name in (*FEATURE_FIELDS, "next_phi_actions") if name in vars(self)]
        floats: dict[str, Any] = {name: with_float_values(getattr(self, name)) for name in names}
        return self.replace(**floats)

    def check_single(self, theta: chex.Array) -> None:
        """Refuses a stack of transitions, or features that do not match the weights `theta`."""
        for name in FEATURE_FIELDS:
            if (value := getattr(self, name)) is not None:
                shape = np.shape(theta)[-1:]
                inputs.shaped(f"Transition.{name}", value, shape, advice=_ONE_AT_A_TIME)
        self.check_scalars()

    def check_scalars(self) -> None:
        """Refuses a stack of transitions."""
        for name, value in vars(self).items():
            if name not in FEATURE_FIELDS + _PER_ACTION:
                inputs.shaped(f"Transition.{name}", value, (), (1,), advice=_ONE_AT_A_TIME)

    def tree_flatten(self) -> tuple[Iterable[object], None]:
        return map(vars(self).get, _FIELDS), None

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], None]:
        return [(jax.tree_util.GetAttrKey(name), vars(self).get(name)) for name in _FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[object]) -> "Transition":
        transition = object.__new__(cls)
        pairs = zip(_FIELDS, children, strict=True)
        vars(transition).update({name: value for name, value in pairs if value is not None})
        return transition


def _is_array(name: str, fields: Mapping[str, Tree]) -> bool:
    """Whether a field is a tuple that spells out an array, and not the parts of an observation.

    It is either a learner's vector of features, or a column with an entry for each reward.
    """
    value = fields[name]
    reward = fields["reward"]
    if type(value) is not tuple or any(isinstance(entry, Mapping) for entry in value):
        return False
    if is_written_array(value) and fields.get("action") is None:
        return True
    steps = (len(reward),) if isinstance(reward, list | tuple) else np.shape(reward)[:1]
    if steps != (len(value),) or len(value) == 1:
        return False
    shapes = {jnp.asarray(entry).shape for entry in value}
    if type(reward) is not tuple and len(shapes) == 1 and min(shapes)[:1] == steps:
        raise ValueError(
            f"Transition.{name} is a tuple of {len(value)} arrays, which could be one for each "
            "reward, or the parts of the observations. Write a list for the first, or a dict"
        )
    return len(shapes) == 1


_REQUIRED = "phi", "reward", "discount", "next_phi"
_FIELDS = (*_REQUIRED, *_Optional.__annotations__)
