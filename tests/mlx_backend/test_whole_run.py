"""A checkpoint holds all that a run needs, and neither `save` nor `load` loses any of it."""

import collections
import json
import random
import warnings

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from mlx_backend.kernels.dtypes import to_numpy
from refopt.checkpoint import Slot
from refopt.trees import flatten
from tests.mlx_backend.helpers import module, network, ones_for, snapshot, stepper
from tests.support import command, same_bits

pytestmark = pytest.mark.filterwarnings("error")


def single(**settings):
    return optim.Adam(0.1, **settings)


def multi(**settings):
    parts = [optim.SGD(0.1, 0.9, **settings), optim.Adam(0.1, **settings)]
    return optim.MultiOptimizer(parts, [lambda path, _: path.endswith("bias")])


either = pytest.mark.parametrize("build", [single, multi])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.cbor"


def trained(optimizer, model):
    optimizer.update(model, ones_for(model))
    return optimizer, model


def weights(model):
    return snapshot(model.parameters())


def steps(optimizer):
    run = optimizer.checkpoint()
    run = run if isinstance(run, list) else [run]
    return {path: state.step for saved in run for path, state in saved.state.parameters.items()}


def described(value):
    """Equal only for values of the same types, order and bits."""
    if isinstance(value, dict):
        return dict, [(described(key), described(entry)) for key, entry in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [described(entry) for entry in value]
    if isinstance(value, mx.array | np.ndarray):
        array = to_numpy(value) if isinstance(value, mx.array) else value
        return type(value), array.dtype, array.shape, array.tobytes()
    return type(value), repr(value)


def awkward_values():
    return {
        "epoch": 3,
        "best": [float("nan"), -0.0, 0.1, None, True, "é"],
        "schedule": {"type": "cosine"},
        "impostors": [{"type": "Wrapped", "kind": "tuple", "content": []}, {"type": "empty"}],
        "by_number": {2: "b", 1: "a", (0, None): {}, b"k": ()},
        "python": random.Random(0).getstate(),
        "numpy": np.random.default_rng(0).bit_generator.state,
        "legacy": np.random.RandomState(0).get_state(),
        "edges": [2**64 - 1, 2**64, -(2**64), -(2**64) - 1],
        "bytes": [b"", b"\0\xff"],
        "scalars": [np.float64(0.1), np.int8(3), np.bool_(True), np.array(0.5)],
        "arrays": [np.arange(6).reshape(2, 3).T, np.zeros((0, 2))],
        "mlx": [
            mx.array(1.5, mx.bfloat16),
            mx.array([2**40], mx.int64),
            mx.array([1j]),
            mx.array([True]),
            mx.array(np.array([0.1]), mx.float64),
            mx.zeros((0,)),
        ],
    }


@either
def test_extra_comes_back_as_it_was_given(path, build):
    optimizer, model = trained(build(), network())
    optimizer.save(path, model, "half", extra=awkward_values())
    loaded = build().load(path, model)
    assert described(loaded) == described(awkward_values())
    assert loaded["arrays"][0].flags.writeable
    restored = build().restore(optimizer.checkpoint(extra=awkward_values()))
    assert described(restored) == described(awkward_values())
    optimizer.save(path)
    assert build().load(path) == {}


def test_the_reference_and_inspect_read_the_extra(path, capsys):
    single().save(path, extra={"epoch": 3, "at": (1, 2), "loss": mx.array([0.5])})
    refopt.save(path, run := refopt.load(path))
    assert (run.extra["at"], single().load(path)["loss"].tolist()) == ((1, 2), [0.5])
    shown = json.loads(command(capsys, "inspect", path, "--json")[1])["extra"]
    assert (shown["epoch"], shown["at"], shown["loss"]["max"]) == (3, [1, 2], 0.5)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"seen": [{1, 2}]}, r"extra\['seen'\]\[0\] is of type set"),
        ({"a": collections.Counter()}, "Counter"),
        ({"a": Slot((), "float32")}, "Slot"),
        ({"a": np.array(["text"])}, "cannot hold an array of str"),
        ([3], "must be a plain dict"),
    ],
)
def test_an_extra_that_would_not_come_back_is_refused(path, extra, cause):
    with pytest.raises(TypeError, match=cause):
        single().save(path, extra=extra)
    assert list(path.parent.iterdir()) == []


