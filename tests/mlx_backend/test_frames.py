"""Stiefel and Grassmann on hard input, in both packages."""

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlx_backend as optim
import refopt
from mlx_backend.manifolds import counterpart
from refopt.manifolds.matrices import frobenius
from tests.mlx_backend.packages import assert_gradients_match, backend, in_both

STIEFEL, GRASSMANN = refopt.Stiefel(), refopt.Grassmann()
on_both_manifolds = pytest.mark.parametrize("spec", [STIEFEL, GRASSMANN], ids=str)


def sample(spec, shape):
    """Two points, and a tangent at each."""
    rng = np.random.default_rng(0)
    points = spec.random((2, *shape), rng)
    return *points, *spec.project_tangent(points, rng.standard_normal(points.shape))


@pytest.mark.parametrize("shape", [(5, 3), (4, 4), (3, 40)], ids=str)
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_projection_without_full_rank_is_nearest_and_the_same_in_both(shape, rank):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((9, shape[0], rank)) @ rng.standard_normal((9, rank, shape[1]))
    x = STIEFEL.project(a)
    assert STIEFEL.contains(x).all()
    assert_allclose((x * a).sum((1, 2)), np.linalg.norm(a, "nuc", (1, 2)))
    for size in (1e-30, 1, 1e30):
        assert_allclose(backend(STIEFEL, "project", size * a), x, atol=1e-4)


def test_projection_gives_a_frame_whatever_the_least_singular_values_are():
    x, y, *_ = sample(STIEFEL, (200, 4, 4))
    values = 10 ** np.random.default_rng(0).uniform([0, -7, -7, -8], [0, -5, -5, -5], (200, 1, 4))
    frames = backend(STIEFEL, "project", x * values @ y)
    assert_allclose(frames.mT @ frames - np.eye(4), 0, atol=1e-6)


@in_both
@pytest.mark.parametrize("spec", [STIEFEL, refopt.Stiefel("qr"), GRASSMANN], ids=str)
def test_a_wide_matrix_stands_for_its_transpose(call, spec):
    x, y, u, _ = sample(spec, (2, 5, 2))
    assert call(spec, "contains", x.mT).all() and not call(spec, "contains", u.mT).any()
    assert_allclose(call(spec, "distance", x.mT, y.mT), spec.distance(x, y), atol=1e-5)
    for name, *arrays in [
        ("project", u),
        ("riemannian_gradient", x, y),
        ("retract", x, u),
        ("transport", x, y, u),
        ("exp", x, u),
        ("log", x, y),
    ]:
        got = call(spec, name, *(a.mT for a in arrays))
        assert_allclose(got.mT, getattr(spec, name)(*arrays), atol=1e-5, err_msg=name)


@on_both_manifolds
@pytest.mark.parametrize("shape", [(1, 1), (2, 7), (60, 8, 8)], ids=str)
def test_random_points_of_any_shape_are_on_the_manifold(spec, shape):
    manifold = counterpart(spec)
    assert manifold.contains(manifold.random(shape, mx.random.key(0))).all()
    assert spec.contains(spec.random(shape, np.random.default_rng(0))).all()


@in_both
@on_both_manifolds
@pytest.mark.parametrize("angle", [30.0, 1e3, 5e4])
def test_exp_of_a_long_tangent_beside_a_short_one(call, spec, angle):
    turn = STIEFEL.random((5, 5), np.random.default_rng(0))
    x, away, angles = turn[:, :2], turn[:, 2:4], np.array([[[angle, 1]], [[0.1, 0.2]]])
    y = call(spec, "exp", x, away * angles)
    error = abs(y - x * np.cos(angles) - away * np.sin(angles)).max((1, 2))
    assert spec.contains(y).all() and (error < [3e-7 * angle, 3e-7]).all()


def test_a_tangent_too_long_for_float32_gives_nan():
    assert np.isnan(backend(STIEFEL, "exp", np.eye(3, 2), 1e6 * np.eye(3, 2, -2))).all()


@in_both
@pytest.mark.parametrize("shape", [(3, 2), (5, 3)], ids=str)
def test_log_reaches_random_points(call, shape):
    x, y, *_ = sample(STIEFEL, (20, *shape))
    assert_allclose(STIEFEL.exp(x, call(STIEFEL, "log", x, y)), y, atol=5e-6)


@in_both
@pytest.mark.parametrize("signs", [[-1], [-1, 1], [-1, -1, 1], [-1] * 4], ids=str)
def test_log_at_the_cut_locus_turns_each_flipped_column_by_half(call, signs):
    x = np.stack([np.eye(4, len(signs)), sample(STIEFEL, (4, len(signs)))[0]])
    u = call(STIEFEL, "log", x, x * signs)
    assert_allclose(STIEFEL.exp(x, u), x * signs, atol=1e-5)
    assert_allclose(frobenius(u), np.pi * signs.count(-1) ** 0.5, atol=1e-5)


