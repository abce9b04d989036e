import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refopt
from tests.support import MANIFOLDS

ALL = [
    *MANIFOLDS,
    (refopt.Euclidean(), (4,)),
    (refopt.Stiefel(), (3, 3)),
    (refopt.Stiefel("qr"), (5, 2)),
    (refopt.Stiefel(), (2, 2, 5)),
    (refopt.Stiefel("qr"), (2, 5)),
    (refopt.Grassmann(), (2, 5)),
]
pytestmark = pytest.mark.parametrize(("manifold", "shape"), ALL, ids=str)
seeds = given(seed=st.integers(0, 10**6))


def sample(manifold, shape, seed):
    """A point, and two tangents of length 1/2."""
    rng = np.random.default_rng(seed)
    x = manifold.random(shape, rng)
    tangents = [manifold.project_tangent(x, rng.standard_normal(shape)) for _ in range(2)]
    return x, *(u / np.sqrt(4 * manifold.inner(x, u, u)) for u in tangents)


@seeds
def test_a_retraction_stays_on_the_manifold_and_is_first_order(manifold, shape, seed):
    x, u, _ = sample(manifold, shape, seed)
    assert all(manifold.contains(manifold.retract(x, size * u)).all() for size in (0, 1, 100))
    slope = (manifold.retract(x, 1e-5 * u) - manifold.retract(x, -1e-5 * u)) / 2e-5
    np.testing.assert_allclose(slope, u, atol=1e-7)


@seeds
def test_transport_is_tangent_and_lengthens_nothing(manifold, shape, seed):
    x, u, v = sample(manifold, shape, seed)
    y = manifold.retract(x, u)
    w = manifold.transport(x, y, v)
    np.testing.assert_allclose(manifold.project_tangent(y, w), w, atol=1e-11)
    if isinstance(manifold, refopt.Sphere | refopt.Stiefel | refopt.Grassmann):
        assert np.all(manifold.inner(y, w, w) <= 0.25)
    else:
        np.testing.assert_allclose(manifold.inner(y, w, w), 0.25)


@seeds
def test_log_inverts_exp_and_has_the_length_of_the_distance(manifold, shape, seed):
    x, u, _ = sample(manifold, shape, seed)
    y = manifold.exp(x, u)
    np.testing.assert_allclose(manifold.log(x, y), u, atol=1e-10)
    np.testing.assert_allclose(manifold.distance(x, y), 0.5)
    np.testing.assert_allclose(manifold.distance(x, x), 0, atol=1e-12)


@seeds
def test_the_riemannian_gradient_gives_directional_derivatives(manifold, shape, seed):
    x, u, _ = sample(manifold, shape, seed)
    g = np.random.default_rng(seed + 1).standard_normal(shape)
    assert manifold.inner(x, manifold.riemannian_gradient(x, g), u).sum() == pytest.approx(
        (g * u).sum()
    )


def test_membership_can_fail(manifold, shape):
    assert not manifold.contains(np.full(shape, np.nan)).any()
    assert manifold.contains(np.full(shape, -2.0)).any() == (manifold == refopt.Euclidean())
