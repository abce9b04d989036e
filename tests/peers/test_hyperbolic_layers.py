"""The hyperbolic operations and products beside geoopt, in float64."""

import geoopt
import numpy as np
import pytest
import torch

import refopt
from conformance.targets.geoopt import their_manifold

curvatures = pytest.mark.parametrize("c", [0.3, 1.0, 4.0])


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-10)


@curvatures
def test_the_ball(c):
    ours, rng = refopt.PoincareBall(c), np.random.default_rng(0)
    theirs = their_manifold(ours, torch.float64)
    x, y = ours.random((2, 7, 5), rng)
    a, m, w = rng.standard_normal((7, 5)), rng.standard_normal((3, 5)), rng.standard_normal(7)
    tx, ty, ta, tm, tw = map(torch.tensor, (x, y, a, m, w))
    close(ours.origin((7, 5)), theirs.origin(7, 5))
    close(ours.exp0(a / 4), theirs.expmap0(ta / 4))
    close(ours.log0(x), theirs.logmap0(tx))
    close(ours.mobius_add(x, y), theirs.mobius_add(tx, ty))
    close(ours.mobius_matvec(m, x), theirs.mobius_matvec(tm, tx))
    close(ours.centroid(x), theirs.weighted_midpoint(tx))
    close(ours.centroid(x, w), theirs.weighted_midpoint(tx, tw, posweight=True))
    close(ours.pairwise_distance(x, y), theirs.dist(tx[:, None], ty))
    for signed in (False, True):
        distance = ours.hyperplane_distance(x, y, a, signed=signed)
        close(distance, theirs.dist2plane(tx, ty, ta, signed=signed))


@curvatures
def test_the_lorentz_model_directly_and_through_the_ball(c):
    ours, rng = refopt.Lorentz(1 / c), np.random.default_rng(0)
    theirs, ball = (their_manifold(m, torch.float64) for m in (ours, refopt.PoincareBall(c)))
    x, y, z = ours.random((3, 7, 5), rng)
    m, w = rng.standard_normal((3, 4)), rng.standard_normal(7)
    tx, ty, u = torch.tensor(x), torch.tensor(y), torch.tensor(ours.log0(x))
    close(ours.origin((7, 5)), theirs.origin(7, 5))
    close(ours.log0(x), theirs.logmap0(tx))
    close(ours.exp0(ours.log0(x)), theirs.expmap0(u))
    close(ours.pairwise_distance(x, y), theirs.dist(tx[:, None], ty))
    bx, by, bz = (torch.tensor(ours.to_ball(points)) for points in (x, y, z))
    close(ours.distance(x, y), ball.dist(bx, by))
    close(ours.to_ball(ours.mobius_add(x, y)), ball.mobius_add(bx, by))
    close(ours.to_ball(ours.mobius_matvec(m, x)), ball.mobius_matvec(torch.tensor(m), bx))
    centre = ball.weighted_midpoint(bx, torch.tensor(w), posweight=True)
    close(ours.to_ball(ours.centroid(x, w)), centre)
    distance = ours.hyperplane_distance(x, y, ours.log(y, z), signed=True)
    close(distance, ball.dist2plane(bx, by, ball.logmap(by, bz), signed=True))


def test_riemannian_adam_on_a_product():
    factors = [(refopt.Sphere(), 3), (refopt.PoincareBall(0.7), 4), (refopt.Stiefel("qr"), (3, 2))]
    ours, rng = refopt.Product(factors), np.random.default_rng(0)
    theirs = geoopt.ProductManifold(*((their_manifold(m, torch.float64), s) for m, s in factors))
    x, y = ours.random((2, 5, 13), rng)
    point = geoopt.ManifoldParameter(torch.tensor(x), manifold=theirs)
    optimizer, rule = (
        geoopt.optim.RiemannianAdam([point], 0.1),
        refopt.RiemannianAdam(0.1, manifold=ours),
    )
    state = rule.init(x)
    for g in rng.standard_normal((20, 5, 13)):
        point.grad = torch.tensor(g)
        optimizer.step()
        x, state = rule.step(x, g, state)
    close(x, point)
    plain = refopt.Product(factors[:2])  # geoopt has no distance on Stiefel
    pairs = ((their_manifold(m, torch.float64), s) for m, s in factors[:2])
    x, y = x[:, :7], y[:, :7]
    distance = geoopt.ProductManifold(*pairs).dist(torch.tensor(x), torch.tensor(y))
    close(plain.distance(x, y), distance)
