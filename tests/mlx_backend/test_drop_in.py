import copy
import inspect
import threading

import mlx.core as mx
import mlx.optimizers
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_backend as optim
from mlx_backend.contract.update import Update, implements
from mlx_backend.manifolds import spec_of
from mlx_backend.optimizers.signatures import Shared
from refopt.registry import rules
from tests.mlx_backend.helpers import module, network, ones_for, snapshot, stepper
from tests.support import IN_MLX_TOO, same_bits

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["plain", "compiled"])


def test_every_public_name_of_mlx_is_here():
    theirs = {
        name
        for name, value in vars(mlx.optimizers).items()
        if getattr(value, "__module__", "").startswith("mlx.optimizers")
    }
    assert len(theirs) > 15 and theirs <= set(optim.__all__)


@pytest.mark.parametrize("name", IN_MLX_TOO)
def test_mlx_arguments_keep_their_order_and_its_dialect_their_defaults(name):
    arguments = inspect.signature(getattr(mlx.optimizers, name)).parameters
    ours = getattr(optim, name)
    assert ours.SPEC.__match_args__ == tuple(arguments)
    optimizer = ours.like("mlx", 0.5)
    assert isinstance(optimizer, mlx.optimizers.Optimizer)
    for argument in list(arguments.values())[1:]:
        assert np.array_equal(getattr(optimizer, argument.name), argument.default)


@pytest.mark.parametrize("name", rules())
def test_a_signature_shows_every_setting_with_its_default(name):
    kind, shown = rules()[name], inspect.signature(getattr(optim, name)).parameters
    specified = dict(inspect.signature(kind).parameters)
    shared = Shared.__annotations__.keys()
    assert shown.keys() - {"shared"} | shared & specified.keys() == specified.keys()
    assert [n for n, p in shown.items() if p.kind is p.POSITIONAL_OR_KEYWORD] == [
        *kind.__match_args__
    ]
    for setting in shown.keys() - {"shared"}:
        assert spec_of(shown[setting].default) == specified[setting].default
        assert shown[setting].annotation is not inspect.Parameter.empty
    assert all(f"{setting}: " in getattr(optim, name).__doc__ for setting in shared)
    with pytest.raises(TypeError, match=f"{name}.* unexpected keyword argument 'lr'"):
        getattr(optim, name)(lr=0.1)


def test_the_base_class_and_a_second_implementation_are_refused():
    with pytest.raises(TypeError, match="use a subclass"):
        optim.RuleOptimizer(0.1)
    with pytest.raises(ValueError, match="implements SGD already"):
        implements(rules()["SGD"])(Update)


@both_ways
def test_a_rate_or_schedule_takes_effect_and_only_a_schedule_traces(compiled):
    model, optimizer = module(w=mx.zeros(2)), optim.SGD(1.0)
    optimizer.init(model)
    step, runs = stepper(optimizer, model, compiled)
    for rate in (1.0, 0, mx.array(0.5)):
        optimizer.learning_rate = rate
        step()
    step()
    assert model.w[0] == -2
    optimizer.learning_rate = optim.linear_schedule(0.0, 8.0, 8)
    step(), step()
    assert (model.w[0], optimizer.learning_rate.item(), optimizer.step) == (-11, 5, 6)
    optimizer.learning_rate = 1.0
    step()
    assert model.w[0] == -12 and len(runs) == (3 if compiled else 7)


def test_lazy_state_costs_one_more_trace_as_in_mlx():
    counts = []
    for library in (optim, mlx.optimizers):
        step, runs = stepper(library.AdamW(optim.cosine_decay(0.1, 9)), network(), compiled=True)
        for _ in range(5):
            step()
        counts.append(len(runs))
    assert counts == [2, 2]


