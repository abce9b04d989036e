"""Conversions that need no PyTorch: NumPy's arrays stand for its tensors."""

import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import refopt
from refopt import RecordError
from refopt.interop import from_torch, to_torch

SETTINGS = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "amsgrad": False, "weight_decay": 0.5}
SHAPES = {
    "embed.weight": (7, 4),
    "ln_1.weight": (4,),
    "ln_1.bias": (4,),
    "attention.weight": (4, 4),
    "attention.bias": (4,),
    "final_norm.weight": (4,),
    "head.weight": (7, 4),
}
DECAYED = ["embed.weight", "attention.weight", "head.weight"]
SPARED = [path for path in SHAPES if path not in DECAYED]


def arrays(shapes):
    return {path: np.zeros(shape) for path, shape in shapes.items()}


def state_dict(*groups, shapes=SHAPES, **last):
    """Each parameter's moments hold its position in the model."""
    paths = [path for group in groups for path in group]
    sections = [SETTINGS | {"params": list(map(paths.index, group))} for group in groups]
    sections[-1] |= {"weight_decay": 0.0} | last
    moments = {path: np.full(shape, i, "f") for i, (path, shape) in enumerate(shapes.items())}
    state = {
        i: {"step": 3, "exp_avg": moments[path], "exp_avg_sq": moments[path]}
        for i, path in enumerate(paths)
    }
    return {"state": state, "param_groups": sections}


def assert_placed(checkpoint, shapes=SHAPES):
    found = {path: state.exp_avg.flat[0] for path, state in checkpoint.state.parameters.items()}
    assert found and found == {path: list(shapes).index(path) for path in found}


@pytest.mark.parametrize(
    "paths",
    [DECAYED + SPARED, [DECAYED, SPARED], list(SHAPES), SHAPES.keys(), arrays(SHAPES)],
    ids=["optimizer's order", "groups", "model's order", "keys", "arrays"],
)
def test_the_trainers_order(paths):
    checkpoint = from_torch(state_dict(DECAYED, SPARED), refopt.AdamW, paths)
    assert_placed(checkpoint)
    decays = {
        path: checkpoint.optimizer.rule_for(path, slot.group)[0].weight_decay
        for path, slot in checkpoint.slots.items()
    }
    assert decays == dict.fromkeys(DECAYED, 0.5) | dict.fromkeys(SPARED, 0.0)


@pytest.mark.parametrize(
    "form",
    [lambda m: m, nn.Module.trainable_parameters, lambda m: tree_flatten(m.parameters())[2:]],
)
def test_a_model_of_mlx_with_a_frozen_layer(form):
    model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 3), nn.LayerNorm(3), nn.Linear(3, 5))
    model.layers[0].freeze()
    shapes = {path: x.shape for path, x in tree_flatten(model.trainable_parameters())}
    groups = ([p for p, shape in shapes.items() if len(shape) == n] for n in (2, 1))
    assert_placed(from_torch(state_dict(*groups, shapes=shapes), refopt.AdamW, form(model)), shapes)


def test_only_the_module_tells_a_layer_norm_from_a_batch_norm():
    model = nn.Sequential(nn.BatchNorm(3), nn.LayerNorm(3), nn.Linear(3, 5))
    shapes = {path: x.shape for path, x in tree_flatten(model.trainable_parameters())}
    decayed = ["layers.0.weight", "layers.2.weight"]
    saved = state_dict(decayed, [path for path in shapes if path not in decayed], shapes=shapes)
    assert_placed(from_torch(saved, refopt.AdamW, model), shapes)
    with pytest.raises(RecordError, match=r"ambiguous: 'layers\.[01]\.weight' and 'layers\.[01]"):
        from_torch(saved, refopt.AdamW, arrays(shapes))


def test_a_list_in_the_optimizers_order_needs_no_particular_groups():
    paths = list(SHAPES)
    for cut in range(1, len(paths)):
        assert_placed(from_torch(state_dict(paths[:cut], paths[cut:]), refopt.AdamW, paths))


