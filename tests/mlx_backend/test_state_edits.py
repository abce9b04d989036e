"""An edit of `optimizer.state` does what it does in `mlx.optimizers`, or is refused."""

import copy
import pickle

import mlx.core as mx
import mlx.optimizers
import numpy as np
import pytest
from mlx.utils import tree_map

import mlx_backend as optim
from tests.mlx_backend.helpers import module, network, on, ones_for, packed, snapshot, stepper
from tests.mlx_backend.states import assert_alike, first, flat, own_values, through_safetensors
from tests.support import same_bits

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["plain", "compiled"])


def assign_a_moment(optimizer):
    first(optimizer)["m"] = mx.ones((4, 4))


def scale_a_moment(optimizer):
    first(optimizer)["v"] *= 4


def edit_held_arrays(optimizer):
    m, v = first(optimizer).values()
    m[1:3] = 0
    v *= 9
    m += 1


def edit_an_array_that_was_replaced(optimizer):
    old = first(optimizer)["m"]
    first(optimizer)["m"] = mx.ones((4, 4))
    old *= 7


def edit_two_reads(optimizer):
    v = first(optimizer)["v"]
    first(optimizer)["v"][0] = 7
    v[1] = 8


def edit_the_list(optimizer):
    layers = optimizer.state["layers"]
    last = layers.pop()
    assert len(layers) == 3 and layers[-2:] == [{}, layers[2]]
    layers += [last]


def swap_two_layers(optimizer):
    layers = optimizer.state["layers"]
    layers[0], layers[2] = layers[2], layers[0]


def set_one_aside(optimizer):
    layer = optimizer.state["layers"][0]
    saved, layer["weight"] = layer["weight"], {}
    assert layer["weight"] == {} and list(saved) == ["m", "v"]
    layer["weight"] = saved
    saved["m"] = saved["m"] * 2


def pop_a_moment(optimizer):
    v = first(optimizer).pop("v")
    assert list(first(optimizer)) == ["m"]
    first(optimizer).setdefault("v", v * 3)


def clear_and_refill(optimizer):
    saved = dict(optimizer.state)
    optimizer.state.clear()
    assert not optimizer.state
    optimizer.state.update(saved)


def set_all_aside(optimizer):
    saved, optimizer.state = optimizer.state, []
    assert not optimizer.state and saved["step"] == 2
    optimizer.state = saved
    assert optimizer.state is saved


def update_all(optimizer):
    optimizer.state.update(tree_map(lambda a: a * 3, optimizer.state))


def assign_a_copy(optimizer):
    optimizer.state = pickle.loads(pickle.dumps(copy.deepcopy(optimizer.state)))


def reset_one(optimizer):
    first(optimizer).clear()
    optimizer.state["step"] *= 0
    optimizer.init(network().parameters())


def reset_the_moments(optimizer):
    optimizer.state = {"step": mx.array(0, mx.uint64), "learning_rate": mx.array(0.25)}


def set_the_counters(optimizer):
    optimizer.state["step"] += 40
    optimizer.state["learning_rate"] = mx.array(0.5)


EDITS = [
    assign_a_moment,
    scale_a_moment,
    edit_held_arrays,
    edit_an_array_that_was_replaced,
    edit_two_reads,
    edit_the_list,
    swap_two_layers,
    set_one_aside,
    pop_a_moment,
    clear_and_refill,
    set_all_aside,
    update_all,
    assign_a_copy,
    reset_one,
    reset_the_moments,
    set_the_counters,
]


@pytest.mark.parametrize(
    ("device", "compiled"), [("cpu", False), ("cpu", True), ("metal", False), ("metal", True)]
)
@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: edit.__name__)
def test_an_edit_does_what_it_does_in_mlx(edit, device, compiled):
    results = []
    for library in (optim, mlx.optimizers):
        # With these betas, MLX's bias correction loses no digits.
        model, optimizer = network(), library.Adam(0.1, (0.5, 0.75), bias_correction=True)
        step, _ = stepper(optimizer, model, compiled and library is optim, own_values)
        with on(device):
            step(), step()
            edit(optimizer)
            step(), step()
        results.append([model.parameters(), optimizer.state])
    assert_alike(*results)


@pytest.mark.parametrize("edit", [scale_a_moment, edit_held_arrays, update_all, assign_a_copy])
def test_an_edit_that_keeps_the_shapes_traces_nothing(edit):
    model, optimizer = network(), optim.Adam(0.1)
    step, runs = stepper(optimizer, model, compiled=True)
    step(), step()
    edit(optimizer)
    step()
    assert len(runs) == 2


@both_ways
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_a_parameter_is_resized_with_its_moments(compiled, dtype):
    model, optimizer = module(points=mx.zeros((2, 3), dtype)), optim.Adam(0.25)
    step, _ = stepper(optimizer, model, compiled)
    step(), step()
    kept, state = mx.array([1, 1, 0]), optimizer.state["points"]
    model.points, state["m"] = model.points[kept], state["m"][kept]
    with pytest.raises(optim.RecordError, match=r"'points' has the state .*'v': \(2, 3\)"):
        optimizer.update(model, ones_for(model))
    state["v"] = state["v"][kept]
    step()
    np.testing.assert_allclose(model.points.astype(mx.float32), np.full((3, 3), -0.75), rtol=1e-5)


