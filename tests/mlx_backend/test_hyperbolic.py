"""The maps of the ball and the Lorentz model, as the layers of a network use them."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from mlx_backend.manifolds import counterpart

models = pytest.mark.parametrize("spec", [refopt.PoincareBall(0.7), refopt.Lorentz(1.5)], ids=str)
OPERATIONS = [
    "project",
    "exp",
    "log",
    "distance",
    "transport",
    "exp0",
    "log0",
    "mobius_add",
    "mobius_matvec",
    "centroid",
    "hyperplane_distance",
    "pairwise_distance",
    "convert",
]


def arguments(spec, name, x, y):
    """The map's real name, and what it takes."""
    rng, is_ball = np.random.default_rng(1), isinstance(spec, refopt.PoincareBall)
    u = spec.project_tangent(x, rng.standard_normal(x.shape)) / 4
    if name == "convert":
        return "to_lorentz" if is_ball else "to_ball", [x]
    return name, {
        "project": [x],
        "exp": [x, u],
        "transport": [x, y, u],
        "exp0": [spec.log0(x)],
        "log0": [x],
        "mobius_matvec": [rng.standard_normal((3, x.shape[-1] - (not is_ball))) / 2, x],
        "centroid": [x, rng.standard_normal(len(x))],
        "hyperplane_distance": [y, x, u],
    }.get(name, [x, y])


def neighbours(spec, radius, count=20, seed=0):
    """Two lists of points, about one unit apart and this many units of radius from the origin."""
    rng = np.random.default_rng(seed)
    start = spec.random((6,), rng)
    scale = radius / spec.curvature**0.5 / spec.distance(spec.origin((6,)), start)
    centre = spec.exp0(spec.log0(start) * scale)
    return [np.float32(spec.mobius_add(centre, spec.random((count, 6), rng))) for _ in range(2)]


def gradients(spec, name, arrays, weights=1):
    """For the curvature's argument, and then for each array."""

    def loss(size, *arrays):
        return (getattr(type(counterpart(spec))(size), name)(*arrays) * mx.array(weights)).sum()

    size = mx.array(next(iter(spec.settings().values())))
    return mx.grad(loss, tuple(range(len(arrays) + 1)))(size, *map(mx.array, arrays))


@models
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("radius", [0, 2])
def test_gradients_match_finite_differences_the_curvatures_too(spec, name, radius):
    name, arrays = arguments(spec, name, *map(np.float64, neighbours(spec, radius, 4)))
    rng = np.random.default_rng(2)
    values = [np.array(next(iter(spec.settings().values()))), *arrays]
    weights = rng.standard_normal(getattr(spec, name)(*arrays).shape)
    for i, gradient in enumerate(gradients(spec, name, arrays, weights)):
        direction = rng.standard_normal(values[i].shape)
        ahead, behind = (
            (getattr(type(spec)(float(size)), name)(*moved) * weights).sum()
            for h in (1e-6, -1e-6)
            for size, *moved in [[v + h * direction if j == i else v for j, v in enumerate(values)]]
        )
        terms = np.array(gradient) * direction
        assert terms.sum() == pytest.approx(
            (ahead - behind) / 2e-6, abs=2e-4 * (1 + abs(terms).sum())
        )


@models
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("where", ["origin", "same point", "edge"])
def test_values_and_gradients_are_finite_at_the_special_places(spec, name, where):
    x = spec.random((4, 6), np.random.default_rng(0))
    x = {"origin": spec.origin(x.shape), "same point": x, "edge": spec.project(1e9 * x)}[where]
    name, arrays = arguments(spec, name, x, x)
    assert mx.isfinite(getattr(counterpart(spec), name)(*map(mx.array, arrays))).all()
    assert all(mx.isfinite(g).all() for g in gradients(spec, name, arrays))


@models
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_16_bit_arguments_are_computed_with_in_float32(spec, name, dtype):
    name, arrays = arguments(spec, name, *neighbours(spec, 3))
    narrow, method = [mx.array(a).astype(dtype) for a in arrays], getattr(counterpart(spec), name)
    result = method(*narrow)
    assert result.dtype == mx.float32
    assert mx.array_equal(result, method(*(a.astype(mx.float32) for a in narrow)))


def test_a_point_that_rounding_has_put_on_the_rim_has_finite_gradients():
    x = np.array([[1.0, 0], [0, 1.0], [0.6, 0.81]])
    for name in ("distance", "pairwise_distance"):
        assert all(
            mx.isfinite(g).all()
            for g in gradients(refopt.PoincareBall(), name, [x, np.roll(x, 1, 0)])
        )


