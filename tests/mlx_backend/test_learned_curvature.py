import copy

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from refopt.trees import flatten
from tests.mlx_backend.helpers import module, on, snapshot, stepper

models = pytest.mark.parametrize("kind", [optim.PoincareBall, optim.Lorentz])


def model_on(kind, size=0.5, name="log_curvature"):
    space = optim.LearnedCurvature(kind(size), name)
    return module(space=space, points=space.random((5, 3), key=mx.random.key(0)))


def stress(model):
    """Five points cannot all be 3 apart in a plane, or in a space of little curvature."""
    apart = model.space.pairwise_distance(model.points, model.points)
    return mx.square(apart - 3 * (1 - mx.eye(5))).mean()


def gradients_of(model):
    return nn.value_and_grad(model, lambda: stress(model))()[1]


@models
@pytest.mark.parametrize(
    ("device", "compiled"),
    [("cpu", False), ("metal-simulator", False), ("metal", True)],
)
@pytest.mark.slow
def test_training_follows_the_reference_and_is_traced_once(kind, device, compiled):
    model = model_on(kind)
    optimizer = optim.RiemannianAdam(0.05, manifold=model.space)
    expected = snapshot(model.parameters())
    state = optimizer.settings.init(expected)
    with on(device):
        optimizer.init(model)
        step, runs = stepper(optimizer, model, compiled, gradients_of)
        for _ in range(8):
            given = snapshot(gradients_of(model))
            expected, state = optimizer.settings.step(expected, given, state)
            step()
            assert model.space.contains(model.points).all()
    assert (
        len(runs) == (1 if compiled else 8)
        and abs(model.space.curvature / model_on(kind).space.curvature - 1) > 0.1
    )
    assert optimizer.kernels != "graph"
    for path, x in flatten(model.parameters()).items():
        np.testing.assert_allclose(x, flatten(expected)[path], atol=2e-5)


@models
def test_the_curvature_descends_the_loss_that_results_once_the_points_have_followed(kind):
    model = model_on(kind)
    before, start = stress(model).item(), model.space.log_curvature.item()
    still = optim.Group("points", lr_scale=0)
    optim.RiemannianSGD(1e-3, manifold=model.space, groups=[still]).update(
        model, gradients_of(model)
    )
    change = model.space.log_curvature.item() - start
    assert stress(model).item() - before == pytest.approx(-(change**2) / 1e-3, rel=0.01)


@models
@pytest.mark.parametrize("push", [-1.0, 1.0])
def test_points_near_the_edge_keep_their_place_however_far_the_curvature_goes(kind, push):
    def radii():
        return model.space.distance(0 * model.points, model.points) * model.space.curvature**0.5

    model = model_on(kind)
    model.points = model.space.exp0(model.space.log0(model.points) * (9 / radii())[:, None])
    optimizer = optim.RiemannianAdam(0.1, manifold={"points": model.space})
    rows = optim.RowGradient(mx.array([1]), mx.zeros((1, 3)))
    for _ in range(60):
        optimizer.update(model, {"points": rows, "space": {"log_curvature": mx.array(push)}})
    assert abs(model.space.log_curvature) > 5 and model.space.contains(model.points).all()
    np.testing.assert_allclose(radii(), 9, atol=0.02)


@models
def test_frozen_it_is_an_ordinary_manifold_at_the_value_that_the_model_has(kind):
    model, fixed = model_on(kind), kind(2.0)
    model.space.log_curvature = mx.array(np.log(fixed.spec.curvature))
    model.points = fixed.random((5, 3))
    model.space.freeze()
    given = gradients_of(model)
    expected = optim.RiemannianAdam(0.1, manifold=fixed).apply_gradients(given, model)
    optimizer = optim.RiemannianAdam(0.1, manifold=model.space)
    optimizer.init(model.trainable_parameters())
    optimizer.update(model, given)
    np.testing.assert_allclose(model.points, expected["points"], atol=1e-6)


@models
def test_a_skipped_step_changes_no_bit(kind):
    model = model_on(kind)
    before, given = snapshot(model.parameters()), gradients_of(model)
    optimizer = optim.RiemannianAdam(0.1, manifold=model.space, max_grad_norm=1.0)
    optimizer.update(model, given | {"points": mx.nan * given["points"]})
    np.testing.assert_equal(snapshot(model.parameters()), before)


@models
def test_a_run_resumes_bit_for_bit(kind, tmp_path):
    def started():
        model = model_on(kind)
        groups = [optim.Group("space.*", optim.Adam, lr_scale=0.5)]
        return model, optim.RiemannianAdam(0.05, manifold={"*": model.space}, groups=groups)

    (model, optimizer), (twin, resumed) = started(), started()
    for _ in range(3):
        optimizer.update(model, gradients_of(model))
    optimizer.save(tmp_path / "run", model)
    resumed.load(tmp_path / "run", twin)
    copied = copy.deepcopy((model, optimizer))
    for run in (model, optimizer), (twin, resumed), copied:
        run[1].update(run[0], gradients_of(run[0]))
    for other in (twin, copied[0]):
        np.testing.assert_equal(snapshot(other.parameters()), snapshot(model.parameters()))


