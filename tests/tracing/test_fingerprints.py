"""A fingerprint changes with all that decides a function's numbers, and with nothing else."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from gtd_jax.tracing.fingerprints import fingerprint, recorded
from tests.helpers import ROOT

X = jax.ShapeDtypeStruct((3,), jnp.float32)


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
    "jitted": lambda k: jax.jit(lambda x: np.full(3, k) * x),
    "derivative": with_derivative,
    "jitted derivative": lambda k: jax.jit(with_derivative(k)),
    "backward pass": with_backward_pass,
    "batching rule": with_batching_rule,
}


@pytest.mark.parametrize("make", EDITS.values(), ids=EDITS)
def test_an_edit_shows_and_a_redefinition_does_not(make):
    first, again, edited = (fingerprint(make(k), X) for k in (1, 1, 2))
    assert first == again != edited


@pytest.mark.parametrize("callback", [jax.pure_callback, io_callback])
def test_a_callback_never_repeats_a_fingerprint_but_for_the_part_that_is_recorded(callback):
    first, again = (fingerprint(jax.jit(lambda x: callback(np.sin, X, x)), X) for _ in range(2))
    assert first != again
    assert recorded(first) == recorded(again)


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
