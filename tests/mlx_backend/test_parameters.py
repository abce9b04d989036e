"""Parameters that are shared, complex or quantized."""

import copy

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_backend as optim
import refopt
from tests.mlx_backend.helpers import module, on, ones_for, snapshot, stepper
from tests.support import same_bits

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["plain", "compiled"])


def tied():
    layer = module(weight=mx.ones(2))
    return module(a=layer, other=mx.ones(2), b=[layer])


def through_both_paths(model):
    def loss():
        return (model.a.weight + 2 * model.b[0].weight + model.other).sum()

    return nn.value_and_grad(model, loss)()[1]


@both_ways
@pytest.mark.parametrize("pattern", ["a.*", "b.*", lambda path, _: path[0] == "a"])
def test_a_group_applies_to_a_shared_module_by_any_path(pattern, compiled, tmp_path):
    def build():
        return optim.SGD(1.0, groups=[optim.Group(pattern, lr_scale=0.5, momentum=0.5)])

    model, optimizer, resumed, second = tied(), build(), tied(), build()
    optimizer.init(model.trainable_parameters())
    step, _ = stepper(optimizer, model, compiled, through_both_paths)
    step(), step()
    assert (model.a.weight[0], model.other[0]) == (1 - 1.5 - 2.25, -1)
    assert len(optimizer.checkpoint().slots) == 2 and len(tree_flatten(optimizer.state)) == 4
    assert (
        optimizer.state["a"]["weight"]["v"][0] == optimizer.state["b"][0]["weight"]["v"][0] == 4.5
    )
    optimizer.save(tmp_path / "run", model)
    second.load(tmp_path / "run", resumed)
    second.init(resumed.trainable_parameters())
    step(), second.update(resumed, through_both_paths(resumed))
    assert same_bits(second.checkpoint(resumed), optimizer.checkpoint(model))


def test_a_shared_modules_gradient_counts_under_whichever_path_it_comes():
    model, optimizer = tied(), optim.SGD(1.0, max_grad_norm=99.0)
    optimizer.update(model, dict(reversed(through_both_paths(model).items())))
    assert model.a.weight[0] == -2 and optimizer.grad_norm.item() == pytest.approx(20**0.5)
    optimizer.update(model, {"a": {"weight": mx.ones(2)}})
    assert model.b[0].weight[0] == -3
    model.b = [copy.deepcopy(model.a)]
    optimizer.update(model, dict(reversed(through_both_paths(model).items())))
    assert (model.a.weight[0], model.b[0].weight[0]) == (-4, -5)


def test_of_two_states_for_a_shared_module_the_one_with_the_gradients_is_kept():
    model, optimizer = tied(), optim.SGD(1.0, 0.5, groups=[optim.Group("a.*", lr_scale=2)])
    saved = {"step": mx.array(1), "a.weight.v": mx.zeros(2), "b.0.weight.v": mx.full(2, 8.0)}
    optimizer.state = tree_unflatten(saved)
    optimizer.update(model, through_both_paths(model))
    assert model.a.weight[0] == 1 - 2 * (4 + 3)


def test_a_filter_and_a_manifold_apply_to_a_shared_module_by_any_path():
    model, parts = tied(), [optim.SGD(0.0), optim.SGD(1.0)]
    optim.MultiOptimizer(parts, [lambda path, _: path[0] == "a"]).update(model, ones_for(model))
    assert (model.a.weight[0], model.other[0]) == (1, 0)
    model.a.weight = mx.array([1.0, 0.0])
    optim.RiemannianSGD(0.5, manifold={"a.*": optim.Sphere()}).update(model, ones_for(model))
    assert mx.linalg.norm(model.a.weight).item() == pytest.approx(1)


def test_a_copy_of_the_tree_still_shows_which_module_is_shared():
    model, optimizer = tied(), optim.SGD(1.0, 0.5, groups=[optim.Group("a.*", lr_scale=0)])
    new = optimizer.apply_gradients(through_both_paths(model), model.trainable_parameters())
    assert new["b"][0]["weight"][0] == 1 and len(optimizer.checkpoint().slots) == 2
    assert optimizer.mlx_state()["b"][0]["weight"]["v"][0] == 3
    with pytest.raises(optim.RecordError, match=r"held under 'a\.weight'"):
        optimizer.state["b"] = []
    two_names = dict.fromkeys("ab", mx.ones(2))
    new = optim.SGD(1.0).apply_gradients({"a": mx.ones(2), "b": mx.zeros(2)}, two_names)
    assert (new["a"][0], new["b"][0]) == (0, 1)


