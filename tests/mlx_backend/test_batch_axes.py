"""A stack of experts is orthogonalized one by one, and is told from a convolution by its module."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import mlx_backend as optim
import refopt
from tests.mlx_backend.helpers import module, snapshot, stepper
from tests.mlx_backend.states import through_safetensors
from tests.support import same_bits

SHAPE = (3, 4, 5)
FOUND = {"conv.weight": 0, "experts.weight": 1}
pytestmark = pytest.mark.usefixtures("unfused")
both_rules = pytest.mark.parametrize("kind", [optim.Muon, optim.NorMuon])


class SwitchLinear(nn.Module):
    """It is known by the name of mlx-lm's class."""

    def __init__(self):
        super().__init__()
        self.weight = mx.random.normal(SHAPE)


def mixed():
    """Its convolution has the shape of its experts."""
    mx.random.seed(0)
    return module(conv=nn.Conv1d(5, 3, 4), experts=SwitchLinear(), linear=nn.Linear(5, 4))


def gradients(model):
    return tree_map(lambda x: mx.sin(99 * x), model.trainable_parameters())


def trained(optimizer, model, steps=2):
    for _ in range(steps):
        optimizer.update(model, gradients(model))
    return model.parameters()


def told(kind):
    return kind(0.1, batch_axes=0, groups=[optim.Group("experts.*", batch_axes=1)])


def are_equal(a, b):
    return same_bits(snapshot(a), snapshot(b))


def assert_close(found, expected):
    for (path, a), (_, b) in zip(tree_flatten(found), tree_flatten(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5, err_msg=path)


@both_rules
@pytest.mark.parametrize(
    ("axes", "shape"), [(1, SHAPE), (2, (2, 3, 5, 4)), (2, SHAPE), (1, (5, 4))]
)
def test_each_matrix_steps_as_it_would_alone(kind, axes, shape):
    g = mx.random.normal(shape).reshape(-1, *shape[-2:])
    g[0] *= 1e-3
    whole = kind(1.0, batch_axes=axes).apply_gradients(g.reshape(shape), mx.zeros(shape))
    alone = kind(1.0).apply_gradients(list(g), list(0 * g))
    np.testing.assert_allclose(whole.reshape(g.shape), mx.stack(alone), atol=1e-5)


@both_rules
@pytest.mark.parametrize("start", ["nothing", "model", "tree"])
def test_the_modules_tell(kind, start):
    optimizer, model = kind(0.1), mixed()
    if start != "nothing":
        optimizer.init(model if start == "model" else model.trainable_parameters())
    assert are_equal(trained(optimizer, model), trained(told(kind), mixed()))
    assert optimizer.settings.found_batch_axes == FOUND


@pytest.mark.parametrize("start", ["model", "tree"])
def test_they_tell_inside_a_compiled_step(start):
    mx.enable_compile()
    optimizer, model = optim.Muon(0.1, ns_steps=1), module(experts=SwitchLinear())
    plain, twin = optim.Muon(0.1, ns_steps=1, batch_axes=1), module(experts=SwitchLinear())
    twin.update(model.parameters())
    optimizer.init(model if start == "model" else model.trainable_parameters())
    step, traces = stepper(optimizer, model, True, lambda model, g: {"experts": {"weight": g}})
    for _ in range(4):
        step(g := mx.random.normal(SHAPE))
        plain.update(twin, {"experts": {"weight": g}})
    assert_close(model.parameters(), twin.parameters())
    assert len(traces) == (1 if start == "model" else 2)


def test_they_tell_in_a_group_and_in_a_part_of_a_multi_optimizer():
    expected = trained(told(optim.Muon), mixed())["experts"]
    grouped = optim.SGD(0.1, groups=[optim.Group("*.weight", optim.Muon)])
    multi = optim.MultiOptimizer([optim.Muon(0.1), optim.SGD()], [lambda _, g: g.ndim > 1])
    for optimizer in (grouped, multi):
        optimizer.init(model := mixed())
        assert are_equal(trained(optimizer, model)["experts"], expected)


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(2, 3, 2), nn.ConvTranspose1d(2, 3, 2), nn.Bilinear(2, 3, 4)], ids=type
)
def test_the_layers_of_mlx_hold_one_matrix(layer):
    (optimizer := optim.Muon()).init(layer)
    assert optimizer.settings.found_batch_axes == {"weight": 0}


