import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import mlx_backend as optim
from mlx_backend.kernels.counting import cost_of_step
from tests.mlx_backend.helpers import DEVICES, module, on, snapshot

SCALING = optim.LossScaling(initial_scale=1024, growth_interval=2)


def stepping(model, optimizer, compiled=False):
    def step(slope):
        def loss():
            return optimizer.scale_loss((model.w * slope).astype(mx.float32).sum())

        value, gradients = nn.value_and_grad(model, loss)()
        optimizer.update(model, gradients)
        return value

    state = [model.state, optimizer.state]
    return mx.compile(step, inputs=state, outputs=state) if compiled else step


@pytest.mark.parametrize(
    ("device", "kind", "settings"),
    [
        *((device, optim.SGD, {}) for device in DEVICES),
        *(("cpu", optim.SGD, {name: 0.7}) for name in ("max_grad_norm", "max_grad_value")),
        *((device, optim.SGD, {"max_tensor_norm": 0.7}) for device in ("cpu", "graph")),
        ("graph", optim.Prodigy, {}),
        ("graph", optim.RiemannianSGD, {"manifold": optim.Sphere()}),
        ("graph", optim.SGD, {"groups": [optim.Group("w", optim.Adagrad, eps=1.0)]}),
    ],
)
def test_the_scale_changes_no_bit_of_a_step(device, kind, settings, unfused):
    results = []
    for more in ({"loss_scaling": SCALING}, {"skip_nonfinite": True}):
        with on(device):
            model, optimizer = module(w=mx.array([[0.6, 0.8, 0]])), kind(0.1, **settings, **more)
            step = stepping(model, optimizer)
            losses = [step(mx.array([0.3, -2.0, k])) for k in range(5)]
            results.append(snapshot([model.w, optimizer.grad_norm, *losses]))
    np.testing.assert_equal(*results)


def test_rows_are_unscaled():
    model, optimizer = module(w=mx.zeros((3, 2))), optim.SGD(1.0, loss_scaling=True)
    assert optimizer.scale_loss(mx.array(mx.inf)) == mx.inf
    rows = optim.RowGradient(mx.array([1]), mx.array([[3.0, 4.0]]) * optimizer.loss_scale)
    optimizer.update(model, {"w": rows})
    assert model.w[1].tolist() == [-3, -4] and optimizer.grad_norm == 5


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("device", ["cpu", "metal"])
def test_the_scale_halves_at_an_overflow_and_doubles_after_good_steps(device, compiled):
    model, optimizer = module(w=mx.zeros(1, mx.float16)), optim.SGD(0.01, loss_scaling=SCALING)
    with on(device):
        step, scales = stepping(model, optimizer, compiled), []
        for slope in (1, 200, 200, 200, 1, 1, 1, 1):
            step(mx.array(slope, mx.float16))
            scales.append(optimizer.loss_scale.item())
    assert scales == [1024, 512, 256, 256, 512, 512, 1024, 1024]
    assert optimizer.skipped_steps == 2 and model.w.item() == pytest.approx(-2.05, abs=1e-3)


@pytest.mark.parametrize(("scaling", "moved"), [(False, 0), (True, -1)])
def test_it_saves_a_gradient_that_float16_would_lose(scaling, moved):
    model, optimizer = module(w=mx.zeros(1, mx.float16)), optim.SGD(2.0**30, loss_scaling=scaling)
    stepping(model, optimizer)(mx.array(2.0**-30))
    assert model.w.item() == moved


def test_the_scale_stays_within_its_bounds():
    model, optimizer = module(w=mx.zeros(1)), optim.SGD(0.1, loss_scaling=optim.LossScaling(1, 1))
    for bound, slope in ((2.0**48, 0.0), (2.0**-16, mx.nan)):
        optimizer.loss_scale = bound
        stepping(model, optimizer)(mx.array(slope))
        assert optimizer.loss_scale == bound


def test_unscaling_costs_no_dispatch_for_each_tensor():
    def extra(count):
        xs = [mx.ones(64, mx.float16) for _ in range(count)]
        scaling, plain = optim.AdamW(loss_scaling=True), optim.AdamW(skip_nonfinite=True)
        scaling.scale_loss(mx.array(1.0))
        return cost_of_step(scaling, xs).dispatches - cost_of_step(plain, xs).dispatches

    assert extra(100) == extra(1)


@pytest.mark.parametrize("form", ["file", "nested", "flat"])
def test_the_scale_and_its_count_are_saved(form, tmp_path):
    model, old = module(w=mx.zeros(1)), optim.SGD(0.1, loss_scaling=SCALING)
    for _ in range(3):
        stepping(model, old)(mx.array(1.0))
    new = optim.SGD(0.1, loss_scaling=SCALING)
    if form == "file":
        old.save(tmp_path / "run")
        new.load(tmp_path / "run")
    else:
        new.state = (dict if form == "flat" else tree_unflatten)(tree_flatten(old.state))
    assert new.loss_scale == 2048
    stepping(model, new)(mx.array(1.0))
    assert new.loss_scale == 4096


def test_a_checkpoint_cannot_switch_scaling_on_or_off():
    scaling, plain = optim.SGD(0.1, loss_scaling=True), optim.SGD(0.1, skip_nonfinite=True)
    with pytest.warns(UserWarning, match="has no loss_scaling"):
        plain.restore(scaling.checkpoint())
    assert plain.loss_scale == 1
    for old, new in ((scaling, optim.SGD(0.1)), (optim.SGD(0.1), scaling), (plain, scaling)):
        old.accumulate([mx.ones(1)])
        with pytest.raises(optim.RecordError, match="would misread"):
            new.restore(old.checkpoint())
    plain.state = scaling.state.copy()
    with pytest.raises(ValueError, match="the state has a loss scale"):
        plain.apply_gradients(plain.pop_accumulated(), [mx.ones(1)])


def test_a_loop_that_would_be_silently_wrong_is_refused():
    model, optimizer = module(w=mx.ones(1)), optim.SGD(0.1, loss_scaling=True)
    assert optimizer.loss_scale == 2**15
    with pytest.raises(RuntimeError, match="no loss has been scaled"):
        optimizer.update(model, model.parameters())
    optimizer.accumulate([mx.grad(optimizer.scale_loss)(mx.array(1.0))])
    with pytest.raises(ValueError, match="have the old scale"):
        optimizer.loss_scale = 2.0
    optimizer.pop_accumulated()
    with pytest.raises(RuntimeError, match="to its inputs"):
        mx.compile(mx.grad(optimizer.scale_loss))(mx.array(1.0))
    with pytest.raises(ValueError, match="must stay on"):
        optimizer.skip_nonfinite = False
    with pytest.raises(ValueError, match="must stay on"):
        optim.SGD(0.1, loss_scaling=True, skip_nonfinite=False)
    with pytest.raises(ValueError, match="one optimizer with `groups`"):
        optim.MultiOptimizer([optimizer])
    with pytest.raises(ValueError, match="must lie in"):
        optimizer.loss_scale = 0
    with pytest.raises(TypeError, match="bool or a LossScaling"):
        optim.SGD(0.1, loss_scaling=1024)
    with pytest.raises(AttributeError, match="cannot change"):
        optimizer.loss_scaling = False
    with pytest.raises(AttributeError, match="made with loss_scaling"):
        optim.SGD(0.1).loss_scale = 2.0
    assert model.w == 1 and optimizer.step == 0