def test_a_shared_table_takes_a_row_gradient():
    table = module(weight=mx.ones((3, 2)))
    model = module(a=table, b=table)
    gradients = optim.value_and_row_grad(model, "a.weight", mx.sum)(mx.array([1]))[1]
    optim.SGD(1.0).update(model, gradients)
    assert model.b.weight[:, 0].tolist() == [1, 0, 1]


def as_complex(pairs):
    return pairs[..., 0] + 1j * pairs[..., 1]


@both_ways
@pytest.mark.parametrize("device", ["cpu", "metal"])
def test_a_complex_parameter_steps_as_pairs_of_reals(device, compiled):
    mx.random.seed(0)
    pairs = {"w": mx.random.normal((3, 4, 2)), "scalar": mx.random.normal((2,))}
    models = module(**pairs), module(**tree_map(as_complex, pairs))
    optimizers = [optim.AdamW(0.1, max_grad_norm=1.0) for _ in models]
    with on(device):
        for model, optimizer in zip(models, optimizers, strict=True):
            step, _ = stepper(optimizer, model, compiled, lambda model: model.parameters())
            step()
            optimizer.state = tree_unflatten(tree_flatten(optimizer.state))
            step(), step()
    got = [models[1].parameters(), optimizers[1].state["w"]]
    expected = tree_map(as_complex, [models[0].parameters(), optimizers[0].state["w"]])
    assert same_bits(snapshot(got), snapshot(expected))


def test_a_complex_run_moves_to_the_reference_and_back(tmp_path):
    model, optimizer = module(w=mx.array([1 + 2j, -3j])), optim.Adam(0.25)
    optimizer.update(model, model.parameters())
    optimizer.save(path := tmp_path / "run", model)
    run = refopt.load(path)
    x, state = run.optimizer.step(run.parameters, run.parameters, run.state)
    refopt.save(path, refopt.Checkpoint.of(run.optimizer, x, state))
    (second := optim.Adam(0.25)).load(path, resumed := module(w=mx.zeros(2, mx.complex64)))
    optimizer.update(model, model.parameters())
    np.testing.assert_allclose(resumed.w, model.w, rtol=1e-6)
    np.testing.assert_allclose(second.state["w"]["m"], optimizer.state["w"]["m"], rtol=1e-6)


def test_a_complex_step_has_a_gradient_takes_rows_and_needs_an_elementwise_rule():
    x = {"w": mx.array([[1 + 1j], [2 + 0j]])}

    def loss(rate):
        return optim.SGD(rate).apply_gradients(x, x)["w"].imag.sum()

    assert mx.grad(loss)(mx.array(0.5)) == -1
    rows = {"w": optim.RowGradient(mx.array([1]), mx.array([[2j]]))}
    assert optim.SGD(0.5).apply_gradients(rows, x)["w"].tolist() == [[1 + 1j], [2 - 1j]]
    with pytest.raises(TypeError, match=r"'w': this Muon .* no complex parameter"):
        optim.Muon().apply_gradients(x, x)


def test_a_predicate_sees_a_complex_parameter_as_it_is():
    x, group = {"bias": mx.array([1 + 1j])}, optim.Group(optim.not_a_matrix, lr_scale=0)
    assert optim.SGD(1.0, groups=[group]).apply_gradients(x, x)["bias"].item() == 1 + 1j


def test_init_passes_over_the_integers_of_a_quantized_layer():
    model, optimizer = nn.QuantizedLinear(32, 1, bias=False, group_size=32), optim.SGD(0.5, 0.5)
    model.unfreeze(keys=["scales", "biases"])
    optimizer.init(model.parameters())
    before = np.array(model.scales)
    optimizer.update(model, ones_for(model))
    assert model.scales.item() == before.item() - np.float32(0.5) and not optimizer.state["weight"]
