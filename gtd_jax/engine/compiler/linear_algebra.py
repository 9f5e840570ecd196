"""Factorisations and solves of small matrices, as loops in JAX whose code is the same at any size.

A step works on whole rows under a mask, which takes two to six times LAPACK's operations. That is
repaid only while LAPACK's own time goes into calls and short loops, so larger matrices are refused.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gtd_jax.engine.compiler.borrowed import lowering_of
from gtd_jax.engine.compiler.terms import Unsupported
from gtd_jax.tracing.types import Array

T = TypeVar("T")
# Of a matrix's shorter side.
LARGEST = {"cholesky": 128, "triangular_solve": 128, "lu": 64, "qr": 64, "svd": 32, "eigh": 16}
_MOST_SWEEPS = 30  # Jacobi's method converges quadratically, and seldom needs ten
_Pair: TypeAlias = tuple[Array, Array]


def _require_small(name: str, a: Array) -> None:
    if min(a.shape[-2:]) > LARGEST[name]:
        raise Unsupported(f"{name} of a matrix larger than {LARGEST[name]} × {LARGEST[name]}")
    if not a.size:
        raise Unsupported(f"{name} of an empty matrix")


def _for_each(function: Callable[..., T], a: Array, *others: Array) -> T:
    """For each matrix in the last two axes of `a`."""
    for _ in a.shape[:-2]:
        function = jax.vmap(function)
    return function(a, *others)


def _repeated(count: int, step: Callable[[Array, T], T], start: T) -> T:
    """The counter is unsigned, which spares every index its test for being negative."""
    return lax.fori_loop(np.uint32(0), np.uint32(count), step, start)


def _numbers(count: int) -> Array:
    return lax.iota("uint32", count)


def _with_row(a: Array, place: Array, row: Array) -> Array:
    return lax.dynamic_update_index_in_dim(a, row, place, 0)


def _cholesky(a: Array) -> Array:
    """All NaN unless the matrix is positive definite."""
    _require_small("cholesky", a)
    numbers = _numbers(a.shape[-1])

    def factor(a: Array) -> Array:
        def step(j: Array, state: _Pair) -> _Pair:
            upper, failed = state
            row = a[:, j] - upper[:, j] @ upper
            root = jnp.sqrt(row[j])
            scaled = jnp.where(numbers > j, row / root, jnp.where(numbers == j, root, 0))
            return _with_row(upper, j, scaled), failed | (row[j] <= 0)

        upper, failed = _repeated(len(a), step, (jnp.zeros_like(a), np.False_))
        return jnp.where(failed, np.nan, upper.T)

    return _for_each(factor, a)


def _triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    _require_small("triangular_solve", a)
    if transpose_a == left_side:
        a = a.mT
        lower = not lower
    size = a.shape[-1]
    numbers = _numbers(size)

    def substitute(a: Array, b: Array) -> Array:
        def step(count: Array, x: Array) -> Array:
            i = count if lower else size - 1 - count
            row = b[i] - jnp.where(numbers < i if lower else numbers > i, a[i], 0) @ x
            return _with_row(x, i, row if unit_diagonal else row / a[i, i])

        return _repeated(size, step, jnp.zeros_like(b))

    return _for_each(substitute, a, b) if left_side else _for_each(substitute, a, b.mT).mT


def _lu(a: Array) -> list[Array]:
    _require_small("lu", a)
    return lowering_of(lax.linalg.lu_p, on_cpu=False)(a)


def _unit(a: Array) -> Array:
    """What to divide by, so that squares neither overflow nor underflow."""
    return jnp.where((largest := abs(a).max()) > 0, largest, 1)


def _reflected(columns: Array, j: Array, reflector: Array, tau: Array) -> Array:
    """Each row times I − τvvᵀ. LAPACK keeps the entries of v that follow its 1 at place j."""
    numbers = _numbers(len(reflector))
    v = jnp.where(numbers > j, reflector, numbers == j)
    return columns - jnp.outer(tau * (columns @ v), v)


def _reflectors(a: Array) -> _Pair:
    """Householder's QR factorisation of one matrix, with LAPACK's signs and layout."""
    numbers = _numbers(len(a))

    def step(j: Array, state: _Pair) -> _Pair:
        columns, taus = state
        column = columns[j]
        first = column[j]
        rest = jnp.where(numbers >= j, column, 0)
        needed = ((numbers > j) & (column != 0)).any()
        length = _unit(rest) * jnp.linalg.norm(rest / _unit(rest))
        beta = jnp.where(needed, -jnp.copysign(length, first), first)
        tau = jnp.where(needed, (beta - first) / beta, 0)
        below = jnp.where(needed, column / (first - beta), 0)
        column = jnp.where(numbers > j, below, jnp.where(numbers == j, beta, column))
        later = _numbers(len(columns))[:, None] > j
        columns = jnp.where(later, _reflected(columns, j, column, tau), columns)
        return _with_row(columns, j, column), _with_row(taus, j, tau)

    columns, taus = _repeated(min(a.shape), step, (a.T, jnp.zeros(min(a.shape), a.dtype)))
    return columns.T, taus


def _product_of(reflectors: Array, taus: Array, count: int) -> Array:
    """That many columns of Q."""

    def step(done: Array, columns: Array) -> Array:
        j = len(taus) - 1 - done
        return _reflected(columns, j, reflectors[:, j], taus[j])

    return _repeated(len(taus), step, jnp.eye(count, len(reflectors), dtype=taus.dtype)).T


def _geqrf(a: Array) -> list[Array]:
    _require_small("qr", a)
    return list(_for_each(_reflectors, a))


def _householder_product(a: Array, taus: Array) -> Array:
    _require_small("qr", a)
    return _for_each(functools.partial(_product_of, count=a.shape[-1]), a, taus)


def _orthogonalised(rows: Array) -> _Pair:
    """RA with orthogonal rows and the rotation R, for entries of about 1 (Hestenes 1958)."""
    count, length = rows.shape
    epsilon = float(jnp.finfo(rows.dtype).eps)
    first, second = (jnp.asarray(places, "uint32") for places in np.triu_indices(count, 1))

    def rotate(pair: Array, state: _Pair) -> _Pair:
        both, moved = state
        p, q = both[first[pair]], both[second[pair]]
        pp, qq, pq = (x[:length] @ y[:length] for x, y in ((p, p), (q, q), (p, q)))
        oblique = abs(pq) > epsilon * jnp.sqrt(pp * qq)
        needed = oblique & (jnp.minimum(pp, qq) > (epsilon / 16) ** 2)
        cotangent = (qq - pp) / (2 * pq)
        tangent = 1 / (cotangent + jnp.copysign(jnp.sqrt(1 + cotangent**2), cotangent))
        tangent = jnp.where(needed, tangent, 0)
        cosine = lax.rsqrt(1 + tangent**2)
        both = _with_row(both, first[pair], cosine * (p - tangent * q))
        both = _with_row(both, second[pair], cosine * (q + tangent * p))
        # An angle that is within the rounding of its sum does not call for another sweep.
        return both, moved | (needed & (pq * pq > length * epsilon**2 * pp * qq))

    def sweep(state: tuple[Array, _Pair]) -> tuple[Array, _Pair]:
        return state[0] + 1, _repeated(len(first), rotate, (state[1][0], np.False_))

    both = jnp.hstack([rows, jnp.eye(count, dtype=rows.dtype)])
    if count > 1:
        start = jnp.int32(0), (both, jnp.bool_(True))
        _, (both, _) = lax.while_loop(lambda s: s[1][1] & (s[0] < _MOST_SWEEPS), sweep, start)
    return both[:, :length], both[:, length:]


def _if_finite(a: Array, *results: Array) -> list[Array]:
    return [jnp.where(jnp.isfinite(a).all(), result, np.nan) for result in results]


def _svd(
    a: Array,
    *,
    full_matrices: bool,
    compute_uv: bool,
    subset_by_index: tuple[int, int] | None,
    algorithm: object = None,
) -> list[Array]:
    """The sign of a pair of singular vectors is arbitrary, and need not be LAPACK's."""
    _require_small("svd", a)
    short, long = sorted(a.shape[-2:])
    if subset_by_index not in (None, (0, short)):
        raise Unsupported("svd with subset_by_index")
    if full_matrices and compute_uv and long > LARGEST["qr"]:
        raise Unsupported(f"svd with full_matrices and a side of more than {LARGEST['qr']}")

    def factor(a: Array) -> list[Array]:
        wide = len(a) == short
        rows, rotation = _orthogonalised((a if wide else a.T) / _unit(a))
        lengths = jnp.linalg.norm(rows, axis=1)
        order = jnp.argsort(-lengths)
        # Dividing by the lengths would leave no direction for a row of zeros.
        reflectors, taus = _reflectors(rows[order].T)
        signs = jnp.where(jnp.diagonal(reflectors) < 0, -1, 1).astype(a.dtype)
        left = rotation[order].T * signs
        right = _product_of(reflectors, taus, long if full_matrices else short)
        vectors = (left, right.T) if wide else (right, left.T)
        return _if_finite(a, lengths[order] * _unit(a), *(vectors if compute_uv else ()))

    return _for_each(factor, a)