@both_ways
def test_a_hyperparameter_can_be_set_between_steps(compiled):
    model, optimizer = module(w=mx.zeros(2)), optim.SGD(1.0, momentum=0.5)
    step, _ = stepper(optimizer, model, compiled)
    step(), step()
    optimizer.momentum = 0.25
    step()
    assert (model.w[0], optimizer.momentum) == (-3.875, 0.25)
    with pytest.raises(ValueError, match="momentum"):
        optimizer.momentum = -1


@both_ways
def test_freezing_and_unfreezing_keep_each_parameters_count(compiled):
    model, optimizer = network(), optim.Adam(0.01)
    start, (step, _) = snapshot(model.parameters()), stepper(optimizer, model, compiled)
    for frozen, steps in ((0, 50), (2, 1), (None, 2)):
        model.unfreeze()
        if frozen is not None:
            model.layers[frozen].freeze()
        if compiled:
            optimizer.init(model.trainable_parameters())
        for _ in range(steps):
            step()
    for layer, steps in ((0, 3), (2, 52), (3, 53)):
        np.testing.assert_allclose(
            start["layers"][layer]["bias"] - model.layers[layer].bias, 0.01 * steps, rtol=1e-4
        )
        assert optimizer.checkpoint().state.parameters[f"layers.{layer}.bias"].step == steps


@both_ways
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_odd_trees_and_edited_weights(compiled, dtype):
    model = module(
        step=mx.array(1.0, dtype),
        empty=mx.zeros((0, 3), dtype),
        a=mx.ones((2, 3), dtype),
        b=mx.ones((3, 2), dtype).T,
    )
    optimizer = optim.SGD(0.25, momentum=0.5)
    step, _ = stepper(
        optimizer,
        model,
        compiled,
        lambda m: tree_map(lambda x: mx.broadcast_to(1.0, x.shape), m.parameters()),
    )
    step(), step()
    model.a[0] = 4
    model.b = mx.zeros((2, 3), dtype)
    step()
    assert model.a.tolist() == [[3.5625] * 3, [-0.0625] * 3] and model.b[0, 0] == -0.4375
    assert (model.step.shape, model.step, model.empty.shape, model.a.dtype) == (
        (),
        -0.0625,
        (0, 3),
        dtype,
    )


def test_a_model_without_parameters_and_a_change_of_dtype():
    optimizer, model = optim.Adam(0.25, max_grad_norm=9.0), module(w=mx.ones(2))
    assert optimizer.apply_gradients({"relu": {}}, {"relu": {}}) == {"relu": {}}
    for dtype in (mx.float32, mx.bfloat16, mx.float32):
        model.set_dtype(dtype)
        optimizer.update(model, {"w": mx.ones(2)})
        assert model.w.dtype == dtype
    assert model.w[0].item() == pytest.approx(0.25, abs=1e-5)


@both_ways
@pytest.mark.parametrize("source", [optim, mlx.optimizers], ids=["ours", "mlx"])
def test_state_survives_safetensors_and_assignment(tmp_path, compiled, source):
    model, first = network(), source.AdamW(0.1, bias_correction=True)
    for size in (1, -3):
        first.update(model, tree_map(lambda g: size * g, ones_for(model)))
    mx.save_safetensors(path := tmp_path / "state.safetensors", dict(tree_flatten(first.state)))
    resumed, second = network(1), optim.AdamW(9.0, bias_correction=True)
    step, _ = stepper(second, resumed, compiled)
    step(), step()
    resumed.update(model.parameters())
    second.state = tree_unflatten(list(mx.load(path).items())[::-1])
    step()
    first.update(model, ones_for(model))
    np.testing.assert_allclose(resumed.layers[0].weight, model.layers[0].weight, atol=1e-5)
    with pytest.raises(optim.RecordError, match="needs"):
        optim.Lion().state = tree_unflatten(list(mx.load(path).items()))