@both_ways
def test_a_users_own_entries_are_kept(compiled):
    model, optimizer = module(w=mx.ones(2), seen=mx.ones(2)), optim.SGD(0.5, 0.5)
    optimizer.state.update(seen=mx.array(0), note={"by": "me"}, losses=[])

    def gradients(model):
        optimizer.state["seen"] += 8
        return ones_for(model)

    step, _ = stepper(optimizer, model, compiled, gradients)
    step(), step(), step()
    optimizer.state["losses"].append(0.5)
    (second := optim.SGD(0.5, 0.5)).state = copy.deepcopy(optimizer.state)
    assert [second.state[key] for key in ("seen", "note", "losses")] == [24, {"by": "me"}, [0.5]]
    assert second.checkpoint().state.parameters["seen"].velocity.tolist() == [1.75, 1.75]
    second.state = {0: 1}
    assert second.state == {0: 1} and second.step == 0


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda s: s["w"].update(exp_avg=mx.ones(2)), "'w.exp_avg' is no moment"),
        (lambda s: s["w"].update(m="ones"), "must be an array"),
        (lambda s: s.update(w=mx.ones(2)), "'w' is no moment"),
        (lambda s: s.update(w={"m": mx.ones(2)}), "but this Adam needs"),
        (lambda s: s.update(w={"m": mx.ones(2), "v": mx.arange(2)}), "must hold floats"),
        (lambda s: s.update(step=5, w={"exp_avg": mx.ones(2), "exp_avg_sq": mx.ones(2)}), "needs"),
        (lambda s: s.update(step=-1), "not negative"),
        (lambda s: s.update(learning_rate=mx.ones(2)), "one number"),
    ],
)
def test_a_bad_edit_is_named_and_changes_nothing(edit, words):
    x, optimizer = {"w": mx.ones(2)}, optim.Adam()
    optimizer.apply_gradients(x, x)
    before, held = snapshot(packed(optimizer)), optimizer.state["w"]
    with pytest.raises(optim.RecordError, match=words):
        edit(optimizer.state)
    assert same_bits(snapshot(packed(optimizer)), before) and held is optimizer.state["w"]


@both_ways
@pytest.mark.parametrize("how", ["update", "set aside", "one part"])
def test_the_state_of_a_multi_optimizer(compiled, how):
    def run(pause):
        parts = [optim.Adam(0.1), mlx.optimizers.SGD(0.1, 0.5)]
        model, multi = network(), optim.MultiOptimizer(parts, [optim.not_a_matrix])
        step, _ = stepper(multi, model, compiled, own_values)
        step(), step()
        saved = multi.state if how == "set aside" else copy.deepcopy(multi.state)
        if pause:
            multi.state = {}
            assert not parts[0].state and not parts[1].state
        if pause and how == "one part":
            multi.state["states"][0], multi.state["states"][1] = saved["states"]
        elif pause:
            multi.state.update(saved)
        step()
        return snapshot(model.parameters())

    assert same_bits(run(True), run(False))


@pytest.mark.parametrize("how", ["in memory", "flattened", "checkpoint"])
@pytest.mark.parametrize(
    ("rule", "name", "off", "on"),
    [("Adam", "amsgrad", False, True), ("Adafactor", "beta_1", None, 0.5)],
)
def test_a_moment_that_is_switched_off_comes_back(rule, name, off, on, how, tmp_path):
    model, optimizer = network(), getattr(optim, rule)(0.5, **{name: on})
    optimizer.update(model, own_values(model))
    before = snapshot(optimizer.state)
    setattr(optimizer, name, off)
    assert len(first(optimizer)) == len(before["layers"][0]["weight"]) - 1
    second = getattr(optim, rule)(0.5, **{name: off})
    if how == "flattened":
        second.state = through_safetensors(optimizer.state, tmp_path)
    elif how == "checkpoint":
        optimizer.save(tmp_path / "run")
        second.load(tmp_path / "run")
    else:
        second = optimizer
    setattr(second, name, on)
    assert same_bits(flat(second.state), flat(before))


def test_a_transaction_undoes_edits_in_place_and_an_assignment():
    model, optimizer = module(w=mx.ones(2)), optim.SGD(0.5, 0.5)
    optimizer.update(model, ones_for(model))
    state = optimizer.state
    state["tokens"] = mx.array(10)
    with pytest.raises(KeyError), optimizer.transaction():
        optimizer.learning_rate *= 0.5
        state["tokens"] += 5
        optimizer.state = {}
        raise KeyError
    assert state is optimizer.state
    assert (state["learning_rate"], state["tokens"], state["w"]["v"][0]) == (0.5, 10, 1)


def test_a_reset_parameter_gets_no_switched_off_moment_back():
    model, optimizer = module(w=mx.ones(2)), optim.Adam(amsgrad=True)
    optimizer.update(model, ones_for(model))
    optimizer.amsgrad, optimizer.state["w"] = False, {}
    optimizer.update(model, ones_for(model))
    optimizer.amsgrad = True
    assert not optimizer.state["w"]["max_exp_avg_sq"].any()
