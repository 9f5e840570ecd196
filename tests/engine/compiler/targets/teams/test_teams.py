"""How a team shares out its work, and that the simulator sees where that goes wrong."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gtd_jax.engine.compiler.kernel import written
from gtd_jax.engine.compiler.targets.teams import emitting
from tests.engine.compiler.running import check, kernel_of, natively, on_gpu, team
from tests.engine.simulator import H100, Fault

in_teams = pytest.mark.parametrize("threads", [1, 32, 64, 256])


def whole_numbers(*shape, dtype="float32"):
    return np.random.randint(-5, 6, (1, *shape)).astype(dtype)


def code_of(function, arguments, layout):
    return written(kernel_of(function, arguments, layout), emitting.emit)


@in_teams
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64"])
def test_reductions_of_any_length_and_dtype(threads, dtype, x64):
    def program(x):
        rows = [x[:count, :length] for count, length in [(1, 700), (3, 257), (9, 33), (40, 9)]]
        return [(row.sum(1, dtype=dtype), row.max(), (row > 4).any(1)) for row in rows]

    check(program, [whole_numbers(40, 700, dtype=dtype)], team(threads))


@in_teams
def test_an_update_in_place_shares_its_pass_with_a_sum(threads):
    def step(carry, _):
        weights, total = carry
        weights = lax.rem(weights + total, 7.0)
        return (weights, lax.rem(weights.sum(), 5.0)), None

    def program(x):
        return [lax.scan(step, (x[:n], x[0]), length=3)[0] for n in (70, 100, 300)]

    check(program, [whole_numbers(300)], team(threads))


@in_teams
def test_a_scatter_adds_in_order_even_where_windows_overlap(threads):
    def program(table, rows, starts, columns, new):
        numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
        windows = lax.scatter_add(table[0], starts[:, None], new.T[:, :9], numbers)
        return table.at[rows].add(new.T), table.T.at[:, columns].add(new), windows

    table, new = (
        np.random.normal(size=(1, *shape)).astype("float32") for shape in [(20, 50), (50, 30)]
    )
    places = [np.random.randint(5, size=(1, 30)).astype("int32") for _ in range(3)]
    found = natively(program, [table, *places, new], team(threads))
    expected = jax.jit(program)(*(x[0] for x in [table, *places, new]))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours[0], theirs)


@in_teams
def test_a_branch_may_overwrite_the_entry_that_chose_it(threads):
    def step(_, x):
        return lax.cond(x[37], lambda x: ~x, lambda x: jnp.roll(x, 1), x)

    check(lambda x: lax.fori_loop(0, 5, step, x), [whole_numbers(100) > 0], team(threads))


def decay(weights, phi):
    return lax.fori_loop(0, 9, lambda _, w: w - 0.01 * (w @ phi) * phi, weights)


def test_an_array_whose_entries_each_have_one_thread_needs_no_memory():
    arguments = [whole_numbers(1000) / 9, whole_numbers(1000) / 9]
    code = code_of(decay, arguments, team(32))
    assert (code.shared_bytes, code.scratch_bytes) == (0, 0)
    assert code_of(decay, [np.tile(x, 10) for x in arguments], team(32)).shared_bytes >= 40_000
    check(decay, arguments, team(32))


@pytest.mark.slow
def test_a_lone_thread_holds_only_so_much_for_itself():
    def program(x):
        return lax.fori_loop(0, 3, lambda _, rows: rows[::-1], [jnp.roll(x, k) for k in range(40)])

    code = code_of(program, [whole_numbers(200)], team(1))
    assert 0 < code.private_bytes <= 2**13 < code.scratch_bytes
    check(program, [whole_numbers(200)], team(1))


@pytest.mark.parametrize("shape", [(32, 32, 32), (37, 21, 50), (130, 3, 70), (9, 150, 40)])
@pytest.mark.parametrize("threads", [64, 256])
def test_products_in_tiles_with_ragged_edges_and_either_factor_turned(shape, threads):
    def program(a, b, c):
        return a @ b, c.T @ b, (a @ b).sum(0), jnp.max(a[:, None] + b.T, -1)

    rows, columns, terms = shape
    arguments = [(rows, terms), (terms, columns), (terms, rows)]
    check(program, [whole_numbers(*shape) for shape in arguments], team(threads), atol=0)


def test_a_product_loads_each_number_once_for_several_sums():
    text = code_of(lambda a, b: (a @ b)[0, 0], [whole_numbers(128, 128)] * 2, team(256)).text
    loads = re.findall(r"load float, ptr %\w+, align", text)
    assert 0 < 3 * len(loads) < text.count("fmul")


def test_the_busiest_arrays_get_the_shared_memory():
    def program(rare, busy):
        def step(count, arrays):
            rare, busy = arrays
            return rare.at[count].set(busy[count]), turned(busy[::-1] + rare[count + 1])

        return lax.fori_loop(0, 5, step, (rare, busy))

    arguments = [whole_numbers(500), whole_numbers(200)]
    cramped = team(64, dataclasses.replace(H100, shared_bytes=3000))
    assert code_of(program, arguments, cramped).scratch_bytes == 500 * 4
    check(program, arguments, cramped)


def turned(x):
    return lax.fori_loop(0, 3, lambda _, x: x[::-1] + 1, x)


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"call void @wait_for_block\(\)", "", "a race"),
        ("wait_for_block", "wait_for_warp", "a race"),
        (r"(icmp ult i64 %\w+), 36", r"\1, 64", "an illegal address|never written|a race"),
        (r"(ptr %a0, i64) 0", r"\1 2", "an illegal address"),
    ],
    ids=["no barriers", "too narrow a barrier", "past the end", "misaligned"],
)
def test_the_simulator_refuses_faulty_code(pattern, replacement, fault):
    def spoiled(code):
        assert re.search(pattern, code.text)
        return dataclasses.replace(code, text=re.sub(pattern, replacement, code.text))

    arguments = [whole_numbers(100)]
    on_gpu(kernel := kernel_of(turned, arguments, team(64)), arguments)
    with pytest.raises(Fault, match=fault):
        on_gpu(kernel, arguments, spoiled)
