"""Grassmann, wide Stiefel and SPD beside pymanopt and geoopt, which compute in float64."""

import geoopt
import mlx.core as mx
import numpy as np
import pymanopt
import pytest
import torch
from numpy.testing import assert_allclose

import mlx_backend as optim
import refopt


def sample(spec, shape):
    """Two points, a tangent at the first, and any matrix."""
    rng = np.random.default_rng(0)
    (x, y), (g, h) = spec.random((2, *shape), rng), rng.standard_normal((2, *shape))
    return x, y, spec.project_tangent(x, h), g


@pytest.mark.parametrize("shape", [(3, 1), (5, 3), (12, 4)], ids=str)
def test_grassmann_beside_pymanopt(shape):
    ours, theirs = refopt.Grassmann(), pymanopt.manifolds.Grassmann(*shape)
    x, y, u, g = sample(ours, shape)
    for got, expected in [
        (ours.project_tangent(x, g), theirs.projection(x, g)),
        (ours.riemannian_gradient(x, g), theirs.euclidean_to_riemannian_gradient(x, g)),
        (ours.inner(x, u, u), theirs.inner_product(x, u, u)),
        (ours.retract(x, u), theirs.retraction(x, u)),
        (ours.transport(x, y, u), theirs.transport(x, y, u)),
        (ours.log(x, y), theirs.log(x, y)),
        (ours.distance(x, y), theirs.dist(x, y)),
    ]:
        assert_allclose(got, expected, atol=1e-12)
    # Its `exp` ends with a QR decomposition, which gives another basis of the same subspace.
    got, expected = ours.exp(x, u), theirs.exp(x, u)
    assert_allclose(got @ got.T, expected @ expected.T, atol=1e-12)


@pytest.mark.parametrize("shape", [(3, 2), (5, 3), (12, 4)], ids=str)
def test_wide_stiefel_and_far_pairs_beside_both(shape):
    ours, theirs = refopt.Stiefel(), pymanopt.manifolds.Stiefel(*shape, retraction="polar")
    x, y, u, g = sample(ours, shape)
    qr = geoopt.EuclideanStiefel().retr(torch.tensor(x), torch.tensor(u))
    assert_allclose(refopt.Stiefel("qr").retract(x.T, u.T).T, qr, atol=1e-12)
    assert_allclose(ours.project_tangent(x.T, g.T).T, theirs.projection(x, g), atol=1e-12)
    assert_allclose(ours.retract(x.T, u.T).T, theirs.retraction(x, u), atol=1e-12)
    assert_allclose(ours.exp(x.T, 5 * u.T).T, theirs.exp(x, 5 * u), atol=1e-10)
    assert_allclose(theirs.exp(x, ours.log(x.T, y.T).T), y, atol=1e-10)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_spd_at_any_scale_beside_pymanopt(size):
    ours, theirs = refopt.SPD(), pymanopt.manifolds.SymmetricPositiveDefinite(4)
    x, y, u, _ = (size * a for a in sample(ours, (4, 4)))
    assert_allclose(ours.distance(x, y), theirs.dist(x, y), rtol=1e-12)
    assert_allclose(ours.inner(x, u, u), theirs.inner_product(x, u, u), rtol=1e-12)
    assert_allclose(ours.retract(x, u), theirs.retraction(x, u), atol=1e-12 * size)
    assert_allclose(ours.exp(x, u), theirs.exp(x, u), atol=1e-11 * size)
    assert_allclose(ours.log(x, y), theirs.log(x, y), atol=1e-12 * size)


@pytest.mark.parametrize(
    ("name", "their_name"), [("distance", "dist"), ("log", "logmap"), ("exp", "expmap")]
)
def test_spds_gradients_in_float64_beside_geoopt(name, their_name):
    x, y, _, g = sample(refopt.SPD(), (4, 4))
    tensors = [torch.tensor(a, requires_grad=True) for a in (x, y)]
    result = getattr(geoopt.SymmetricPositiveDefinite(), their_name)(*tensors)
    (result * torch.tensor(g + g.T)).sum().backward()
    with mx.stream(mx.cpu):
        a, b, weights = (mx.array(a, mx.float64) for a in (x, y, g + g.T))
        ours = mx.grad(lambda *both: (getattr(optim.SPD(), name)(*both) * weights).sum(), (0, 1))
        for got, tensor in zip(ours(a, b), tensors, strict=True):
            assert_allclose(got, (tensor.grad + tensor.grad.T) / 2, atol=1e-10)
