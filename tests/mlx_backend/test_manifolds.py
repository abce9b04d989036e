import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from conformance.checking import runner
from conformance.targets import open_targets
from conformance.targets.backend import EXACT_MAPS
from mlx_backend.manifolds import counterpart
from refopt.trees import flatten
from tests.mlx_backend.helpers import module, on, packed, stepper
from tests.support import MANIFOLDS, RIEMANNIAN


@pytest.mark.parametrize(("spec", "shape"), MANIFOLDS, ids=str)
@pytest.mark.parametrize("at_origin", [False, True])
def test_gradients_are_right_and_finite_where_points_coincide(spec, shape, at_origin):
    manifold, rng = counterpart(spec), np.random.default_rng(0)
    x = spec.random(shape, rng)
    if at_origin and isinstance(spec, refopt.PoincareBall | refopt.Lorentz):
        x = spec.project(0 * x)
    u, direction, weights = (
        spec.project_tangent(x, rng.standard_normal(shape)) / 8 for _ in range(3)
    )
    y = spec.exp(x, u)
    for name, second in (
        ("distance", y),
        ("log", y),
        ("exp", u),
        ("log", x),
        ("exp", 0 * u),
        ("distance", x),
    ):
        w = 1 if name == "distance" else weights
        gradients = mx.grad(
            lambda a, b: (getattr(manifold, name)(a, b) * mx.array(w)).sum(), (0, 1)
        )(mx.array(x), mx.array(second))
        assert all(mx.isfinite(g).all() for g in gradients)
        if name != "exp" and not (name == "distance" and second is x):
            ahead, behind = (
                (getattr(spec, name)(spec.exp(x, h * direction), second) * w).sum()
                for h in (1e-5, -1e-5)
            )
            assert (np.array(gradients[0]) * direction).sum() == pytest.approx(
                (ahead - behind) / 2e-5, abs=2e-5
            )


@pytest.mark.parametrize(("spec", "shape"), MANIFOLDS, ids=str)
def test_random_points_and_membership(spec, shape):
    manifold = counterpart(spec)
    x = manifold.random(shape, key=mx.random.key(0))
    assert spec.contains(np.array(x)).all() and manifold.contains(x).all()
    assert not manifold.contains(mx.full(shape, -2.0)).any()


def test_lorentz_distance_far_from_the_origin():
    x, y = (mx.array([np.cosh(r), 0.6 * np.sinh(r), 0.8 * np.sinh(r)]) for r in (8, 8.1))
    assert optim.Lorentz().distance(x, y).item() == pytest.approx(0.1, rel=1e-3)
    assert optim.Lorentz().contains(optim.Lorentz().project(x))


@pytest.mark.usefixtures("unfused")
def test_one_optimizer_serves_several_manifolds():
    manifolds = {"ball": optim.PoincareBall(), "*.frame": optim.Stiefel()}
    model = module(ball=mx.zeros((3, 5)), inner={"frame": mx.eye(5, 3)}, free=mx.zeros((3, 5)))
    step, _ = stepper(optim.RiemannianAdam(5.0, manifold=manifolds), model, compiled=False)
    step()
    assert refopt.PoincareBall().contains(np.array(model.ball)).all() and model.ball.any()
    assert refopt.Stiefel().contains(np.array(model.inner["frame"])) and model.free[
        0, 0
    ].item() == pytest.approx(-5)
    with pytest.raises(ValueError, match="'frame' matches no parameter"):
        optim.RiemannianAdam(manifold={"frame": optim.Stiefel()}).init(model)


def test_a_start_off_the_manifold_is_refused_or_if_unreadable_projected():
    model, optimizer = (
        module(w=mx.array([[3.0, 4.0]])),
        optim.RiemannianAdam(0.0, manifold=optim.PoincareBall()),
    )
    with pytest.raises(ValueError, match=r"'w': 1 starting point.* not on PoincareBall"):
        stepper(optimizer, model, compiled=False)[0]()
    with pytest.raises(TypeError, match="'w': bfloat16 is too coarse"):
        optimizer.init({"w": mx.zeros(2, mx.bfloat16)})
    stepper(optimizer, model, compiled=True)[0]()
    assert model.w[0].tolist() == pytest.approx([0.6, 0.8], abs=1e-4) and optimizer.step == 1


