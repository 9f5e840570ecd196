"""One battery over every algorithm, and the direction that each takes in expectation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import (
    ALGORITHMS,
    mdp_arrays,
    named,
    near,
    random_stream,
    replay,
    rows,
    some_params,
)

every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS.values(), ids=ALGORITHMS)
THETA = np.array([0.3, -0.2, 0.5, 0.1])


def stream_for(algorithm):
    return random_stream(10, values="action" if algorithm.values == "action" else "state")


@every_algorithm
@pytest.mark.release
def test_jit_vmap_and_grad_agree_with_eager_steps(algorithm, x64):
    params, stream = some_params(algorithm), stream_for(algorithm)
    state = algorithm.init(params, THETA)
    for t in rows(stream):
        state = algorithm.update(params, state, t)

    def total(params):
        return replay(algorithm, params, THETA, stream).theta.sum()

    # One batch holds the params themselves, and each one nudged either way.
    leaves, structure = jax.tree.flatten(params)
    nudges = 1e-6 * np.vstack([np.zeros(len(leaves)), np.eye(len(leaves)), -np.eye(len(leaves))])
    totals, gradients = jax.jit(jax.vmap(jax.value_and_grad(total)))(
        structure.unflatten((np.array(leaves) + nudges).T)
    )
    assert totals[0] == near(state.theta.sum(), abs=1e-12)
    differences = (totals[1 : 1 + len(leaves)] - totals[1 + len(leaves) :]) / 2e-6
    gradient = np.array([leaf[0] for leaf in jax.tree.leaves(gradients)])
    np.testing.assert_allclose(gradient, differences, atol=1e-7)
    assert (gradient != 0).all(), "a hyper-parameter is stored but never used"


@every_algorithm
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_state_keeps_the_dtype_of_the_weights(algorithm, dtype, x64):
    params = some_params(algorithm)
    state = jax.eval_shape(
        lambda: replay(algorithm, params, THETA.astype(dtype), stream_for(algorithm))
    )
    chex.assert_type(jax.tree.leaves(state), dtype)


@every_algorithm
def test_products_ask_for_full_precision(algorithm):
    params = some_params(algorithm)
    t = jax.tree.map(jnp.asarray, rows(stream_for(algorithm))[0])
    text = jax.jit(algorithm.update).lower(params, algorithm.init(params, THETA), t).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products or algorithm is gtd.lspe  # all of its products are in twice the digits
    assert all("HIGHEST" in line for line in products)


@pytest.mark.slow
@every_algorithm
def test_sparse_features_equal_dense(algorithm, x64):
    rng, stream = np.random.default_rng(1), stream_for(algorithm)
    fields = ("phi", "next_phi", "next_phi_behaviour", "next_phi_sampled")
    sparse = {
        k: gtd.Sparse(rng.integers(4, size=(10, 2)), rng.normal(size=(10, 2)), 4) for k in fields
    }
    dense = {k: v.dense() for k, v in sparse.items()}
    for params in {some_params(algorithm), some_params(algorithm, lam=None, zeta=None)}:
        a, b = (
            replay(algorithm, params, THETA, stream.replace(**fields)) for fields in (sparse, dense)
        )
        np.testing.assert_allclose(a.theta, b.theta, atol=1e-12)


class TestByHand(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_one_step(self):
        params = gtd.gq.params(alpha=0.5, eta=2)
        state = gtd.gq.init(params, [1, 2])._replace(w=jnp.array([0.5, 0.0]))
        t = gtd.Transition(phi=[1, 0], reward=1, discount=0.5, next_phi=[0, 1])
        new = self.variant(gtd.gq.update)(params, state, t)  # δ = 1 and φ·w = 0.5
        chex.assert_trees_all_close(new, gtd.State(np.array([1.5, 1.875]), np.array([1.0, 0.0])))


def test_aliases_share_their_functions():
    pairs = [
        (gtd.gq, gtd.tdc),
        (gtd.gq2, gtd.gtd2),
        (gtd.gq_neu, gtd.gtd),
        (gtd.expected_sarsa, gtd.td),
    ]
    for alias, original in pairs:
        assert alias.update == original.update
        assert (alias.name, alias.label) != (original.name, original.label)


@pytest.mark.parametrize(
    ("algorithm", "field"),
    [(gtd.sarsa, "next_phi_sampled"), (gtd.ab, "next_phi_behaviour"), (gtd.abtd, "target_prob")],
)
def test_an_absent_field_is_named(algorithm, field):
    params = some_params(algorithm)
    t = gtd.Transition(phi=THETA, reward=1.0, discount=0.9, next_phi=THETA)
    with pytest.raises(ValueError, match=field):
        algorithm.update(params, algorithm.init(params, THETA), t)


class Enumerated:
    """Every transition of an off-policy MDP with γ < 1, written out from its arrays."""

    def __init__(self, by_action):
        arrays = mdp_arrays(3, states=5, action_values=by_action)
        P, R, gamma, mu, pi, phi, _ = arrays.values()
        self.problem = gtd.problems.from_arrays(**arrays)
        d = np.linalg.matrix_power(np.einsum("sa,sat->st", mu, P), 200)[0]
        s, a, s2, a2, s3 = np.indices((5, 2, 5, 2, 5)).reshape(5, -1)
        self.weights = d[s] * mu[s, a] * P[s, a, s2]
        if by_action:
            self.weights *= mu[s2, a2] / 5
            mean = {
                k: np.einsum("sa,san->sn", policy, phi)[s2]
                for k, policy in {"pi": pi, "mu": mu}.items()
            }
            fields = {"phi": phi[s, a], "next_phi": mean["pi"], "next_phi_behaviour": mean["mu"]}
            fields["next_phi_sampled"] = phi[s2, a2]
        else:
            self.weights *= pi[s, a2] * P[s, a2, s3]
            fields = {"phi": phi[s], "next_phi": phi[s2], "next_phi_sampled": phi[s3]}
            fields["rho"] = (pi / mu)[s, a]
        self.t = gtd.Transition(reward=R[s, a, s2], discount=np.full(len(s), gamma), **fields)

    def outer(self, left, right, rho=1.0):
        return (left.T * self.weights * rho) @ right

    def settled_direction(self, algorithm, theta):
        """The expected change in θ per unit of α, once the secondary weights have settled."""
        params = some_params(algorithm, alpha=1e-8, eta=1.0, lam=None)
        start = algorithm.init(params, theta)
        names = [name for name in ("w", "v") if getattr(start, name) is not None]

        def change(secondary):
            state = start._replace(**dict(zip(names, secondary.reshape(-1, 3), strict=True)))
            new = jax.vmap(algorithm.update, (None, None, 0))(params, state, self.t)
            moves = [
                self.weights @ (getattr(new, k) - getattr(state, k)) for k in ["theta", *names]
            ]
            return jnp.concatenate(moves) / 1e-8

        zero = jnp.zeros(3 * len(names))
        if names:
            zero = -np.linalg.solve(jax.jacfwd(change)(zero)[3:], change(zero)[3:])
        return change(zero)[:3]


BOTH = ["td", "gtd", "gtd2", "tdc", "bs_gtd", "bs_gtd2", "brm", "gtd+", "gtd2+", "tdc+"]
ACTION = [
    "sarsa",
    "factored_gq",
    "double_factored_gq",
    "ab",
    "hybrid_gq",
    "hybrid_gq+",
    "factored_gq+",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "by_action"),
    [(name, False) for name in [*BOTH, "brm_double"]] + [(name, True) for name in BOTH + ACTION],
)
def test_expected_direction(name, by_action, x64):
    mdp, theta = Enumerated(by_action), jnp.array([0.4, -0.7, 0.2])
    t, inverse = mdp.t, np.linalg.inv
    x, p = t.phi, 0.8 * t.next_phi
    m = 0.8 * t.next_phi_behaviour if by_action else p
    A, C, A_mu = mdp.outer(x, x - p, t.rho), mdp.outer(x, x), mdp.outer(x, x - m)
    u = mdp.outer(x, t.reward + (p - x) @ theta, t.rho)

    def squared_td_error(theta):
        return (mdp.weights * t.rho) @ (t.reward + (p - x) @ theta) ** 2

    expected = {
        "td": u,
        "sarsa": mdp.outer(x, t.reward + (m - x) @ theta),
        "brm": -jax.grad(squared_td_error)(theta) / 2,
        "brm_double": -jax.grad(lambda th: gtd.metrics.rmsbe(mdp.problem, th) ** 2)(theta) / 2,
        "gtd": A.T @ u,
        "bs_gtd": C @ u,
        "bs_gtd2": u,
        "ab": A.T @ inverse(A_mu) @ u,
        "hybrid_gq": A.T @ inverse(A_mu).T @ u,
    }.get(name.rstrip("+"), A.T @ inverse(C) @ u)
    np.testing.assert_allclose(mdp.settled_direction(named(name), theta), expected, atol=2e-7)


@pytest.mark.parametrize("algorithm", [gtd.hybrid_gq, gtd.tdgq])
def test_hybrids_are_expected_sarsa_on_policy(algorithm, x64):
    stream = random_stream(values="action")
    stream = stream.replace(next_phi_behaviour=stream.next_phi)
    expected = replay(gtd.td, gtd.td.params(alpha=0.05), THETA, stream)
    np.testing.assert_allclose(
        replay(algorithm, some_params(algorithm), THETA, stream).theta, expected.theta
    )
