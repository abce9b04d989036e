"""The sphere at zero, at extreme sizes and at the antipode, in both packages."""

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlx_backend as optim
import refopt
from tests.mlx_backend.packages import in_both

SPHERE = refopt.Sphere()


@in_both
def test_every_finite_vector_has_a_projection(call):
    got = call(SPHERE, "project", np.outer([0, 1e-37, 1, 8e37], [3, -4]))
    assert_allclose(got, [[1, 0], *[[0.6, -0.8]] * 3], atol=1e-7)
    assert np.isnan(call(SPHERE, "project", np.array([np.nan, 0]))).all()


def test_the_reference_projects_all_of_float64():
    assert_allclose(SPHERE.project(np.outer([1e-300, 1e300], [3, -4])), [[0.6, -0.8]] * 2)


@in_both
@pytest.mark.parametrize("gap", [0, 1e-7, 1e-6, 1e-3])
def test_log_at_and_near_the_antipode(call, gap):
    rng = np.random.default_rng(0)
    x = np.concatenate([np.eye(3), SPHERE.random((50, 3), rng)])
    y = SPHERE.project(gap * rng.standard_normal(x.shape) - x)
    u = call(SPHERE, "log", x, y)
    assert_allclose((u * x).sum(-1), 0, atol=1e-6)
    assert_allclose(np.linalg.norm(u, axis=-1), SPHERE.distance(x, y), atol=1e-6)
    assert_allclose(SPHERE.exp(x, u), y, atol=2e-6)


@in_both
def test_log_is_refused_on_a_sphere_of_two_points(call):
    with pytest.raises(ValueError, match="at least two coordinates"):
        call(SPHERE, "log", np.ones(1), -np.ones(1))


def test_gradients_stay_finite():
    sphere, x = optim.Sphere(), mx.array([0.6, 0.0, -0.8])
    for method in (sphere.log, sphere.distance):
        for gradient in mx.grad(lambda a, b: method(a, b).sum(), (0, 1))(x, -x):
            assert mx.isfinite(gradient).all()
    gradient = mx.grad(lambda a: sphere.project(a)[1])
    assert not gradient(0 * x).any()
    for size in (1e-30, 1e30):
        assert_allclose(np.array(gradient(size * x)) * size, [0, 1, 0], atol=1e-6)