@pytest.fixture(params=["rounded", "cut off"])
def coarse_products(request, monkeypatch):
    """Matrix products that see only 11 bits of each number, as some GPUs' do by default."""

    def coarse(a):
        bits = a.view(mx.uint32) + (0x1000 if request.param == "rounded" else 0)
        return (bits >> 13 << 13).view(mx.float32)

    addmm = mx.addmm
    monkeypatch.setattr(mx.array, "__matmul__", lambda a, b: mx.matmul(coarse(a), coarse(b)))
    monkeypatch.setattr(mx, "addmm", lambda c, a, b, **k: addmm(c, coarse(a), coarse(b), **k))


def test_the_maps_of_frames_are_right_even_with_coarse_products(coarse_products):
    cases = runner.select(["stiefel/*", "grassmann/*"], "float32")
    cases = [case for case in cases if case.request["function"] in EXACT_MAPS]
    simulated, plain = (
        {r.case.id: r.status for r in runner.check(open_targets("mlx_backend", device)[0], cases)}
        for device in ("metal-simulator", "cpu")
    )
    assert simulated == dict.fromkeys(plain, "passed")
    # A CPU's graph does nothing about it, which shows that the products are coarse.
    assert {plain[f"stiefel/{name}"] for name in ("project", "exp", "log")} == {"failed"}


@pytest.mark.parametrize("rule", RIEMANNIAN)
@pytest.mark.parametrize(
    ("spec", "shape"), [*MANIFOLDS, (refopt.Lorentz(max_radius=14.9), (3, 5))], ids=str
)
@pytest.mark.usefixtures("unfused")
def test_a_huge_gradient_leaves_valid_points_and_finite_state(rule, spec, shape):
    manifold, keys = counterpart(spec), iter(mx.random.split(mx.random.key(0), 9))
    momentum = {"momentum": 0.9} if rule == "RiemannianSGD" else {}
    optimizer = getattr(optim, rule)(0.01, manifold=manifold, **momentum)
    x = manifold.random(shape, key=next(keys))
    with on("graph"):
        for size in (1e25, 1e37, 1e25, 1e25, 1, 1):
            x = optimizer.apply_gradients(size * mx.random.normal(shape, key=next(keys)), x)
            assert manifold.contains(x).all()
    assert all(mx.isfinite(a).all() for a in flatten(packed(optimizer)["packs"]).values())


@pytest.mark.parametrize(("spec", "shape"), MANIFOLDS, ids=str)
@pytest.mark.usefixtures("unfused")
def test_adams_first_step_does_not_depend_on_how_huge_the_gradient_is(spec, shape):
    rng = np.random.default_rng(0)
    x, g = mx.array(spec.random(shape, rng)), mx.array(rng.standard_normal(shape))
    usual, huge = (
        optim.RiemannianAdam(0.1, manifold=spec).apply_gradients(size * g, x) for size in (1, 1e30)
    )
    np.testing.assert_allclose(huge, usual, atol=2e-6)


@pytest.mark.parametrize("radius", [0, 0.01, 1, 7, 11.9])
def test_weight_decay_on_lorentz_takes_a_share_off_the_distance_from_the_origin(radius):
    space = optim.Lorentz(4.0)
    x = space.exp0(mx.array([0, 1.2 * radius, -1.6 * radius]))
    y = optim.RiemannianSGD(0.1, manifold=space, weight_decay=0.5).apply_gradients(0 * x, x)
    np.testing.assert_allclose(space.log0(y), 0.95 * space.log0(x), rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
@pytest.mark.usefixtures("unfused")
def test_weight_decay_on_spd_takes_the_same_share_off_a_matrix_of_any_size(scale):
    x = scale * optim.SPD().random((3, 3), key=mx.random.key(0))
    y = optim.RiemannianSGD(0.1, manifold=optim.SPD(), weight_decay=0.5).apply_gradients(0 * x, x)
    np.testing.assert_allclose(y / scale, (1 - 0.05 + 0.05**2 / 2) * x / scale, atol=1e-6)
