"""Steps on SPD at every scale and near its limits, in both packages."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlx_backend as optim
import refopt
from tests.mlx_backend.packages import stepped
from tests.mlx_backend.test_spd import SPD, U, X, in_any_units, with_eigenvalues

packages = pytest.mark.parametrize("package", [refopt, optim], ids=["reference", "backend"])


@packages
@in_any_units
def test_no_step_depends_on_the_units(package, units):
    got = stepped(package, "RiemannianAdam", SPD, units * X, lambda _: U / units, 5, stabilize=2)
    expected = stepped(refopt, "RiemannianAdam", SPD, X, lambda _: U, 5)
    assert_allclose(got / units, expected, atol=5e-6)


@packages
@pytest.mark.parametrize("size", [0, 1e-30])
def test_a_point_without_a_reason_to_move_keeps_every_bit(package, size):
    for x in (X, 1e-35 * X, X * np.outer(*[[1e-9, 1, 1]] * 2), with_eigenvalues(1, 0.1, 2e-7)):
        x = np.float32(x)
        y = stepped(package, "RiemannianAdam", SPD, x, lambda _: size * U, 10, stabilize=2)
        assert_array_equal(np.float32(y), x)


@packages
def test_an_ill_conditioned_start_is_not_pulled_back(package):
    x = with_eigenvalues(1, 0.1, 2e-6)
    y = stepped(package, "RiemannianAdam", SPD, x, np.linalg.inv, 3, rate=0.01, stabilize=2)
    assert SPD.distance(x, y) < 0.1


@packages
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_steps_stay_definite_after_huge_gradients(package, size):
    rng = np.random.default_rng(0)
    for gradient in (
        lambda _: 1e30 * rng.standard_normal((3, 3)),
        lambda _: -1e12 * np.ones((3, 3)),
    ):
        y = stepped(package, "RiemannianSGD", SPD, size * X, gradient, 25, rate=10, momentum=0.9)
        assert SPD.contains(y) and np.diag(y).min() > 0.99e-30 and y.max() < 1.01e30