def test_other_groups_are_found_only_if_shapes_tell_them_apart():
    assert_placed(from_torch(state_dict(SPARED, DECAYED, lr=1.0), refopt.AdamW, arrays(SHAPES)))
    twins = {"a": (2, 2), "b": (2, 2)}
    with pytest.raises(RecordError, match="ambiguous"):
        from_torch(state_dict(["b"], ["a"], shapes=twins), refopt.AdamW, arrays(twins))
    with pytest.raises(RecordError, match=r"'ln_1\.weight' is a vector by its name"):
        from_torch(state_dict(DECAYED, SPARED, lr=1.0), refopt.AdamW, list(SHAPES))


def test_without_moments_the_models_order_is_not_taken_for_the_optimizers():
    saved = state_dict(DECAYED, SPARED) | {"state": {}}
    assert from_torch(saved, refopt.AdamW, DECAYED + SPARED).optimizer.groups[0].match == (*SPARED,)
    with pytest.raises(RecordError, match="ambiguous"):
        from_torch(saved, refopt.AdamW, list(SHAPES))


def test_the_optimizers_own_names():
    saved = state_dict(order := list(SHAPES)[::-1], param_names=order)
    for paths in (None, list(SHAPES), arrays(SHAPES | {"frozen": (2,)})):
        assert_placed(from_torch(saved, refopt.AdamW, paths))
    renamed = [f"model.{path}" for path in order]
    assert list(from_torch(saved, refopt.AdamW, renamed).slots) == renamed
    with pytest.raises(RecordError, match=r"'head\.weight' that the model lacks"):
        from_torch(saved, refopt.AdamW, arrays(dict.fromkeys(renamed, (2,))))


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (None, "7 parameters, but 0 paths"),
        (DECAYED, "7 parameters, but 3 paths"),
        ("weight", "names in order"),
        (set(SHAPES), "names in order"),
        (SHAPES, "'embed.weight.0' is no array"),
        ([SPARED, DECAYED], r"groups have \[3, 4\]"),
        ([*DECAYED, *SPARED[:3], "head.weight"], "two parameters have the path 'head.weight'"),
        ([["embed.weight", "x.bias", "y"], SPARED], "'x.bias' is a vector by its name"),
        (arrays(SHAPES | {"head.weight": (4, 7)}), "nor the Trainer's fits"),
    ],
)
def test_paths_that_do_not_fit(paths, message):
    with pytest.raises(RecordError, match=message):
        from_torch(state_dict(DECAYED, SPARED), refopt.AdamW, paths)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s.pop("state"), "has the keys"),
        (lambda s: s["state"].update({9: s["state"][0]}), "parameter 9 belongs to no group"),
        (lambda s: s["param_groups"][0]["params"].append(0), "twice"),
        (lambda s: s["state"][0].update(exp_avg=np.zeros((4, 7))), "differ in shape"),
        (lambda s: s["state"][0].update(exp_avg=np.zeros((1, 4))), "AdamW needs"),
        (lambda s: s["state"][0].update(exp_avg=np.zeros((7, 4), "u1")), "no tensor of floats"),
        (lambda s: s["state"][0].update(max_exp_avg_sq=np.zeros((7, 4))), "AdamW needs"),
        (lambda s: s["state"].update({0: {"step": 3}}), "AdamW needs"),
        (lambda s: s["state"].update({0: s["state"][3]}), r"has shape \(7, 4\), but its moments"),
        (lambda s: s["state"][0].pop("step"), "no step"),
        (lambda s: s["state"][0].update(step=1.5), "no count"),
        (lambda s: s["param_groups"][0].update(maximize="yes"), "maximize must be"),
        (lambda s: s["param_groups"][0].update(correct_bias=False), "no setting 'correct_bias'"),
        (lambda s: s["param_groups"][0].update(decoupled_weight_decay=False), "not the state of"),
        (lambda s: s["param_groups"][0].update(betas=(1.0, 0.5)), r"betas\[0\] must lie"),
        (lambda s: s["param_groups"][0].update(lr=np.ones(2)), "learning_rate must be"),
    ],
)
def test_a_state_dict_that_cannot_be_obeyed(spoil, message):
    spoil(saved := state_dict(list(SHAPES)))
    with pytest.raises(RecordError, match=message):
        from_torch(saved, refopt.AdamW, arrays(SHAPES))