def test_own_entries_of_the_state_are_saved_and_replaced(path):
    saved, loaded = single(), single()
    saved.state.update(tokens=mx.array(7), phase="warm")
    saved.save(path)
    loaded.state["stale"] = 1
    loaded.load(path)
    assert (loaded.state["tokens"], loaded.state["phase"]) == (7, "warm")
    assert "stale" not in loaded.state
    loaded.restore(single().checkpoint())
    assert "tokens" not in loaded.state


@either
@pytest.mark.parametrize("compiled", [False, True])
def test_dropout_goes_on_bit_for_bit(path, build, compiled):
    mx.random.seed(0)
    model, optimizer = nn.Sequential(nn.Dropout(0.5), nn.Linear(32, 1)), build()
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state, mx.random.state]

    def step():
        optimizer.update(
            model, nn.value_and_grad(model, lambda: model(mx.ones((1, 32))).sum())()[1]
        )

    step = mx.compile(step, inputs=state, outputs=state) if compiled else step
    step(), step()
    optimizer.save(path, model)
    step(), step()
    expected = weights(model)
    optimizer.load(path, model)
    step(), step()
    assert same_bits(weights(model), expected)


def test_without_a_model_the_random_state_stays_and_weights_are_warned_of(path):
    single().save(path, network())
    mx.random.seed(5)
    with pytest.warns(match="weights, which were not loaded") as caught:
        single().load(path)
    assert mx.random.state[0].tolist() == [0, 5] and caught[0].filename == __file__


def adapted(seed):
    mx.random.seed(seed)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm(2), nn.Linear(2, 2), nn.Linear(2, 2))
    model.layers[0].freeze(), model.layers[1].freeze()
    return model


@either
def test_trainable_only_holds_all_that_training_has_changed(path, build):
    optimizer, model = trained(build(), adapted(0))
    model(mx.random.normal((4, 2)))
    model.layers[2].freeze()
    optimizer.save(path, model, trainable_only=True)
    base = flatten(weights(resumed := adapted(1)))
    (second := build()).load(path, resumed)
    changed = ["1.running_mean", "1.running_var", "2.weight", "2.bias", "3.weight", "3.bias"]
    saved = {f"layers.{name}": flatten(weights(model))[f"layers.{name}"] for name in changed}
    assert same_bits(weights(resumed), base | saved) and steps(second) == steps(optimizer)


def test_trainable_only_finds_the_modules_in_a_tree_and_needs_a_model():
    tree = {"nets": [adapted(0).freeze()], "scale": mx.ones(1)}
    saved = single().checkpoint(tree, trainable_only=True).parameters
    assert set(saved) == {"nets.0.layers.1.running_mean", "nets.0.layers.1.running_var", "scale"}
    with pytest.raises(ValueError, match="needs the model"):
        single().checkpoint(trainable_only=True)


@either
def test_a_file_that_would_leave_a_parameter_untrained_is_refused(path, build):
    optimizer, model = trained(build(), network())
    model.layers[0].freeze(keys="weight")
    refopt.save(path, optimizer.checkpoint(model.trainable_parameters()))
    with pytest.raises(optim.RecordError, match=r"has trained 'layers\.0\.weight'"):
        (second := build()).load(path, resumed := network(1))
    assert second.step == 0 and same_bits(weights(resumed), weights(network(1)))


