"""SPD at every scale, near its limits, and under differentiation, in both packages."""

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlx_backend as optim
import refopt
from refopt.manifolds.matrices import sym
from tests.mlx_backend.packages import assert_gradients_match, backend, in_both

SPD, RNG = refopt.SPD(), np.random.default_rng(0)
X, Y = SPD.random((2, 3, 3), RNG)
U, V, W = sym(RNG.standard_normal((3, 3, 3))) / 2
TURN = refopt.Stiefel().random((3, 3), RNG)
UNITS = {"tiny": [1e-10] * 3, "huge": [1e10] * 3, "mixed": [1e-9, 1, 1e9]}
in_any_units = pytest.mark.parametrize("units", [np.outer(d, d) for d in UNITS.values()], ids=UNITS)


def with_eigenvalues(*values):
    return np.float64(np.float32(sym(TURN * values @ TURN.T)))


@in_both
@in_any_units
def test_no_map_depends_on_the_units(call, units):
    x, y, u, v = (units * a for a in (X, Y, U, V))
    assert call(SPD, "contains", x) and not call(SPD, "contains", x + x.max() * np.tri(3) / 9)
    for got, expected in [
        (call(SPD, "project", x) / units, X),
        (call(SPD, "riemannian_gradient", x, U / units) / units, X @ U @ X),
        (call(SPD, "inner", x, u, v), SPD.inner(X, U, V)),
        (call(SPD, "retract", x, u) / units, SPD.retract(X, U)),
        (call(SPD, "transport", x, y, v) / units, SPD.transport(X, Y, V)),
        (call(SPD, "exp", x, u) / units, SPD.exp(X, U)),
        (call(SPD, "log", x, y) / units, SPD.log(X, Y)),
        (call(SPD, "distance", x, y), SPD.distance(X, Y)),
    ]:
        assert_allclose(got, expected, atol=5e-6)


@in_both
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_maps_between_the_smallest_and_the_largest_points(call, size):
    x, y, stretch = size * X, X / size, -2 * np.log(size)
    assert call(SPD, "distance", x, y) == pytest.approx(abs(stretch) * 3**0.5, rel=1e-6)
    assert_allclose(call(SPD, "log", x, y) / size / stretch, X, atol=2e-6)
    assert_allclose(call(SPD, "exp", x, stretch * x) * size, X, atol=2e-4)
    assert_allclose(call(SPD, "transport", x, y, size * V) * size, V, atol=5e-6)


def test_the_distance_of_points_that_are_thin_in_different_directions():
    x, y = with_eigenvalues(1, 1e-2, 1e-4), with_eigenvalues(1e-4, 1e-2, 1)
    assert backend(SPD, "distance", x, y) == pytest.approx(SPD.distance(x, y), rel=1e-3)


@in_both
def test_projection_repairs_only_what_needs_it(call):
    assert_array_equal(call(SPD, "project", np.zeros((3, 3))), np.eye(3))
    for size in (1e-20, 1e20):
        y = call(SPD, "project", size * with_eigenvalues(2, -1, 0)) / size
        assert_allclose(np.linalg.eigvalsh(y), [2e-5, 1, 2], atol=2e-6)


@in_both
def test_bounds_that_are_asked_for_hold(call):
    x, bounded = with_eigenvalues(1e4, 1, 1e-2), refopt.SPD(0.5, 2)
    for y, expected in [
        (call(bounded, "project", x), [0.5, 1, 2]),
        (call(bounded, "project", 0 * x), [0.5] * 3),
        (call(bounded, "retract", np.eye(3), 9 * np.eye(3)), [2] * 3),
        (call(refopt.SPD(max_condition=100), "project", x), [100, 100, 1e4]),
    ]:
        assert_allclose(np.linalg.eigvalsh(y), expected, rtol=1e-3)


def test_random_points_keep_the_bounds():
    spd = optim.SPD(min_eigenvalue=2)
    for x in (np.array(spd.random((9, 3, 3))), spd.spec.random((9, 3, 3), RNG)):
        assert np.linalg.eigvalsh(x).min() > 1.999
    with pytest.raises(ValueError, match="square"):
        spd.random((3, 4))


@pytest.mark.parametrize(
    "settings",
    [{"max_condition": 0.5}, {"max_eigenvalue": np.nan}, {"min_eigenvalue": -1}],
    ids=str,
)
def test_bounds_that_make_no_sense_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        refopt.SPD(**settings)


def test_a_run_saved_with_the_first_releases_bounds_resumes_with_them(tmp_path):
    item = {"type": "SPD", "min_eigenvalue": 1e-6, "max_eigenvalue": 1e6, "max_condition": 1e5}
    old, x = optim.RiemannianAdam(manifold=refopt.from_item(item)), {"x": mx.array(X)}
    old.init(x)
    old.save(tmp_path / "run.cbor", x)
    new = optim.RiemannianAdam(manifold=optim.SPD())
    with pytest.warns(UserWarning, match="min_eigenvalue=1e-06"):
        new.load(tmp_path / "run.cbor", x)
    assert refopt.into_item(new.settings.rule.manifold) == item


@pytest.mark.parametrize(
    ("x", "y"),
    [(X, Y), (np.eye(3), 2 * np.eye(3)), (with_eigenvalues(2, 2, 1), with_eigenvalues(3, 3, 3))],
    ids=["distinct", "all equal", "equal to rounding"],
)
def test_gradients_of_every_map(x, y):
    for name, arrays in [
        ("project", [x]),
        ("project", [x - 5 * np.eye(3)]),
        ("riemannian_gradient", [x, U]),
        ("inner", [x, U, V]),
        ("retract", [x, U]),
        ("retract", [x, 0 * U]),
        ("transport", [x, y, V]),
        ("exp", [x, y - x]),
        ("log", [x, y]),
        ("distance", [x, y]),
    ]:
        assert_gradients_match(SPD, name, arrays, [W, V, U][: len(arrays)], 2e-5)


def test_gradients_where_bounds_hold_eigenvalues():
    for spec in (refopt.SPD(1.5, 2.5), refopt.SPD(max_condition=2)):
        for x in (with_eigenvalues(3, 2, 1), with_eigenvalues(3, 1, 1), np.diag([3.0, 1, 1])):
            assert_gradients_match(spec, "project", [x], [W], 2e-5)


@in_any_units
def test_gradients_do_not_depend_on_the_units(units):
    gradient = mx.grad(optim.SPD().distance)
    got = gradient(mx.array(units * X), mx.array(units * Y))
    assert_allclose(np.array(got) * units, gradient(mx.array(X), mx.array(Y)), atol=5e-6)


def test_other_derivatives_are_right_or_raise():
    spd, xs, y = optim.SPD(), mx.array(np.stack([X, np.eye(3)])), mx.array(Y)
    for method in (spd.distance, spd.exp, spd.log):

        def loss(x):
            return method(x, y).sum()

        assert_allclose(mx.vmap(mx.grad(loss))(xs), mx.grad(loss)(xs), atol=1e-5)
        for attempt in (
            lambda: mx.jvp(loss, [xs], [xs]),
            lambda: mx.grad(lambda x: mx.grad(loss)(x).sum())(xs),
            lambda: mx.grad(lambda x: mx.vmap(loss)(x).sum())(xs),
        ):
            with pytest.raises(ValueError, match="Not implemented"):
                attempt()