def _eigh(
    a: Array,
    *,
    lower: bool,
    sort_eigenvalues: bool,
    subset_by_index: tuple[int, int] | None,
    algorithm: object = None,
) -> list[Array]:
    """The sign of an eigenvector is arbitrary, and need not be LAPACK's."""
    _require_small("eigh", a)
    if subset_by_index not in (None, (0, a.shape[-1])):
        raise Unsupported("eigh with subset_by_index")

    def factor(a: Array) -> list[Array]:
        a = jnp.where(jnp.tri(len(a), dtype=bool), *((a, a.T) if lower else (a.T, a)))
        scaled = a / _unit(a)
        # With no eigenvalue below 0, the singular vectors are the eigenvectors.
        shift = 1.5 * jnp.linalg.norm(scaled) * jnp.eye(len(a), dtype=a.dtype)
        _, vectors = _orthogonalised(scaled + shift)
        values = ((vectors @ scaled) * vectors).sum(axis=1) / (vectors * vectors).sum(axis=1)
        order = jnp.argsort(values)
        return _if_finite(a, vectors[order].T, values[order] * _unit(a))

    return _for_each(factor, a)


COMPOSITES: dict[str, Callable[..., Array | list[Array]]] = {
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "lu": _lu,
    "geqrf": _geqrf,
    "householder_product": _householder_product,
    "svd": _svd,
    "eigh": _eigh,
}
