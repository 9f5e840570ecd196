"""One step of experience, as every learner sees it."""

from typing import Any

import jax
import jax.numpy as jnp

REQUIRED = ("phi", "reward", "discount", "next_phi")
FEATURE_FIELDS = ("phi", "next_phi", "next_phi_behaviour", "next_phi_sampled")
_DEFAULTS = {
    "rho": 1.0,
    "trace_rho": 1.0,
    "next_phi_behaviour": None,
    "next_phi_sampled": None,
    "discount_sampled": None,
    "target_prob": None,
    "behaviour_prob": None,
    "interest": 1.0,
    "truncated": False,
    "active": True,
}
FIELDS = (*REQUIRED, *_DEFAULTS)


@jax.tree_util.register_pytree_with_keys_class
class Transition:
    """One step of experience, built by keyword.

    A field that is left out is no pytree leaf, so a transition of stacked arrays can be scanned
    or vmapped without spelling out the defaults.

    Attributes:
        phi: [n]. φ(s), or φ(s, a) for action values.
        reward: Scalar.
        discount: Scalar. γ, or 0 on termination.
        next_phi: [n]. φ(s′), or Σ π(a′|s′) φ(s′, a′) for action values.
        rho: π(a|s) / μ(a|s) for state values. Default 1.
        trace_rho: π(a|s) / μ(a|s) for action values, where only a trace needs it. Default 1.
        next_phi_behaviour: [n]. Σ μ(a′|s′) φ(s′, a′), for action values.
        next_phi_sampled: [n]. φ(s′, a′) of the action taken next; for state values, an
            independent second successor under the target policy.
        discount_sampled: The discount that goes with `next_phi_sampled`. Default `discount`.
        target_prob: π of the action taken.
        behaviour_prob: μ of the action taken.
        interest: How much this state matters to an emphatic learner. Default 1.
        truncated: A time limit ended the episode here. Default False.
        active: Whether a member of a horde learns from this step. Default True.
    """

    def __init__(self, *, phi: Any, reward: Any, discount: Any, next_phi: Any, **optional: Any):
        if unknown := sorted(set(optional) - set(_DEFAULTS)):
            raise ValueError(f"Transition has no field {unknown[0]!r}; its fields are {FIELDS}")
        given = {"phi": phi, "reward": reward, "discount": discount, "next_phi": next_phi}
        for name, value in (given | optional).items():
            if value is not None:
                vars(self)[name] = jnp.asarray(value) if type(value) in (list, tuple) else value

    def __getattr__(self, name: str) -> Any:
        if name not in _DEFAULTS:
            raise AttributeError(f"Transition has no field {name!r}; its fields are {FIELDS}")
        return self.discount if name == "discount_sampled" else _DEFAULTS[name]

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a Transition is immutable; use .replace()")

    def __repr__(self) -> str:
        return f"Transition({', '.join(f'{k}={v!r}' for k, v in self.given.items())})"

    @property
    def given(self) -> dict[str, Any]:
        """The fields that were passed, by name."""
        return dict(vars(self))

    def need(self, name: str) -> Any:
        """An optional field, or a ValueError that says it is absent."""
        if (value := getattr(self, name)) is None:
            raise ValueError(f"this algorithm needs Transition.{name}, which is absent")
        return value

    def replace(self, **changes: Any) -> "Transition":
        """A copy with some fields changed."""
        return Transition(**(self.given | changes))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), vars(self).get(name)) for name in FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Transition":
        transition = object.__new__(cls)
        pairs = zip(FIELDS, children, strict=True)
        vars(transition).update({name: value for name, value in pairs if value is not None})
        return transition