@pytest.mark.parametrize("name", ["SGD", "AdaDelta", "Adamax", "Adafactor"])
def test_state_goes_back_to_mlx(name):
    settings = {"SGD": {"momentum": 0.5}, "Adafactor": {"beta_1": 0.5}}.get(name, {})
    model, ours, theirs = (
        network(),
        getattr(optim, name).like("mlx", 0.1, **settings),
        getattr(mlx.optimizers, name)(0.7, **settings),
    )
    ours.update(model, model.parameters())
    theirs.state = ours.mlx_state()
    results = [o.apply_gradients(ones_for(model), model) for o in (ours, theirs)]
    np.testing.assert_allclose(*(r["layers"][0]["weight"] for r in results), atol=1e-6)


def test_groups_keep_their_ratios_through_a_rate_of_zero():
    groups = [
        optim.Group("*.2.*", lr_scale=0.5),
        optim.Group(optim.not_a_matrix, optim.Adam, lr_scale=0.25),
    ]
    model, optimizer = network(), optim.SGD(1.0, groups=groups)
    start = snapshot(model.parameters())["layers"]
    for rate in (0.0, 2.0):
        optimizer.learning_rate = rate
        optimizer.update(model, ones_for(model))
    moved = [
        (start[i][k] - model.layers[i][k]).mean()
        for i, k in ((0, "weight"), (2, "bias"), (0, "bias"))
    ]
    assert moved == pytest.approx([2, 1, 0.5])


