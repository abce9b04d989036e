"""A state moves between optimizers, ours and MLX's, and through safetensors."""

import copy
import warnings

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import mlx_backend as optim
from tests.mlx_backend.helpers import module, network, on, ones_for, snapshot
from tests.mlx_backend.states import assert_alike, own_values, through_safetensors
from tests.support import IN_MLX_TOO, same_bits


@pytest.mark.parametrize("name", IN_MLX_TOO)
def test_it_has_mlxs_entries_and_mlx_goes_on_from_them(name, tmp_path):
    settings = {"momentum": 0.5} if name == "SGD" else {}
    ours = getattr(optim, name).like("mlx", 0.01, **settings)
    theirs, third = (getattr(mlx.optimizers, name)(0.01, **settings) for _ in range(2))
    models = network(), network()
    for optimizer, model in zip((ours, theirs), models, strict=True):
        optimizer.update(model, own_values(model))
    assert_alike(ours.state, theirs.state)
    assert list(ours.state) == list(theirs.state) and ours.state["layers"][1] == {}
    third.state = through_safetensors(ours.state, tmp_path)
    assert_alike(*(o.apply_gradients(ones_for(models[0]), models[0]) for o in (ours, third)))


SETUPS = {
    "residual": (mx.bfloat16, lambda: optim.AdamW(0.01, max_grad_norm=0.5)),
    "float16": (mx.float16, lambda: optim.SGD(0.01)),
    "int8": (mx.bfloat16, lambda: optim.AdamW(0.1, state_dtype="int8", rounding="stochastic")),
    "bfloat16 state": (mx.float32, lambda: optim.Adam(0.1, amsgrad=True, state_dtype="bfloat16")),
    "two called v": (mx.float32, lambda: optim.RMSprop(0.1, momentum=0.5, centered=True)),
    "other axes": (mx.float32, lambda: optim.Adafactor(0.1, min_dim_to_factor=2, beta_1=0.5)),
    "one per point": (mx.float32, lambda: optim.RiemannianAdagrad(0.1, manifold=optim.Sphere())),
    "twiddles": (mx.float32, lambda: optim.Twiddle(0.1)),
    "group by dtype": (
        mx.bfloat16,
        lambda: optim.SGD(groups=[optim.Group(lambda _, x: x.dtype == mx.bfloat16, optim.Adam)]),
    ),
}


@pytest.mark.parametrize("how", ["assign", "update", "still flat"])
@pytest.mark.parametrize("name", SETUPS)
def test_our_extras_survive_the_trip(name, how, tmp_path):
    dtype, make = SETUPS[name]
    mx.random.seed(0)
    shapes = {"step": (6, 5, 2), "v1": (40, 2), "v1.5": (3, 2), "late": (70, 2)}
    x = {path: optim.Sphere().random(shape).astype(dtype) for path, shape in shapes.items()}
    optimizer, resumed = make(), make()
    with on("graph"), warnings.catch_warnings(action="error"):
        for paths in (list(shapes)[:3], list(shapes)[1:], shapes):
            x |= optimizer.apply_gradients({p: mx.random.normal(shapes[p]) for p in paths}, x)
        if optimizer.max_grad_norm:
            optimizer.apply_gradients({"v1": x["v1"] * mx.nan}, x)
        saved = through_safetensors(optimizer.state, tmp_path)
        saved = dict(tree_flatten(saved)) if how == "still flat" else saved
        resumed.state.update(saved) if how == "update" else setattr(resumed, "state", saved)
        assert same_bits(resumed.checkpoint(), optimizer.checkpoint())
        assert same_bits(*(snapshot(o.apply_gradients(x, x)) for o in (optimizer, resumed)))


def test_a_late_parameter_stays_as_far_behind_after_training_in_mlx():
    x, ours, theirs = {"a": mx.ones(2), "b": mx.ones(2)}, optim.Adam(), mlx.optimizers.Adam(0.1)
    ours.apply_gradients({"a": x["a"]}, x), ours.apply_gradients(x, x)
    theirs.state = copy.deepcopy(ours.state)
    theirs.apply_gradients(x, x)
    ours.state = theirs.state
    assert [state.step for state in ours.checkpoint().state.parameters.values()] == [3, 2]


def test_a_state_of_mlx_under_another_dialect_is_mentioned_once():
    model, theirs, ours = network(), mlx.optimizers.AdamW(0.1), optim.AdamW(0.1)
    theirs.update(model, ones_for(model))
    with pytest.warns(match=r'bias_correction=True here.*AdamW.like\("mlx"') as caught:
        ours.state.update(theirs.state)
        ours.state = theirs.state
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        optim.AdamW.like("mlx", 0.1).state = theirs.state
        optim.AdamW(0.1, bias_correction=True).state = theirs.state
        optim.AdamW(0.1).state = ours.state
    with pytest.warns(match="in group 0"):
        optim.Muon.like("mlx", groups=[optim.Group("*", optim.AdamW)]).state = theirs.state


def test_moments_without_a_step_count_are_refused():
    with pytest.raises(optim.RecordError, match='no "step"'):
        optim.Lion().state = {"w": {"m": mx.ones(2)}}


def test_state_under_other_names_than_the_parameters_is_refused_at_the_step():
    x, source, optimizer = {"w": mx.ones(2)}, optim.Adam(), optim.Adam(0.5)
    source.apply_gradients({"model": x}, {"model": x})
    optimizer.state = source.state
    with pytest.raises(optim.RecordError, match=r"state for 'model.w', .* none for 'w'"):
        optimizer.apply_gradients(x, x)
    optimizer.init(x)
    assert optimizer.apply_gradients(x, x)["w"][0] < 1


def test_reading_and_assigning_the_state_copies_no_large_moment():
    model, optimizer, second = module(w=mx.ones((1100, 1000))), optim.Adam(), optim.Adam()
    optimizer.update(model, ones_for(model))
    mx.eval(model.state, optimizer.state)
    mx.synchronize()
    before, flattened = mx.get_active_memory(), tree_flatten(optimizer.state)
    second.state = tree_unflatten(flattened)
    mx.eval(flattened, second.state)
    assert mx.get_active_memory() - before < model.w.nbytes / 100


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "RiemannianSGD"])
def test_an_assigned_velocity_waits_for_a_momentum(name):
    x, (source, receiver) = {"w": mx.ones(2)}, (getattr(optim, name)(0.5) for _ in range(2))
    source.momentum = 0.5
    source.apply_gradients(x, x)
    receiver.state = source.state
    assert receiver.momentum == receiver.settings.rule.momentum == 0
    receiver.momentum = 0.5
    assert same_bits(*(snapshot(o.apply_gradients(x, x)) for o in (source, receiver)))


def test_mlx_state_has_the_form_of_the_parameters():
    x, ours = {"layer.w": mx.ones(2), "experts": {"0": mx.ones(2)}}, optim.Lion()
    ours.apply_gradients(x, x)
    state = ours.mlx_state()
    assert list(state["layer.w"]) == list(state["experts"]["0"]) == ["m"]


def test_mlx_state_keeps_a_16_bit_model_in_16_bits():
    model, ours, theirs = nn.Linear(2, 2), optim.Adam(0.1), mlx.optimizers.Adam(0.1)
    model.set_dtype(mx.bfloat16)
    ours.update(model, ones_for(model))
    theirs.state = ours.mlx_state()
    theirs.update(model, ones_for(model))
    assert model.weight.dtype == mx.bfloat16 and list(theirs.state["bias"]) == ["m", "v"]
