"""A fingerprint changes with all that decides a function's numbers, and with nothing else."""

import dataclasses
import functools
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from gtd_jax.tracing.fingerprints import fingerprint
from tests.helpers import ROOT

X = jax.ShapeDtypeStruct((3,), jnp.float32)


def on_host(function):
    return lambda x: jax.pure_callback(function, X, x)


def from_cells(source, **variables):
    exec(source, variables)
    return on_host(variables["f"])


@dataclasses.dataclass
class Scaler:
    gain: float

    def scale(self, x):
        return self.gain * x


def with_setting_in_a_module(k):
    module = types.ModuleType("settings")
    module.gain = k
    return from_cells("def f(x): return settings.gain * x", settings=module)


def with_derivative(k):
    rounded = jax.custom_jvp(jnp.floor)
    rounded.defjvp(lambda x, dx: (rounded(*x), k * dx[0]))
    return rounded


def with_backward_pass(k):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (same(x), None), lambda _, g: (k * g,))
    return same


def with_batching_rule(k):
    offset = jnp.arange(3.0)
    shifted = jax.custom_batching.custom_vmap(lambda x: x + offset)
    shifted.def_vmap(lambda size, batched, x: (k * x, True))
    return shifted


EDITS = {
    "closure": lambda k: on_host(lambda x: k * x),
    "large array": lambda k: on_host(lambda x, table=np.eye(1, 5000, 2000 + k): table[0, :3] * x),  # noqa: B008
    "partial": lambda k: on_host(functools.partial(np.multiply, k)),
    "library function": lambda k: on_host([np.cumsum, np.cumprod][k - 1]),
    "jitted on the host": lambda k: on_host(jax.jit(lambda x: k * x)),
    "cached": lambda k: on_host(functools.cache(lambda x: k * x)),
    "method": lambda k: on_host(Scaler(k).scale),
    "source": lambda k: from_cells(f"def f(x): return {k} * x"),
    "global": lambda k: from_cells("def f(x): return [gain * y for y in x]", gain=k),
    "recursive helper": lambda k: from_cells(f"g = lambda x: x and g(x - {k})\nf = lambda x: g(x)"),
    "class": lambda k: from_cells(f"class F:\n def __call__(self, x): return {k} * x\nf = F()"),
    "module": with_setting_in_a_module,
    "io_callback": lambda k: lambda x: io_callback(lambda y: k * y, X, x),
    "jitted": lambda k: jax.jit(lambda x: np.full(3, k) * x),
    "jitted callback": lambda k: jax.jit(on_host(lambda x: k * x)),
    "derivative": with_derivative,
    "jitted derivative": lambda k: jax.jit(with_derivative(k)),
    "backward pass": with_backward_pass,
    "batching rule": with_batching_rule,
}


@pytest.mark.parametrize("make", EDITS.values(), ids=EDITS)
def test_an_edit_shows_and_a_redefinition_does_not(make):
    first, again, edited = (fingerprint(make(k), X) for k in (1, 1, 2))
    assert first == again != edited


def test_a_callback_that_only_listens_may_fill_a_list():
    heard = []

    def listening(x):
        jax.debug.callback(lambda y: heard.append(y), x)
        return x

    before = fingerprint(listening, X)
    heard.append(1)
    assert fingerprint(listening, X) == before


@pytest.mark.slow
def test_another_process_finds_the_same():
    code = "from tests.tracing.test_fingerprints import *\n"
    code += "print(*(fingerprint(make(1), X) for make in EDITS.values()))"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert found.split() == [fingerprint(make(1), X) for make in EDITS.values()]
