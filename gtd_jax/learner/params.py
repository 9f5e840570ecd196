"""Hyper-parameters: their NamedTuple types, and the values that each name may take."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from gtd_jax.checks import inputs

UNIT_INTERVAL = ("lam", "lambda_", "gamma", "discount", "zeta", "followon_decay", "epsilon")
_STEP_SIZES = ("alpha", "beta", "eta", "reward_ratio", "lr", "learning_rate", "step_size")
_RANGES: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(UNIT_INTERVAL, inputs.unit_interval),
    **dict.fromkeys((*_STEP_SIZES, "reg", "xi_zero", "xi_max"), inputs.non_negative),
    **dict.fromkeys(("ridge", "temperature"), inputs.positive),
    **dict.fromkeys(
        ("rho_clip", "trace_clip"), functools.partial(inputs.non_negative, infinite=True)
    ),
}


def hyperparameters(*required: str, **defaults: float | None) -> Any:
    """A NamedTuple type that checks its keywords: `hyperparameters("alpha", eta=1.0)`."""
    return _params_type(required, tuple(defaults.items()))


def extended(params: Any, **defaults: float | None) -> Any:
    """The type `params` with further hyper-parameters."""
    required = [name for name in params._fields if name not in params._field_defaults]
    return hyperparameters(*required, **(params._field_defaults | defaults))


@functools.cache
def _params_type(required: tuple[str, ...], defaults: tuple[tuple[str, Any], ...]) -> Any:
    make_type: Any = collections.namedtuple
    base = make_type("Params", [*required, *dict(defaults)], defaults=dict(defaults).values())

    def new(cls: Any, *args: Any, **keywords: Any) -> Any:
        # JAX rebuilds pytrees by position, and a gradient may well be negative.
        if not args:
            check_names(cls, keywords, "this algorithm")
            for name, value in keywords.items():
                check_value(name, value)
        return base.__new__(cls, *args, **keywords)

    return type("Params", (base,), {"__new__": new, "__slots__": ()})


def check_names(params: Any, names: Iterable[str], owner: str) -> None:
    """Refuse hyper-parameters that the type `params` lacks, and the absence of required ones."""
    names = list(names)
    takes = f"{owner} takes {', '.join(params._fields)}"
    for name in names:
        if name not in params._fields:
            raise ValueError(f"unknown hyper-parameter {name!r}: {takes}")
    for name in params._fields:
        if name not in names and name not in params._field_defaults:
            raise ValueError(f"missing hyper-parameter {name!r}: {takes}")


def check_value(name: str, value: Any) -> None:
    """Refuse NaN, and values outside the range that goes with a conventional name."""
    if value is None or isinstance(value, jax.core.Tracer):
        return
    if name in _RANGES:
        _RANGES[name](name, value)
    elif not isinstance(value, str) and not callable(value):
        inputs.numbers(name, value, infinite=True)
