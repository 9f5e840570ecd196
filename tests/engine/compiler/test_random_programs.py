"""Random programs with loops, branches and writes in place, against XLA.

`python -m tests.engine.compiler.test_random_programs cpu|gpu FIRST LAST` tries more seeds.
Their numbers are small and whole, so every order of a sum gives exactly the same result.
"""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.engine.compiler.running import ON_CPU, check, team
from tests.engine.simulator import H100

SIZES = [1, 2, 3, 5, 8, 11, 16, 21, 40]
CRAMPED = dataclasses.replace(H100, shared_bytes=2048)  # so that arrays overflow to global memory
ON_GPU = [
    *map(team, (1, 32, 64, 256)),
    team(32, CRAMPED),
    team(1, brief=True),
    team(128, CRAMPED, brief=True),
]
LAYOUTS = {"cpu": ON_CPU, "gpu": ON_GPU}


def small(x):
    return lax.rem(x, jnp.asarray(23, x.dtype))


def fitted(x, shape):
    return jnp.resize(x, shape) if x.shape != shape else x


def place(x):
    """An index that may be negative or far out of range."""
    return 3 * x.ravel()[0].astype("int32")


def places(x, count):
    return fitted(x, (count,)).astype("int32")


def distinct(x, length):
    """Which of several writes to one place wins is not defined."""
    return jnp.arange(min(length, 3)) * 2 + place(x) % (length + 2)


def elementwise(random, a, b):
    b = fitted(b, a.shape[random.randint(2) :])
    choices = [
        jnp.add,
        jnp.subtract,
        jnp.multiply,
        jnp.maximum,
        lambda a, b: jnp.where(a > b, a, -b),
    ]
    return choices[random.randint(len(choices))](a, b)


def reduction(random, a, b):
    reduce = [jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.argmin][random.randint(5)]
    return reduce(a, random.randint(2), keepdims=True).astype(a.dtype)


def product(random, a, b):
    size = int(random.choice(SIZES))
    return a @ (
        fitted(b, (size, a.shape[1])).T if random.randint(2) else fitted(b, (a.shape[1], size))
    )


def window(random, a, b):
    sizes = [random.randint(1, n + 1) for n in a.shape]
    if random.randint(2):
        return lax.dynamic_slice(a, (place(b), -place(a)), sizes)
    source = [a, fitted(b, a.shape)][random.randint(2)]
    return lax.dynamic_update_slice(a, source[: sizes[0], : sizes[1]], (place(b), place(a)))


def lookup(random, a, b):
    rows, mode = places(b, int(random.choice(SIZES))), ["clip", "fill"][random.randint(2)]
    return jnp.take(a, rows, random.randint(2), mode=mode, fill_value=7)


def scatter(random, a, b):
    if random.randint(2):
        rows = distinct(b, len(a))
        return a.at[rows].set(fitted(b, (len(rows), a.shape[1])), mode="drop")
    entries = a.at[places(b, 6), places(a, 6)]
    write = [entries.add, entries.max, entries.min][random.randint(3)]
    return write(fitted(b, (6,)), mode=["clip", "drop"][random.randint(2)])


OPERATIONS = [
    *[elementwise] * 6,
    *[reduction, product, window, lookup, scatter] * 2,
    lambda random, a, b: a.T,
    lambda random, a, b: a[::-1, :: random.randint(1, 3)],
    lambda random, a, b: a.reshape(a.shape[::-1]),
    lambda random, a, b: a[:, :1] * b[:1],
    lambda random, a, b: a.at[1:].set(a[:-1]).at[0].set(b[0, 0]),
    lambda random, a, b: jnp.roll(a, 1, random.randint(2)),
    lambda random, a, b: jnp.concatenate([a[:9], fitted(b, (2, a.shape[1]))]),
    lambda random, a, b: lax.pad(a[:9, :9], b[0, 0], [(2, -1, 0), (-1, 2, 1)]),
    lambda random, a, b: jnp.cumsum(a, random.randint(2)),
    lambda random, a, b: jnp.sort(a, random.randint(2)),
    lambda random, a, b: jnp.where(np.triu(np.ones(a.shape, bool)), a * a[:1], 0).sum(1)[None],
]


def block(seed, depth):
    """A function from arrays to others of the same shapes."""

    def function(*arrays):
        random, pool = np.random.RandomState(seed), list(arrays)
        for _ in range(random.randint(2, 7)):
            a, b = (pool[random.randint(len(pool))] for _ in range(2))
            if depth and random.uniform() < 0.35:
                pool += control(random, depth - 1, a, b, pool[-1])
            else:
                pool.append(small(OPERATIONS[random.randint(len(OPERATIONS))](random, a, b)))

        def like(x):  # often one of the same shape, so that carries are swapped and kept
            same = [other for other in pool if other.shape == x.shape]
            options = same[-3:] if random.uniform() < 0.7 else pool[-3:]
            return fitted(options[random.randint(len(options))], x.shape)

        return tuple(map(like, arrays))

    return function


def control(random, depth, a, b, outer):
    first, second = (block(random.randint(2**31), depth) for _ in range(2))
    carry, kind = (a, b, fitted(b, a.shape)), random.randint(4)
    if kind == 0:
        return lax.switch(place(outer) % 3, [first, lambda *same: same, second], *carry)
    if kind == 1:
        return lax.fori_loop(0, 3, lambda _, arrays: first(*arrays, outer)[:3], carry)
    if kind == 2:
        return lax.fori_loop(0, place(outer) % 4, lambda _, arrays: first(*arrays), carry)

    def step(arrays, row):
        *arrays, row = first(*arrays, row[None])
        return tuple(arrays), row[0]

    carry, rows = lax.scan(step, carry, outer[:4], reverse=bool(random.randint(2)))
    return *carry, rows


def check_program(kind, seed):
    random = np.random.RandomState(seed)
    layout = LAYOUTS[kind][seed % len(LAYOUTS[kind])]
    dtype = random.choice(["float32", "int32", "float64"])
    shapes = [(random.choice([1, layout.lanes]), *random.choice(SIZES, 2)) for _ in range(3)]
    arguments = [random.randint(-9, 10, shape).astype(dtype) for shape in shapes]

    def program(*arrays):
        return control(np.random.RandomState(seed), 1, *arrays)

    with jax.enable_x64(dtype == "float64"):
        check(program, arguments, layout)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_random_program_gives_what_xla_does(kind, seed):
    check_program(kind, seed)


if __name__ == "__main__":
    for number in range(int(sys.argv[2]), int(sys.argv[3]) + 1):
        print(number, end=" ", flush=True)
        check_program(sys.argv[1], number)
        jax.clear_caches()
    print("all agree")