@pytest.mark.parametrize("with_model", [False, True])
def test_a_parameter_that_joined_since_starts_afresh(path, with_model):
    optimizer, model = trained(single(), module(a=mx.ones(2)))
    optimizer.save(path, model if with_model else None)
    model.b = mx.ones(2)
    optimizer.update(model, {"a": mx.ones(2), "b": -mx.ones(2)})
    optimizer.load(path, model if with_model else None)
    assert model.b.tolist() == pytest.approx([1.1, 1.1])
    trained(optimizer, model)
    assert steps(optimizer) == {"a": 2, "b": 1} and model.b.tolist() == pytest.approx([1, 1])


@either
def test_a_compiled_step_starts_a_parameter_afresh_that_the_file_lacks(path, build):
    trained(build(), small := module(a=mx.ones(2)))[0].save(path, small)
    results = []
    for compiled in (False, True):
        optimizer, model = trained(build(), module(a=mx.ones(2), bias=mx.ones(2)))
        step, _ = stepper(optimizer, model, compiled)
        step()
        optimizer.load(path, model)
        step(), step()
        assert steps(optimizer) == {"a": 3, "bias": 2}
        results.append(model.a.tolist() + model.bias.tolist())
    assert results[1] == pytest.approx(results[0])


def test_only_a_model_can_lack_a_parameter_of_the_file(path):
    saved, model = trained(single(), module(a=mx.ones(2), b=mx.ones(2)))
    earlier, smaller = trained(single(), module(a=mx.ones(2)))
    saved.save(path, model)
    with pytest.raises(optim.RecordError, match="parameter 'b' that the model lacks"):
        earlier.load(path, smaller)
    assert steps(earlier) == {"a": 1}
    saved.save(path)
    earlier.load(path)
    assert steps(earlier) == {"a": 1, "b": 1}


@either
def test_loading_into_the_trainable_parameters_reaches_the_model(path, build):
    optimizer, model = trained(build(), adapted(0))
    optimizer.save(path, model.trainable_parameters())
    resumed = adapted(0)
    held, tree = resumed.layers[3].bias, resumed.trainable_parameters()
    build().load(path, tree)
    assert same_bits(weights(resumed), weights(model))
    assert tree["layers"][3]["bias"] is resumed.layers[3].bias
    assert held.tolist() == adapted(0).layers[3].bias.tolist()


def test_a_tree_whose_arrays_two_models_hold_is_refused(path):
    optimizer, model = trained(single(), network())
    optimizer.save(path, model)
    resumed = network(1)
    teacher = network(2).update(resumed.parameters())
    with pytest.raises(ValueError, match="Pass the Module itself"):
        (second := single()).load(path, resumed.trainable_parameters())
    assert second.step == 0 and same_bits(weights(teacher), weights(network(1)))
    vars(teacher)["cycle"] = teacher
    del teacher
    second.load(path, resumed.trainable_parameters())
    assert same_bits(weights(resumed), weights(model))


def test_keys_with_dots_and_modules_in_tuples_load(path):
    def heads(seed):
        return {"v1": network(seed), "v1.5": (network(seed + 1),), 7: [mx.array([seed])]}

    single().save(path, heads(0))
    single().load(path, loaded := heads(2))
    assert same_bits(*(snapshot(flatten(tree)) for tree in (loaded, heads(0))))
    single().save(path, (mx.ones(1),))
    with pytest.raises(ValueError, match="in a tuple"):
        single().load(path, (mx.zeros(1),))


def test_a_complex_parameter_has_the_state_of_a_pair_of_reals(path):
    optimizer, _ = trained(single(), module(z=mx.ones((3, 2))))
    optimizer.save(path, module(z=mx.array([1 + 2j, 3j, complex("inf")])))
    optimizer.save(path, module(z=mx.array([1 + 2j, 3j, 4])))
    (second := single()).load(path, model := module(z=mx.zeros(3, mx.complex64)))
    assert model.z.tolist() == [1 + 2j, 3j, 4]
    assert same_bits(second.checkpoint(), optimizer.checkpoint())