@in_both
def test_no_path_joins_a_rotation_and_a_reflection(call):
    with pytest.raises(ValueError, match=r"1 pair.*determinants differ in sign"):
        call(STIEFEL, "distance", np.eye(2), np.stack([-np.eye(2), np.diag([1.0, -1])]))


def test_where_values_cannot_be_read_such_a_pair_is_nan():
    ys = mx.stack([-mx.eye(2), mx.diag(mx.array([1.0, -1]))])
    got = mx.vmap(lambda y: optim.Stiefel().distance(mx.eye(2), y))(ys)
    assert_allclose(got, [np.pi * 2**0.5, np.nan], atol=1e-5)


@in_both
@pytest.mark.parametrize("angles", [[0, 0], [1e-4, 0], [1, 1], [0.3, np.pi / 2], [np.pi / 2] * 2])
def test_grassmanns_distance_is_the_norm_of_the_principal_angles(call, angles):
    turn, basis = sample(STIEFEL, (5, 5))[0], sample(STIEFEL, (2, 2))[0]
    for x, away in ((turn[:, :2], turn[:, 2:4]), (np.eye(5, 2), np.eye(5, 2, -2))):
        y = (x * np.cos(angles) + away * np.sin(angles)) @ basis
        assert call(GRASSMANN, "distance", x, y) == pytest.approx(np.hypot(*angles), abs=1e-6)
        end = GRASSMANN.exp(x, call(GRASSMANN, "log", x, y))
        assert_allclose(end @ end.T, y @ y.T, atol=2e-6)
        for gradient in mx.grad(optim.Grassmann().distance, (0, 1))(mx.array(x), mx.array(y)):
            assert mx.isfinite(gradient).all()


@on_both_manifolds
@pytest.mark.parametrize("shape", [(7, 2), (2, 4)], ids=str)
def test_gradients_for_far_pairs_repeated_angles_and_tangents_of_low_rank(spec, shape):
    x, y, u, v = sample(spec, shape)
    away = spec.project(GRASSMANN.project_tangent(x, y))
    for end in (y, spec.exp(x, away)):
        directions = [u, spec.project_tangent(end, v)]
        for name in ("log", "distance"):
            assert_gradients_match(spec, name, [x, end], directions, 1e-4)
    for tangent in (3 * u, away, GRASSMANN.project_tangent(x, np.ones(shape)), 0 * u):
        # The tangent has to follow its point, to stay a tangent.
        ahead, behind = (spec.project_tangent(x + h * u, tangent + h * v) for h in (1e-6, -1e-6))
        assert_gradients_match(spec, "exp", [x, tangent], [u, (ahead - behind) / 2e-6], 1e-4)
    assert_gradients_match(spec, "project", [x + v], [y], 1e-4)


@on_both_manifolds
def test_forward_mode_and_second_derivatives(spec):
    (x, y, _, v), manifold, zero = sample(spec, (6, 2)), counterpart(spec), mx.array(0.0)

    def square(t):
        return manifold.distance(mx.array(x), manifold.exp(mx.array(y), t * mx.array(v))) ** 2

    behind, at, ahead = (spec.distance(x, spec.exp(y, t * v)) ** 2 for t in (-1e-4, 0, 1e-4))
    slope, bend = mx.jvp(square, [zero], [zero + 1])[1][0], mx.grad(mx.grad(square))(zero)
    assert slope.item() == pytest.approx((ahead - behind) / 2e-4, rel=1e-4)
    assert bend.item() == pytest.approx((ahead - 2 * at + behind) / 1e-8, rel=1e-3)


@in_both
@on_both_manifolds
def test_a_vector_is_refused(call, spec):
    with pytest.raises(ValueError, match=r"needs matrices, got shape \(3,\)"):
        call(spec, "project", np.ones(3))


@in_both
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "spec", [STIEFEL, refopt.Stiefel("qr"), GRASSMANN, refopt.SPD(), refopt.SPD(0.1, 9)], ids=str
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_matrix_that_is_not_finite_spoils_only_itself(call, spec, bad):
    x, _, u, _ = sample(spec, (2, 3, 3) if isinstance(spec, refopt.SPD) else (2, 3, 2))
    y = spec.exp(x, u := u / 16)
    calls = [("project", y), ("inner", x, u, u), ("transport", x, y, u), ("log", x, y)]
    calls += [(name, x, u) for name in ("project_tangent", "riemannian_gradient", "retract", "exp")]
    for name, *arrays in [*calls, ("distance", x, y)]:
        expected = call(spec, name, *arrays)[0]
        for index in range(len(arrays)):
            spoiled = [a.copy() for a in arrays]
            spoiled[index][1, 1, 0] = bad
            assert_allclose(call(spec, name, *spoiled)[0], expected, atol=1e-6, err_msg=name)
        spoiled = [np.where([[[False]], [[True]]], bad, a) for a in arrays]
        assert not np.isfinite(call(spec, name, *spoiled)[1]).any(), name
    assert_array_equal(call(spec, "contains", spoiled[0]), [True, False])
