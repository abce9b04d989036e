"""`optimizer.state` reads and writes as that of `mlx.optimizers` does."""

import copy
import pickle
import warnings

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_backend as optim
from tests.mlx_backend.helpers import module, network, on, ones_for, packed, snapshot, stepper
from tests.support import EUCLIDEAN, same_bits

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["plain", "compiled"])


def own_values(model):
    return model.trainable_parameters()


def flat(tree):
    return {path: np.array(array) for path, array in tree_flatten(tree) if "cohort" not in path}


def assert_alike(ours, theirs):
    ours, theirs = flat(ours), flat(theirs)
    assert ours.keys() == theirs.keys()
    for path in theirs:
        np.testing.assert_allclose(ours[path], theirs[path], rtol=1e-4, atol=1e-6, err_msg=path)


def through_safetensors(state, folder):
    mx.save_safetensors(path := folder / "state.safetensors", dict(tree_flatten(state)))
    loaded = mx.load(path)
    mx.eval(loaded)
    return tree_unflatten(loaded)


@pytest.mark.parametrize("name", EUCLIDEAN)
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


def first(optimizer):
    return optimizer.state["layers"][0]["weight"]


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


def test_a_compiled_function_takes_the_state_as_an_argument_again_and_again():
    x, optimizer = {"w": mx.ones(2)}, optim.SGD(1.0, 0.5)
    optimizer.init(x)

    @mx.compile
    def step(parameters, state):
        optimizer.state = state
        return optimizer.apply_gradients({"w": mx.ones(2)}, parameters), optimizer.state

    start = optimizer.state
    step(x, start)
    parameters, optimizer.state = step(*step(x, start))
    assert optimizer.apply_gradients(x, parameters)["w"][0] == -3.25
    aside, optimizer.state = optimizer.state, {}
    with pytest.raises(optim.RecordError, match="was set aside"):
        step(x, aside)


def test_a_compiled_step_can_take_itself_back():
    model, optimizer = module(w=mx.zeros(2)), optim.SGD(1.0, 0.5)
    optimizer.init(model)

    def step(is_good):
        before = tree_map(lambda a: a, optimizer.state)
        optimizer.apply_gradients(ones_for(model), model)
        optimizer.state.update(
            tree_map(lambda a, b: mx.where(is_good, a, b), optimizer.state, before)
        )

    step = mx.compile(step, optimizer.state, optimizer.state)
    for is_good in (True, False, True, False):
        step(mx.array(is_good))
    assert (optimizer.step, optimizer.state["w"]["v"][0]) == (2, 1.5)


def test_a_step_on_the_flattened_state_can_be_exported(tmp_path):
    model, optimizer, expected = network(), optim.Adam(0.1), network()
    optimizer.init(model.parameters())
    paths, arrays = zip(*tree_flatten([model.parameters(), optimizer.state]), strict=True)

    def step(*arrays):
        parameters, optimizer.state = tree_unflatten(list(zip(paths, arrays, strict=True)))
        parameters = optimizer.apply_gradients(parameters, parameters)
        return [array for _, array in tree_flatten([parameters, optimizer.state])]

    with on("graph"):
        mx.export_function(path := str(tmp_path / "step.mlxfn"), step, *arrays)
    plain = optim.Adam(0.1)
    for _ in range(3):
        arrays = mx.import_function(path)(*arrays)
        plain.update(expected, expected.parameters())
    assert_alike(dict(zip(paths, arrays, strict=True)), [expected.parameters(), plain.state])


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


def test_a_compiled_step_follows_own_entries_that_come_back_in_another_order():
    model, optimizer = module(w=mx.ones(2)), optim.SGD(0.5)
    optimizer.state["stats"] = {"seen": mx.array(0), "best": mx.array(100)}
    optimizer.state.setdefault("averages", {})["loss"] = 2.5
    optimizer.state["sum"] = mx.array(1.0)

    def gradients(model):
        optimizer.state["stats"]["seen"] += 1
        return ones_for(model)

    step, _ = stepper(optimizer, model, True, gradients)
    step(), step()
    optimizer.state = tree_unflatten(sorted(tree_flatten(optimizer.state)))
    step()
    own = [optimizer.state[key] for key in ("stats", "averages", "sum")]
    assert own == [{"seen": 3, "best": 100}, {"loss": 2.5}, 1]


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


def test_handing_the_state_through_a_function_traces_once_and_keeps_a_captured_step():
    model, optimizer, runs = module(w=mx.zeros(2)), optim.SGD(1.0, 0.5), []
    captured, _ = stepper(optimizer, model, compiled=True)
    captured()

    @mx.compile
    def step(state):
        runs.append(1)
        optimizer.state = state
        optimizer.apply_gradients({"w": mx.ones(2)}, {"w": mx.ones(2)})
        return optimizer.state

    for _ in range(6):
        optimizer.state = step(optimizer.state)
    captured()
    assert optimizer.step == 8 and len(runs) <= 2


def test_a_compiled_step_follows_new_parts_and_filters_of_a_multi_optimizer():
    model = module(a=mx.zeros(2), b=mx.zeros(2))
    multi = optim.MultiOptimizer([optim.SGD(1.0), optim.SGD(10.0)], [lambda path, _: path == "a"])
    step, _ = stepper(multi, model, compiled=True)
    step(), step()
    multi.optimizers = [optim.SGD(100.0), optim.SGD(1000.0)]
    step(), step()
    multi.filters = [lambda path, _: path == "b"]
    step()
    assert (model.a[0], model.b[0]) == (-1202, -2120)


def test_a_compiled_step_follows_the_reordered_state_of_a_part_from_mlx():
    def run(compiled):
        model, multi = network(), optim.MultiOptimizer([mlx.optimizers.Adam(0.1)])
        step, _ = stepper(multi, model, compiled)
        step(), step()
        multi.state = tree_unflatten(tree_flatten(multi.state)[::-1])
        step()
        return model.parameters()

    assert_alike(run(True), run(False))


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