def test_a_group_that_version_0_1_0_exported():
    saved = state_dict(list(SHAPES), dialect=None, rounding="residual", bias_correction=True)
    assert_placed(from_torch(saved, refopt.AdamW, list(SHAPES)))
    saved["param_groups"][0]["bias_correction"] = False  # which PyTorch has ignored since
    with pytest.raises(RecordError, match="bias_correction=False"):
        from_torch(saved, refopt.AdamW, list(SHAPES))


def checkpoint_of(rule, **more):
    optimizer, parameters = refopt.Optimizer(rule, **more), arrays({"b": (2,), "w": (2, 3)})
    return refopt.Checkpoint.of(optimizer, parameters, optimizer.init(parameters))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (refopt.Adam(bias_correction=False), "bias_correction=False"),
        (refopt.Adam(eps_hat=True), "eps_hat=True"),
        (refopt.Adam(lr_decay=0.1), "lr_decay=0.1"),
        (refopt.Adam(amsgrad=True, max_after_correction=True), "max_after_correction"),
        (refopt.Adam(shared_step=True), "shared_step"),
        (refopt.AdamW(decoupled_decay=False), "decoupled_decay=False"),
        (refopt.SGD(weight_decay=0.1, decoupled_decay=True), "decoupled_decay=True"),
        (refopt.SGD.like("keras", momentum=0.9), "lr_in_buffer"),
        (refopt.RMSprop(eps_inside_root=True), "eps_inside_root"),
        (refopt.Adafactor(), "eps_as_floor=False"),
        (refopt.Muon(scale="columns"), "scale='columns'"),
        (refopt.Muon(average_gradients=False), "average_gradients"),
        (refopt.Muon(), "only real matrices, which 'b' is not"),
        (refopt.Muon(maximize=True), "maximize=True"),
        (refopt.NAdam(momentum_decay=None), "momentum_decay=None"),
        (refopt.RAdam(eps_hat=False), "eps_hat=False"),
        (refopt.Adam(ema=0.9), "ema=0.9"),
        (refopt.ASGD(ema=0.0), "ema=0.0"),
        (refopt.SGD(lookahead=(5, 0.5)), "lookahead="),
        (refopt.Rprop(cautious=True), "cautious=True"),
        (refopt.AdamW(cautious_decay=True), "cautious_decay=True"),
        (refopt.Lion(), "none of the rules that PyTorch has"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_rule_that_torch_cannot_run(rule, message):
    with pytest.raises(RecordError, match=message):
        to_torch(checkpoint_of(rule), ["b", "w"])


@pytest.mark.parametrize(
    ("more", "paths", "message"),
    [
        ({"groups": [refopt.Group("b", refopt.Adam)]}, [["b"], ["w"]], "Adam and SGD"),
        ({"groups": [refopt.Group("b", lr_scale=2)]}, ["b", "w"], "their own list"),
        ({"groups": [refopt.Group("b*", lr_scale=2)]}, [["b"], ["b2", "w"]], "their own list"),
        ({"groups": [refopt.Group("b", ema=0.5)]}, [["b"], ["w"]], "ema=0.5"),
        ({}, ["w"], "leaves out 'b'"),
        ({}, [["b", "w"], ["w"]], "two parameters have the path 'w'"),
        ({}, "bw", "list of names"),
        ({}, arrays({"b": (3,), "w": (2, 3)}), r"'b' needs moments of shape \(3,\)"),
    ],
)
def test_a_run_that_torch_cannot_take(more, paths, message):
    with pytest.raises(RecordError, match=message):
        to_torch(checkpoint_of(refopt.SGD(), **more), paths)


def test_what_changes_no_step_is_not_refused():
    rule = refopt.SGD.like("luma", 0.5, momentum=0.9, decoupled_decay=True, state_dtype="bfloat16")
    checkpoint = checkpoint_of(rule, clipping=refopt.Clipping(max_grad_norm=1.0))
    with pytest.warns(match="clips or skips"):
        saved = to_torch(checkpoint, ["b", "w"])
    assert from_torch(saved, refopt.SGD, ["b", "w"]).optimizer.rule == refopt.SGD(0.5, 0.9)