@models
def test_a_huge_activation_goes_to_the_edge_in_its_own_direction(spec):
    u = spec.log0(spec.random((3, 6), np.random.default_rng(0)))
    for name in ("exp0", "project"):
        got = getattr(counterpart(spec), name)(mx.array(1e30 * u))
        np.testing.assert_allclose(got, spec.project(1e30 * u), rtol=1e-5)


@models
@pytest.mark.parametrize("radius", [1e-4, 4, 8, 10])
def test_pairwise_distances_are_as_exact_as_the_points_are(spec, radius):
    manifold, (x, y) = counterpart(spec), neighbours(spec, radius)
    rounding = 2**-22 * np.exp(radius + 1)  # four times what moves a point when it is rounded
    got = manifold.pairwise_distance(mx.array(x), mx.array(y))
    np.testing.assert_allclose(got, spec.distance(x[:, None], y), atol=rounding)
    x = mx.array(x)
    assert not mx.diag(manifold.pairwise_distance(x, x)).any()
    fast, slow = (
        mx.grad(lambda x, f=f: f(x).sum())(x)
        for f in (
            lambda x: manifold.pairwise_distance(x, x),
            lambda x: manifold.distance(x[:, None], x),
        )
    )
    assert abs(fast - slow).max() <= rounding * abs(slow).max()


@models
def test_pairwise_distances_and_their_gradients_take_memory_for_n_by_m_values(spec):
    manifold = counterpart(spec)
    x, y = manifold.random((2, 256, 128), key=mx.random.key(0))
    mx.eval(x, y)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(mx.grad(lambda x, y: manifold.pairwise_distance(x, y).sum(), (0, 1))(x, y))
    assert mx.get_peak_memory() - before < 256 * 256 * 128 * 4 / 2


@models
def test_batches_and_empty_lists(spec):
    x = spec.random((2, 3, 6), np.random.default_rng(0))
    for manifold, convert in ((spec, np.asarray), (counterpart(spec), mx.array)):
        assert manifold.pairwise_distance(convert(x), convert(x[0, :2])).shape == (2, 3, 2)
        assert manifold.pairwise_distance(convert(x[0, :0]), convert(x[0])).shape == (0, 3)
        for points, weights in ((x[0], np.zeros(3)), (x[0, :0], np.zeros(0))):
            centre = manifold.centroid(convert(points), convert(weights))
            np.testing.assert_allclose(centre, spec.origin((6,)), atol=1e-6)
        np.testing.assert_allclose(manifold.centroid(convert(x[0]), convert(np.eye(3))), x[0], 1e-5)
        with pytest.raises(ValueError, match=r"as \(…, n, d\), got \(6,\) and \(3, 6\)"):
            manifold.pairwise_distance(convert(x[0, 0]), convert(x[0]))
        with pytest.raises(ValueError, match=r"need weights of shape \(…, 3\)"):
            manifold.centroid(convert(x[0]), convert(np.ones((3, 1))))
        with pytest.raises(ValueError, match=r"columns, got shape \(3, 3\)"):
            manifold.mobius_matvec(convert(np.eye(3)), convert(x))


def test_the_two_models_are_one_space():
    ball, lorentz = refopt.PoincareBall(0.25), refopt.Lorentz(4.0)
    x, y = neighbours(ball, 2)
    s, t = ball.to_lorentz(x), ball.to_lorentz(y)
    assert lorentz.contains(s).all()
    np.testing.assert_allclose(lorentz.to_ball(s), x)
    np.testing.assert_allclose(lorentz.pairwise_distance(s, t), ball.pairwise_distance(x, y))
    np.testing.assert_allclose(lorentz.to_ball(lorentz.mobius_add(s, t)), ball.mobius_add(x, y))
    np.testing.assert_allclose(lorentz.log0(s)[:, 1:], 2 * ball.log0(x))


def test_settings_can_be_read_but_not_changed():
    ball = optim.PoincareBall.like("geoopt", 0.5)
    assert (ball.c, ball.margin, repr(ball)) == (0.5, 4e-3, "PoincareBall(c=0.5, margin=0.004)")
    for name in ("c", "margin", "retract"):
        with pytest.raises(AttributeError, match="is fixed"):
            setattr(ball, name, 0.1)
    with pytest.raises(ValueError, match="c must lie in"):
        optim.PoincareBall(mx.array(-1.0))
    with pytest.raises(TypeError, match="k must be one number"):
        optim.Lorentz(mx.ones(2))


@models
@pytest.mark.parametrize("width", [2, 128, 2048])
def test_equal_points_are_at_distance_zero_in_any_dimension(spec, width):
    manifold = counterpart(spec)
    x = manifold.exp0(4 * manifold.log0(manifold.random((40, width), key=mx.random.key(0))))
    assert not mx.diag(manifold.pairwise_distance(x, x)).any()
