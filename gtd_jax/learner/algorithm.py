"""What an algorithm is."""

import dataclasses
from collections.abc import Callable
from typing import Any

from gtd_jax.checks import inputs
from gtd_jax.learner.transition import Transition

_VALUES = {"state": "state values", "action": "action values", "both": "state or action values"}


@dataclasses.dataclass(frozen=True, repr=False)
class Algorithm:
    """A learning rule as pure, unbatched functions. It needs no registration.

    Attributes:
        name: Names the algorithm in results and errors.
        params: A NamedTuple type with one field per hyper-parameter.
        init: `(params, initial_weights[n]) -> state`. The state is a pytree with `.theta`.
        update: `(params, state, transition) -> state`.
        values: What it can learn: "state", "action" or "both".
        label: Its name in plots. Default `name`.
        ignores_policy: Set this if it is meant to run off-policy without importance ratios.
        memory: The fields of the state that keep advancing while a prediction is inactive.
        family: Algorithms of one family share a colour in plots. Default `name`.
        variant: Tells the members of a family apart by line style.
        parts: Set by `from_parts`; what the combinators transform.
    """

    name: str
    params: Any
    init: Callable[..., Any]
    update: Callable[..., Any]
    values: str = "both"
    label: str = ""
    ignores_policy: bool = False
    memory: tuple[str, ...] = ("trace",)
    family: str = ""
    variant: int = 0
    parts: Any = None

    def __post_init__(self) -> None:
        inputs.one_of("values", self.values, _VALUES)
        inputs.function("init", self.init)
        inputs.function("update", self.update)
        if not (isinstance(self.params, type) and hasattr(self.params, "_field_defaults")):
            raise ValueError(f"params must be a NamedTuple class, got {self.params!r}")
        object.__setattr__(self, "label", self.label or self.name)
        object.__setattr__(self, "family", self.family or self.name)
        object.__setattr__(self, "memory", tuple(self.memory))

    def __repr__(self) -> str:
        defaults = self.params._field_defaults
        fields = [f"{f}={defaults[f]!r}" if f in defaults else f for f in self.params._fields]
        return f"<{type(self).__name__} {self.name}({', '.join(fields)}): {_VALUES[self.values]}>"

    def alias(self, name: str, label: str = "") -> "Algorithm":
        """The same functions under another name and label."""
        return dataclasses.replace(self, name=name, label=label)


def td_error(theta: Any, t: Transition) -> Any:
    """δ = r + γ θ·φ′ − θ·φ, for weights `theta` of shape [n]."""
    return t.reward + theta @ (t.discount * t.next_phi - t.phi)
