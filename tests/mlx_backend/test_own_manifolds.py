"""Manifolds that a user derives or composes."""

import copy

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from tests.mlx_backend.helpers import module, on, stepper
from tests.support import RIEMANNIAN


class Slowed:
    def __init__(self, share=0.5):
        super().__init__()
        self.share = share

    def retract(self, x, u):
        return super().retract(x, self.share * u)


class SlowBall(Slowed, optim.PoincareBall):
    pass


class Positive(optim.Manifold):
    POINT_AXES = 0

    def riemannian_gradient(self, x, g):
        return x * x * g

    def inner(self, x, u, v):
        return u * v / (x * x)

    def retract(self, x, u):
        return x * mx.exp(u / x)

    def transport(self, x, y, v):
        return v * y / x


def trained(rule, rate, manifold, x, compiled=False):
    model, momentum = module(w=x), {"momentum": 0.5} if rule == "momentum" else {}
    optimizer = getattr(optim, rule, optim.RiemannianSGD)(rate, manifold=manifold, **momentum)
    step, _ = stepper(optimizer, model, compiled)
    step(), step()
    return model.w


@pytest.mark.parametrize("kind", [optim.Sphere, optim.PoincareBall, optim.Lorentz, optim.Euclidean])
@pytest.mark.parametrize("rule", [*RIEMANNIAN, "momentum"])
@pytest.mark.usefixtures("unfused")
def test_every_rule_calls_what_a_subclass_overrides(kind, rule):
    x, slowed = kind().random((3, 4), key=mx.random.key(0)), type("Slow", (Slowed, kind), {})()
    with on("graph"):
        expected = trained(rule, 0.05, kind(), x)
    np.testing.assert_allclose(trained(rule, 0.1, slowed, x), expected, atol=2e-6)


@pytest.mark.parametrize("compiled", [False, True])
def test_each_instance_keeps_its_own_attributes(compiled):
    model = module(a=mx.zeros(2), b=mx.zeros(2), c=mx.zeros(2))
    product = optim.Product([(SlowBall(0.75), 2)])
    optimizer = optim.RiemannianSGD(
        0.4, manifold={"a": SlowBall(0.25), "b": SlowBall(), "c": product}
    )
    stepper(optimizer, model, compiled)[0]()
    assert [model[k][0].item() for k in "abc"] == pytest.approx([-0.025, -0.05, -0.075])


@pytest.mark.usefixtures("unfused")
def test_a_manifold_needs_no_counterpart():
    x = trained("RiemannianSGD", 1.0, Positive(), mx.ones(3))
    np.testing.assert_allclose(x, np.exp(-1 - np.exp(-1)), 1e-6)


@pytest.mark.usefixtures("unfused")
def test_a_subclass_can_learn_its_curvature():
    results = []
    for ball, scale in ((SlowBall(), 1.0), (optim.PoincareBall(), 0.5)):
        model = module(space=optim.LearnedCurvature(ball), w=mx.array([0.5, 0.25]))
        groups = [optim.Group("w", lr_scale=scale)]
        step, _ = stepper(
            optim.RiemannianSGD(0.1, manifold=model.space, groups=groups), model, False
        )
        step(), step()
        results.append(model.w)
    np.testing.assert_allclose(*results, rtol=1e-6)


@pytest.mark.parametrize("place", ["rule", "pattern", "group"])
@pytest.mark.usefixtures("unfused")
def test_a_run_resumes_only_with_the_code_of_its_manifold(tmp_path, place):
    def started(manifold):
        settings = {
            "rule": {"manifold": manifold},
            "pattern": {"manifold": {"w": manifold}},
            "group": {"groups": [optim.Group("w", manifold=manifold)]},
        }
        return optim.RiemannianAdam(0.1, **settings[place]), module(w=mx.zeros((2, 3)))

    first, second = started(SlowBall()), started(SlowBall())
    stepper(*first, False)[0]()
    first[0].save(tmp_path / "run", first[1])
    second[0].load(tmp_path / "run", second[1])
    third = copy.deepcopy(first)
    for run in first, second, third:
        stepper(*run, False)[0]()
    assert mx.array_equal(first[1].w, second[1].w) and mx.array_equal(first[1].w, third[1].w)
    optimizer, model = started(optim.PoincareBall())
    with pytest.raises(refopt.RecordError, match=r"SlowBall.*whose code no file holds"):
        optimizer.load(tmp_path / "run", model)
    optimizer.load(tmp_path / "run", model, keep_hyperparameters=True)
    assert optimizer.step == 1


def test_neither_package_pretends_to_run_the_others_code():
    class Numpy(refopt.Sphere):
        pass

    with pytest.raises(TypeError, match="cannot run the NumPy maps of Numpy"):
        optim.RiemannianSGD(manifold=Numpy())
    with pytest.raises(TypeError, match="maps of SlowBall are a user's MLX code"):
        optim.RiemannianSGD(manifold=SlowBall()).settings.init({"w": np.zeros(2)})


FACTORS = [
    (optim.Sphere(), (3,)),
    (optim.Lorentz(2.0), (4,)),
    (optim.Stiefel(), (3, 2)),
    (optim.Euclidean(), (2,)),
    (optim.PoincareBall(), (2, 2)),
]


@pytest.mark.parametrize("rule", [*RIEMANNIAN, "momentum"])
@pytest.mark.usefixtures("unfused")
def test_a_product_steps_as_its_factors_would_apart(rule):
    product = optim.Product(FACTORS)
    x = product.random((2, 19), key=mx.random.key(0))
    together = trained(rule, 0.1, product, x)
    assert product.contains(together).tolist() == [True, True]
    with on("graph"):
        for (factor, _), (start, end) in zip(FACTORS, product.spec.parts(x, together), strict=True):
            np.testing.assert_allclose(trained(rule, 0.1, factor, start), end, atol=2e-6)


def test_a_products_distance_has_gradients_for_points_and_curvatures():
    def distance(package, c, x, y):
        factors = [(package.PoincareBall(c), 2), (package.Euclidean(), 1)]
        return package.Product(factors).distance(x, y).sum()

    x, y = np.array([[0.1, 0.5, 2.0], [0.2, -0.3, 1.0]]), np.array([0.2, -0.3, 1.0])
    of_c, of_x = mx.grad(lambda c, x: distance(optim, c, x, mx.array(y)), (0, 1))(
        mx.array(1.0), mx.array(x)
    )
    ahead, behind = (distance(refopt, 1 + h, x + np.array([[h], [0]]), y) for h in (1e-6, -1e-6))
    assert (of_c + of_x.sum()).item() == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)


def test_a_product_names_what_is_wrong():
    with pytest.raises(ValueError, match=r"last axis of length 19, got shape \(2, 18\)"):
        optim.RiemannianAdam(manifold=optim.Product(FACTORS)).init({"w": mx.zeros((2, 18))})
    with pytest.raises(TypeError, match=r"a list of \(manifold, length\)"):
        optim.Product([optim.Sphere(), optim.Sphere()])
    with pytest.raises(ValueError, match="holds no points of Stiefel"):
        optim.Product([(optim.Stiefel(), 6)])