@both_ways
def test_multi_optimizer(tmp_path, compiled):
    def build():
        return optim.MultiOptimizer(
            [optim.SGD(1.0), optim.SGD(0.25, 0.5)], [lambda path, _: "layers.0" in path]
        )

    model, multi = network(), build()
    start, (step, _) = snapshot(model.parameters())["layers"], stepper(multi, model, compiled)
    multi.learning_rate = 0
    multi.learning_rate = 2.0
    step()
    multi.save(tmp_path / "run", model)
    resumed, second = network(1), build()
    with pytest.warns(match="learning_rate"):
        second.load(tmp_path / "run", resumed)
    step(), second.update(resumed, ones_for(resumed))
    assert [(start[i]["bias"] - model.layers[i].bias).mean() for i in (0, 2)] == pytest.approx(
        [4, 1.25]
    )
    assert multi.step == 2 and same_bits(
        snapshot(model.parameters()), snapshot(resumed.parameters())
    )
    bad = ones_for(model)
    bad["layers"][3]["bias"] = mx.ones(9)
    with pytest.raises(ValueError, match=r"layers\.3\.bias"):
        multi.update(model, bad)
    assert multi.step == 2


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("gradient", "parameter", "error", "words"),
    [
        (mx.ones(1), mx.ones(3), ValueError, "'layer.b': the gradient has shape"),
        (mx.ones(3), None, ValueError, "gradient for 'layer.b', but no such parameter"),
        (mx.ones(3), mx.arange(3), TypeError, "'layer.b': the parameter has dtype int32"),
        (mx.arange(3), mx.ones(3), TypeError, "'layer.b': the gradient has dtype int32"),
        (np.ones(3), mx.ones(3), TypeError, "'layer.b': the gradient must be an mx.array"),
        (mx.ones(3), np.ones(3), TypeError, "'layer.b': the parameter must be an mx.array"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(warm, gradient, parameter, error, words):
    optimizer, good = optim.Adam(), {"a": mx.ones(3), "layer": {"b": mx.ones(3)}}
    if warm:
        optimizer.apply_gradients(good, good)
    before = snapshot(optimizer.state)
    with pytest.raises(error, match=words):
        optimizer.apply_gradients(
            good | {"layer": {"b": gradient}}, good | {"layer": {"b": parameter}}
        )
    assert same_bits(snapshot(optimizer.state), before)
    assert optimizer.apply_gradients(good, good)["a"][0] < 1


def test_bad_construction_is_named():
    with pytest.raises(ValueError, match=r"betas\[0\]"):
        optim.Adam(0.1, [1.0, 0.9])
    with pytest.raises(ValueError, match="choose one"):
        optim.Adam(max_grad_norm=1, max_grad_value=1)
    with pytest.raises(ValueError, match="matches no parameter"):
        optim.Adam(groups=[optim.Group("nothing")]).init(network())
    with pytest.raises(TypeError, match="never calls"):
        type("Mine", (optim.Adam,), {"apply_single": None})


def test_streams_threads_and_copies_change_no_value():
    parameters = {str(i): mx.random.normal((300, 300)) for i in range(4)}
    optimizer = optim.AdamW(0.1, max_grad_norm=1.0)
    mx.eval(optimizer.apply_gradients(parameters, parameters), optimizer.state, parameters)
    copies, results = [copy.deepcopy(optimizer) for _ in range(2)], []

    def step(optimizer):
        results.append(snapshot(optimizer.apply_gradients(parameters, parameters)))

    step(optimizer), step(copies[0].to_device(mx.new_stream(mx.default_device())))
    (thread := threading.Thread(target=step, args=[copies[1]])).start()
    thread.join()
    assert same_bits(results[0], results[1]) and same_bits(results[0], results[2])


def pair():
    return {"w": mx.ones((2, 2)), "b": mx.ones(2)}


def test_multi_optimizer_keeps_the_ratios_that_its_parts_have_now():
    parts = [optim.SGD(0.0), optim.SGD(0.0)]
    multi = optim.MultiOptimizer(parts, [optim.not_a_matrix])
    multi.learning_rate = 0.5
    parts[1].learning_rate = 0.125
    multi.learning_rate *= 0.5
    assert [part.learning_rate for part in parts] == [0.25, 0.0625]
    sparse = pair() | {"w": optim.RowGradient(mx.array([0]), mx.ones((1, 2)))}
    assert multi.apply_gradients(sparse, pair())["w"][:, 0].tolist() == [0.9375, 1]


def test_multi_optimizer_takes_a_state_whole_or_not_at_all():
    first, second = (
        optim.MultiOptimizer([optim.Adam(), last()], [optim.not_a_matrix])
        for last in (optim.Lion, optim.Adam)
    )
    first.apply_gradients(pair(), pair())
    with pytest.raises(optim.RecordError):
        second.state = first.state
    assert second.step == 0


def test_an_assigned_state_joins_the_receivers_groups_and_can_be_a_reset():
    source, receiver = (
        optim.SGD(1.0, 0.5),
        optim.SGD(1.0, 0.5, groups=[optim.Group("b", lr_scale=0)]),
    )
    source.apply_gradients(pair(), pair())
    receiver.state = source.state
    assert [x.max() for x in receiver.apply_gradients(pair(), pair()).values()] == [-0.5, 1]
    receiver.state = {"step": mx.array(0), "learning_rate": mx.array(0.5)}
    assert receiver.apply_gradients(pair(), pair())["w"].max() == 0.5


def test_state_can_be_an_argument_of_a_compiled_step():
    optimizer = optim.SGD(1.0, 0.5)

    @mx.compile
    def step(parameters, state):
        optimizer.state = state
        return optimizer.apply_gradients(pair(), parameters), optimizer.state

    run = pair(), tree_map(lambda a: a, optimizer.state)
    for _ in range(3):
        run = step(*run)
    assert run[0]["b"][0] == -3.25


def test_a_resized_parameter_needs_init_and_a_frozen_group_is_no_typo():
    model, optimizer = network(), optim.Adam(0.1, groups=[optim.Group("layers.0.*")])
    model.layers[0].freeze()
    optimizer.init(model.trainable_parameters())
    optimizer.update(model, ones_for(model))
    model.layers[3].bias = mx.zeros(5)
    with pytest.raises(ValueError, match="`init` starts it afresh"):
        optimizer.update(model, ones_for(model))
    optimizer.init(model)
    optimizer.update(model, ones_for(model))
    assert model.layers[3].bias.tolist() == pytest.approx([-0.1] * 5)
