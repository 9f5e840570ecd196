"""Primitives that are computed in another way once they are large."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gtd_jax.engine.compiler.kernel import written
from gtd_jax.engine.compiler.nests import Branching
from tests.engine.compiler.running import ALONE, ON_CPU, check, kernel_of, natively
from tests.engine.compiler.test_primitives import EDGES, in_all_layouts


def with_ties(layout, *shape):
    return np.random.choice([*EDGES, -np.nan, *range(20)], (layout.lanes, *shape)).astype("float32")


@in_all_layouts
def test_long_sorts_are_stable_with_several_keys_and_along_any_axis(layout):
    def program(x, y):
        keys = x[0] > 1, x[1].astype("int32"), y
        return jnp.argsort(x), jnp.argsort(x.T, 0, descending=True), lax.sort(keys, num_keys=2)

    check(program, [with_ties(layout, 2, 150), with_ties(layout, 150)], layout, atol=0)


@pytest.mark.parametrize("length", [128, 129, 256, 8192])
def test_a_shuffle_is_that_of_jax(length):
    def shuffled(seed):
        return jax.random.permutation(jax.random.key(seed), length)

    check(shuffled, [np.int32([3])])


@in_all_layouts
def test_top_k_breaks_ties_as_jax_does_even_among_the_least_numbers(layout):
    def program(x):
        least = jnp.full(70, np.iinfo("int32").min).at[40].set(x[0, 0] > 1)
        return lax.top_k(x, 30), lax.top_k(x[0], 200), lax.top_k(x[1, :40], 1), lax.top_k(least, 8)

    check(program, [with_ties(layout, 2, 300)], layout, atol=0)


@in_all_layouts
def test_long_cumulative_sums_and_their_relatives(layout):
    def program(x):
        return jnp.cumsum(x, 1), lax.cummax(x.T, 0, reverse=True), lax.cumlogsumexp(x[0])

    check(program, [np.random.randint(-3, 4, (layout.lanes, 2, 101)).astype("float32")], layout)


def test_a_cumulative_sum_of_many_shares_ends_at_one():
    (totals,) = natively(jnp.cumsum, [np.full((1, 200_000), 1 / 200_000, "float32")])
    np.testing.assert_allclose(totals[0], np.arange(1, 200_001) / 200_000, rtol=2e-6)


def max_pool(window, x, strides=(2, 3, 1)):
    return lax.reduce_window(x, -np.inf, lax.max, (*window, 1), strides, "SAME")


@in_all_layouts
def test_a_large_pooling_window_has_the_derivatives_of_jax(layout):
    def program(x):
        pool = functools.partial(max_pool, (4, 5))
        return jax.grad(lambda x: (pool(x) ** 2).sum())(x), jax.jvp(pool, (x,), (x + 1,))

    check(program, [np.random.randint(-3, 4, (layout.lanes, 7, 8, 2)).astype("float32")], layout)


def nests(function, *arguments):
    """Those of the compiled function, by how many loops and branches they are in."""
    found = []

    def collect(statements, depth=0):
        for statement in statements:
            if isinstance(statement, Branching):
                for body in statement.bodies:
                    collect(body, depth + 1)
            else:
                found.append((depth, statement))

    written(kernel_of(function, arguments, ALONE), lambda kernel, statements: collect(statements))
    return found


def test_the_code_for_pooling_does_not_grow_with_its_window():
    def count(side):
        gradient = jax.grad(lambda x: max_pool((side, side), x).sum())
        return len(nests(gradient, np.zeros((1, 30, 30, 2), "float32")))

    assert count(20) <= count(4) + 2


def remember(buffer, rows):
    def write(buffer, row):
        def nested(buffer):
            return lax.cond(row[1] > 0, lambda b: b.at[3].add(row), lambda b: b, buffer)

        branches = lambda b: b, lambda b: b.at[row[0].astype(int)].set(row), nested
        buffer = lax.switch(row[2].astype(int), branches, buffer)
        return buffer, buffer[row[3].astype(int)].sum()

    return lax.scan(write, buffer, rows)


@in_all_layouts
def test_a_write_in_a_branch_is_right_also_where_the_old_buffer_is_still_needed(layout):
    def program(buffer, rows):
        def change(a, b):
            return a.at[1].set(b[2]), a.at[2].set(b[1])

        changed = lax.cond(rows[0, 0] >= 0, change, lambda *same: same, buffer, buffer)
        return remember(buffer, rows), changed, buffer + changed[0]

    arguments = [np.random.randint(0, 4, (layout.lanes, n, 4)).astype("float32") for n in (30, 20)]
    check(program, arguments, layout)


def test_a_write_in_a_branch_goes_through_one_row():
    found = nests(remember, np.zeros((1, 5000, 4), "float32"), np.zeros((1, 9, 4), "float32"))
    assert max(nest.points for depth, nest in found if depth) == 4


def normal(layout, *shapes):
    return [np.random.normal(size=(layout.lanes, *shape)).astype("float32") for shape in shapes]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ON_CPU[:5])
@pytest.mark.parametrize("sizes", [(64, 128, 128), (53, 131, 77), (19, 1024, 17)])
def test_a_large_layer_and_its_gradients(layout, sizes):
    def program(x, matrix):
        return jax.value_and_grad(lambda *pair: jnp.tanh(jnp.dot(*pair) / 9).sum(), (0, 1))(
            x, matrix
        )

    rows, inner, columns = sizes
    check(program, normal(layout, (rows, inner), (inner, columns)), layout)


@in_all_layouts
def test_a_transposed_product_with_other_uses_and_other_axes(layout):
    def program(x, y):
        square = x[0] @ y[0]
        products = (x @ y).transpose(0, 2, 1), (x @ y).transpose(1, 0, 2), jnp.dot(x, y[0]).T
        return square.T + square, products, jnp.dot(x, y[0]).transpose(2, 0, 1)

    check(program, normal(layout, (2, 5, 3), (2, 3, 5)), layout)


@in_all_layouts
def test_a_product_of_boolean_matrices(layout):
    check(lambda x, y: (x > 1) @ (y > 0), normal(layout, (5, 4), (4, 3)), layout)


def test_batches_of_large_products():
    check(jnp.matmul, normal(ALONE, (2, 50, 70), (2, 70, 66)))


@pytest.mark.parametrize("layout", ON_CPU)
def test_a_transpose_in_registers_with_entries_left_over(layout):
    check(lambda x: (x.T + 1, x.transpose(0, 2, 1)), normal(layout, (18, 35, 49)), layout, atol=0)