@either
@pytest.mark.parametrize(
    ("guard", "norm"),
    [
        ({"max_grad_norm": 2.0}, 2),
        ({"max_tensor_norm": 2.0}, 2),
        ({"max_grad_value": 2.0}, 4),
        ({"max_grad_norm": optim.linear_schedule(1.0, 5.0, 4)}, 2),
        ({"skip_nonfinite": True}, 20),
    ],
)
def test_loading_keeps_clipping_and_skipping_on(path, build, guard, norm):
    saved, model = build(), module(w=mx.zeros(4))
    saved.update(model, {"w": mx.zeros(4)})
    saved.save(path, model)
    (optimizer := build(**guard)).load(path, model)
    adam = getattr(optimizer, "optimizers", [optimizer])[-1]
    optimizer.update(model, {"w": mx.full(4, 10.0)})
    optimizer.update(model, {"w": mx.full(4, mx.nan)})
    moment = adam.checkpoint().state.parameters["w"].exp_avg
    assert np.linalg.norm(moment) == pytest.approx(0.1 * norm) and adam.skipped_steps == 1


@pytest.mark.parametrize(
    ("saved", "own", "expected", "warning"),
    [
        ({"eps": 0.5}, {"max_grad_norm": 1}, (1, None, True), "eps is 0.5.*max_grad_norm stays on"),
        ({"max_grad_norm": 2}, {"max_grad_norm": 1}, (2, None, True), "max_grad_norm is 2.0, not"),
        ({"max_grad_value": 2}, {"max_grad_norm": 1}, (1, None, True), "max_grad_value is dropped"),
        ({"max_grad_norm": 1, "skip_nonfinite": False}, {"max_grad_norm": 1}, (1, None, True), ""),
        ({}, {"max_grad_norm": 1, "skip_nonfinite": False}, (1, None, False), ""),
        ({"max_grad_value": 2}, {}, (None, 2, True), "max_grad_value is 2.0, not None"),
    ],
)
def test_whose_clipping_applies(path, saved, own, expected, warning):
    single(**saved).save(path)
    with pytest.warns(match=warning) if warning else warnings.catch_warnings(action="error"):
        (optimizer := single(**own)).load(path)
    clipping = optimizer.settings.clipping
    assert (clipping.max_grad_norm, clipping.max_grad_value, clipping.skips) == expected


@either
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_a_run_with_nan_moments_replaces_no_file(path, build, state_dtype):
    optimizer, model = trained(
        build(state_dtype=state_dtype), module(w=mx.ones(2), bias=mx.ones(2))
    )
    optimizer.save(path)
    good = path.read_bytes()
    optimizer.update(model, {"w": mx.array([1, mx.nan]), "bias": mx.ones(2)})
    with pytest.raises(ValueError, match="exp_avg of parameter 'w' has become NaN"):
        optimizer.save(path)
    assert path.read_bytes() == good
    optimizer.save(other := path.with_name("post-mortem"))
    (second := build(state_dtype=state_dtype)).load(other)
    assert second.step == 2


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
@pytest.mark.parametrize("nan", [mx.nan, -mx.nan])
def test_a_trained_weight_may_be_infinite_but_not_nan(path, dtype, nan):
    optimizer, model = trained(optim.SGD(0.1), module(w=mx.ones(2, dtype)))
    optimizer.save(path, model)
    model.w, model.unused = mx.array([mx.inf, -mx.inf], dtype), mx.array(mx.nan)
    optimizer.save(path, model)
    model.w = mx.array([1, nan], dtype)
    with pytest.raises(ValueError, match="value of parameter 'w'"):
        optimizer.save(path, model)
    assert refopt.load(path).parameters["w"].tolist() == [np.inf, -np.inf]


@either
def test_a_model_that_contradicts_its_state_is_not_saved(path, build):
    optimizer, model = trained(build(), module(w=mx.ones(2)))
    model.w = mx.ones(3)
    with pytest.raises(ValueError, match=r"'w' has shape \(3,\), but its state is for \(2,\)"):
        optimizer.save(path, model)
    assert not path.exists()