@pytest.mark.parametrize("bare", [False, True])
def test_it_asks_before_anything_changes(bare):
    optimizer, model = optim.Muon(0.1), mixed()
    model.own = module(filters=mx.ones(SHAPE))
    before = snapshot([model.parameters(), optimizer.state])
    with pytest.raises(ValueError, match=f"'{'conv.weight' if bare else 'own.filters'}'.*axes=1"):
        optimizer.apply_gradients(gradients(model), model.parameters() if bare else model)
    assert same_bits(snapshot([model.parameters(), optimizer.state]), before)
    assert not optimizer.settings.batch_axes
    optimizer.batch_axes = 0
    assert are_equal(trained(optimizer, model)["conv"], trained(told(optim.Muon), mixed())["conv"])


@pytest.mark.parametrize("tree", [mx.ones(SHAPE), (mx.ones(SHAPE),)], ids=type)
def test_a_dialect_that_flattens_does_not_ask(tree):
    with pytest.raises(ValueError, match="no module tells"):
        optim.Muon().apply_gradients(tree, tree)
    optim.Muon.like("mlx").apply_gradients(tree, tree)
    optim.NorMuon.like("pytorch_optimizer").apply_gradients(tree, tree)


@both_rules
@pytest.mark.parametrize("keep", [False, True])
def test_what_was_found_is_saved_and_the_reference_goes_on_with_it(kind, keep, tmp_path):
    first, second, model = kind(0.1), kind(0.1), mixed()
    x, g = trained(first, model), gradients(model)
    first.save(tmp_path / "run.cbor")
    second.load(tmp_path / "run.cbor", keep_hyperparameters=keep)
    saved = refopt.load(tmp_path / "run.cbor")
    by_reference = saved.optimizer.step(snapshot(x), snapshot(g), saved.state)[0]
    expected = trained(first, model, 1)
    assert are_equal(second.apply_gradients(g, x), expected)
    assert_close(by_reference, expected)


@both_rules
def test_a_flattened_state_waits_for_the_modules_even_through_a_checkpoint(kind, tmp_path):
    first, second, third, model = kind(0.1), kind(0.1), kind(0.1), mixed()
    x, g = trained(first, model), gradients(model)
    second.state = through_safetensors(first.state, tmp_path)
    third.restore(saved := second.checkpoint())
    with pytest.raises(ValueError, match="not yet found its batch_axes"):
        saved.optimizer.step(snapshot(x), snapshot(g), saved.state)
    assert are_equal(third.apply_gradients(g, model), first.apply_gradients(g, model))


def test_a_run_that_says_nothing_of_batch_axes_goes_on_flattening():
    flat, model = optim.Muon(0.1, batch_axes=0), mixed()
    trained(flat, model)
    item = refopt.into_item(flat.checkpoint())
    del item["optimizer"]["batch_axes"], item["optimizer"]["rule"]["batch_axes"]  # as in 0.1.0
    (resumed := optim.Muon(0.1)).restore(refopt.from_item(item))
    g = gradients(model)
    assert are_equal(resumed.apply_gradients(g, model), flat.apply_gradients(g, model))


def test_a_setting_overrides_what_was_found():
    optimizer = optim.Muon(0.1)
    optimizer.init(model := mixed())
    optimizer.batch_axes = 0
    assert are_equal(trained(optimizer, model), trained(optim.Muon(0.1, batch_axes=0), mixed()))


@pytest.mark.parametrize("bad", [-1, 0.5, True])
def test_batch_axes_are_a_count(bad):
    with pytest.raises((TypeError, ValueError), match="batch_axes"):
        optim.Muon(batch_axes=bad)
