import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gtd_jax as gtd
from gtd_jax.sweeping.cpu.lanes import map_lanes

MATRIX = np.arange(12.0).reshape(3, 4)


FUNCTIONS = {
    "short dots": lambda a, b, c: (a @ b) * a + MATRIX.T @ (MATRIX @ b) + c,
    "long dot": lambda a, b, c: jnp.tile(a, 20) @ jnp.tile(b, 20),
    "matrices": lambda a, b, c: jnp.outer(a, b).T @ jnp.outer(b, a[:3]) + c,
    "batched dot": lambda a, b, c: jnp.einsum(
        "ij,kij->ki", a.reshape(2, 2), jnp.stack([a, b]).reshape(2, 2, 2)
    ),
    "double sum": lambda a, b, c: jnp.einsum("ij,ji", jnp.outer(a, b[:3]), MATRIX * c),
    "reductions": lambda a, b, c: (jnp.outer(a, b).sum(0), jnp.outer(a, b).max(), (a > b).any()),
    "elementwise": lambda a, b, c: (
        jnp.where(a > c, jnp.tanh(b), jnp.clip(a, -c, c) ** 2) / jnp.exp(c)
    ),
    "slices": lambda a, b, c: jnp.concatenate([a[::2], b[::-1], c[None]]),
    "indexing": lambda a, b, c: (
        b[jnp.argmax(a)],
        a.at[jnp.argmin(b)].add(c),
        a[jnp.array([2, 0])],
    ),
    "left to vmap": lambda a, b, c: (jnp.sort(a), jnp.cumsum(b), jnp.linalg.solve(jnp.diag(a), b)),
    "calls": lambda a, b, c: jax.nn.relu(jax.jit(jnp.linalg.norm)(a)) + jax.checkpoint(jnp.sin)(c),
    "branch": lambda a, b, c: lax.cond(c > 0, lambda: (a * c, c), lambda: (b, c)),
    "long dot in a branch": lambda a, b, c: lax.cond(
        c > 0, lambda: jnp.tile(MATRIX, 11) @ jnp.tile(a, 11), lambda: b[:3]
    ),
    "sparse": lambda a, b, c: (
        a
        + c
        * (gtd.Sparse(np.array([2, 0, 2]), b[:3], 4) @ a)
        * gtd.Sparse(jnp.argmax(b)[None], b[:1], 4)
    ),
    "loop": lambda a, b, c: lax.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, s[2], s[1] + a), (0, b, b)
    ),
    "ragged loop": lambda a, b, c: lax.while_loop(lambda x: x < 4, lambda x: x + 1 + a @ a, c),
    "scan": lambda a, b, c: lax.scan(lambda s, x: (s * x + c, s), 1.0, a),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.parametrize(
    ("batched", "lanes"),
    [
        ((True, True, True), 5),
        ((True, False, False), 5),
        ((False, True, False), 5),
        ((True, False, True), 1),
    ],
)
def test_lanes_agree_with_vmap(function, batched, lanes, x64):
    rng = np.random.default_rng(0)
    shapes = zip([(4,), (4,), ()], batched, strict=True)
    args = tuple(jnp.asarray(rng.normal(size=shape + (lanes,) * flag)) for shape, flag in shapes)
    ours = jax.jit(lambda true: map_lanes(function, args, batched, True, true))(True)
    theirs = jax.jit(jax.vmap(function, [-1 if flag else None for flag in batched], -1))(*args)
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    chex.assert_trees_all_close(ours, theirs, rtol=1e-12)