def test_one_module_in_several_layers_is_one_curvature():
    alone, shared = model_on(optim.PoincareBall), model_on(optim.PoincareBall)
    shared.layer = module(space=shared.space)
    for model in (alone, shared):
        optimizer = optim.RiemannianSGD(0.05, manifold={"points": model.space})
        for _ in range(2):
            optimizer.update(model, gradients_of(model))
    assert mx.array_equal(alone.points, shared.points)
    assert alone.space.curvature == shared.layer.space.curvature != 0.5


def test_several_curvatures_need_names_of_their_own():
    def stepped(name):
        model = module(a=model_on(optim.PoincareBall), b=model_on(optim.Lorentz, name=name))
        manifolds = {"a.points": model.a.space, "b.points": model.b.space}
        given = {"a": gradients_of(model.a), "b": gradients_of(model.b)}
        optim.RiemannianSGD(0.05, manifold=manifolds).update(model, given)
        return model

    with pytest.raises(ValueError, match="give each another `name`"):
        stepped("log_curvature")
    alone = model_on(optim.Lorentz)
    optim.RiemannianSGD(0.05, manifold=alone.space).update(alone, gradients_of(alone))
    assert mx.array_equal(stepped("log_other").b.points, alone.points)


def test_what_could_not_follow_the_curvature_is_refused_and_nothing_changes():
    model = model_on(optim.PoincareBall)
    before, given = snapshot(model.parameters()), gradients_of(model)

    def optimizer():
        return optim.RiemannianAdam(0.1, manifold=model.space)

    split = optim.MultiOptimizer([optimizer(), optim.Adam(0.1)], [lambda path, _: path == "points"])
    with pytest.raises(ValueError, match="Give it to the same optimizer"):
        split.update(model, given)
    with pytest.raises(ValueError, match="Train both, or freeze both"):
        optimizer().update(model, {"space": given["space"]})
    with pytest.raises(ValueError, match="must be part of the model"):
        optimizer().apply_gradients({"points": given["points"]}, {"points": model.points})
    with pytest.raises(TypeError, match="must be a float32 scalar, got bfloat16"):
        narrow = {"log_curvature": model.space.log_curvature.astype(mx.bfloat16)}
        optimizer().apply_gradients(given, {"points": model.points, "space": narrow})
    with pytest.raises(ValueError, match="5 starting point"):
        optimizer().init(module(space=model.space, points=mx.ones((5, 3))))
    np.testing.assert_equal(snapshot(model.parameters()), before)


def test_an_optimizer_takes_no_array_as_a_curvature():
    ball = optim.PoincareBall(mx.array(0.5))
    for manifold in (ball, {"w": ball}, optim.Product([(ball, 2)])):
        with pytest.raises(TypeError, match="cannot follow an array"):
            optim.RiemannianSGD(manifold=manifold)
    with pytest.raises(TypeError, match="expected mlx_backend's PoincareBall or Lorentz"):
        optim.LearnedCurvature(optim.Sphere())
    with pytest.raises(TypeError, match="is no factor"):
        optim.Product([(optim.LearnedCurvature(optim.Lorentz()), 3)])
    with pytest.raises(TypeError, match="use an Optimizer"):
        refopt.RiemannianAdam(manifold=refopt.LearnedCurvature(refopt.Lorentz())).init(np.ones(2))


def test_a_map_that_a_layer_keeps_has_the_present_curvature():
    model = model_on(optim.PoincareBall)
    model.measure = model.space.distance
    twin = copy.deepcopy(model)
    twin.space.log_curvature = -2
    x, y = model.points[0], model.points[1]
    assert twin.measure(x, y) == optim.PoincareBall(mx.exp(mx.array(-2.0))).distance(x, y)
    assert nn.value_and_grad(twin, twin.measure)(x, y)[1]["space"]["log_curvature"] != 0
    twin.set_dtype(mx.bfloat16)
    assert twin.space.curvature.dtype == mx.float32


def test_a_subclass_whose_maps_would_be_ignored_is_refused():
    with pytest.raises(TypeError, match=r"would not call Mine\.retract"):
        type("Mine", (optim.LearnedCurvature,), {"retract": None})


@models
def test_another_fixed_curvature_reaches_the_optimizer(kind):
    manifold = kind().with_curvature(4.0)
    x = manifold.origin((2,))
    y = optim.RiemannianSGD(100.0, manifold=manifold).apply_gradients(mx.ones(2), x)
    assert manifold.contains(y) and manifold.spec.curvature == 4
