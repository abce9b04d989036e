import copy

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_backend as optim
from tests.mlx_backend.helpers import DEVICES, network, on, ones_for, snapshot


def micro_batch(model, number):
    x = mx.random.normal((3, 4), key=mx.random.key(number))
    return nn.value_and_grad(model, lambda: model(x).square().mean())()[1]


def loop(model, optimizer, compiled):
    def step(gradients, is_last):
        optimizer.accumulate(gradients)
        if is_last:
            optimizer.update(model, optimizer.pop_accumulated())

    state = [model.state, optimizer.state]
    step = mx.compile(step, inputs=state, outputs=state) if compiled else step

    def run(numbers):
        for number in numbers:
            step(micro_batch(model, number), number % 3 == 2)
            mx.eval(state)

    return run


@pytest.mark.parametrize("device", DEVICES)
def test_512_micro_batches_in_bfloat16_lose_nothing(device):
    count = 512 if device == "cpu" else 16
    gs = mx.random.uniform(0.5, 1.5, (count, 300)).astype(mx.bfloat16)
    with on(device):
        optimizer = optim.SGD(1.0)
        for g in gs:
            optimizer.accumulate({"w": g, "short": [g[:3]], "empty": g[:0]})
            mx.eval(optimizer.state)
        mean = optimizer.pop_accumulated()
    exact = np.array(gs.astype(mx.float32), float).mean(0)
    assert mean["w"].dtype == mx.float32 and mean["empty"].shape == (0,)
    np.testing.assert_allclose(mean["w"], exact, rtol=2e-6)
    np.testing.assert_allclose(mean["short"][0], exact[:3], rtol=2e-6)


@given(st.lists(st.tuples(st.floats(-9, 9), st.integers(0, 500)), min_size=1, max_size=9))
def test_the_mean_is_weighted_and_a_weight_of_zero_hides_a_nan(batches):
    optimizer = optim.SGD(1.0)
    optimizer.accumulate([mx.full((2,), mx.nan)])
    optimizer.pop_accumulated()
    for i, (value, weight) in enumerate(batches):
        g = mx.full((2,), value if weight else mx.nan)
        optimizer.accumulate([g], mx.array(weight) if i % 2 else weight)
    total = sum(weight for _, weight in batches)
    expected = sum(value * weight for value, weight in batches) / max(total, 1)
    np.testing.assert_allclose(optimizer.pop_accumulated()[0], expected, atol=1e-5)


def test_large_complex_and_float64_gradients_in_a_tuple(unfused):
    optimizer = optim.SGD(1.0)
    with mx.stream(mx.cpu):
        for k in (1, 3):
            fine = mx.array([k], mx.float64) + mx.array(1e-12, mx.float64)
            optimizer.accumulate((mx.full((300_000,), k, mx.float16), mx.array([k * 1j]), fine))
        large, imaginary, double = optimizer.pop_accumulated()
        assert (large == 2).all() and imaginary.item() == 2j
        assert double.item() == pytest.approx(2 + 1e-12, abs=1e-15)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("device", ["cpu", "metal"])
def test_a_loop_takes_the_steps_of_the_mean_gradient(device, compiled):
    model, expected, plain = network(), network(), optim.SGD(0.1, momentum=0.5)
    with on(device):
        loop(model, optim.SGD(0.1, momentum=0.5), compiled)(range(12))
    for first in range(0, 12, 3):
        gs = [micro_batch(expected, number) for number in range(first, first + 3)]
        plain.update(expected, tree_map(lambda *own: sum(own) / 3, *gs))
    tree_map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6),
        model.parameters(),
        expected.parameters(),
    )


def through_file(old, old_model, new, new_model, path):
    old.save(path, old_model)
    new.load(path, new_model)


def through_safetensors(old, old_model, new, new_model, path, nest=tree_unflatten):
    mx.save_safetensors(f"{path}.safetensors", dict(tree_flatten(old.state)))
    new.state = nest(mx.load(f"{path}.safetensors"))
    new_model.update(old_model.parameters())


def through_flat_keys(*arguments):
    through_safetensors(*arguments, nest=dict)


@pytest.mark.parametrize("stop", [3, 4, 5])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("move", [through_file, through_safetensors, through_flat_keys])
def test_a_run_resumes_between_two_micro_batches(move, compiled, stop, tmp_path):
    runs = [(optim.SGD(0.1, momentum=0.5), network(seed)) for seed in (0, 0, 1)]
    whole, first, second = (loop(model, optimizer, compiled) for optimizer, model in runs)
    whole(range(9))
    first(range(stop))
    move(*runs[1], *runs[2], tmp_path / "run")
    second(range(stop, 9))
    np.testing.assert_equal(snapshot(runs[2][1].parameters()), snapshot(runs[0][1].parameters()))


def test_a_checkpoint_after_a_step_holds_no_spent_gradients():
    model, optimizer = network(), optim.SGD(0.1)
    loop(model, optimizer, False)(range(3))
    assert optimizer.checkpoint(model).own_state == {}


def test_a_parameter_without_a_gradient_counts_as_zero_and_only_in_its_step():
    optimizer, one = optim.SGD(1.0), mx.ones(2)
    optimizer.accumulate({"a": one, "heads": [one, {}]})
    optimizer.accumulate({"a": 3 * one, "heads": [{}, one]})
    optimizer.accumulate({"a": 2 * one}, 2)
    expected = {"a": [2, 2], "heads": [[0.25, 0.25]] * 2}
    np.testing.assert_equal(snapshot(optimizer.pop_accumulated()), expected)
    optimizer.accumulate({"a": one})
    assert list(optimizer.pop_accumulated()) == ["a"]


def test_freezing_under_a_compiled_loop_needs_init(unfused):
    mx.enable_compile()
    model, optimizer = network(), optim.SGD(0.1, momentum=0.5)
    run = loop(model, optimizer, True)
    run(range(6))
    model.layers[0].freeze()
    optimizer.init(model)
    frozen, last = snapshot([model.layers[0].weight, model.layers[3].weight])
    run(range(6))
    assert (model.layers[0].weight == frozen).all() and (model.layers[3].weight != last).any()
    model.layers[2].freeze()
    with pytest.raises(ValueError, match="call `init`"):
        run(range(1))


def test_a_compiled_pop_never_gives_the_same_mean_twice():
    optimizer = optim.SGD(1.0)
    pop = mx.compile(optimizer.pop_accumulated, optimizer.state, optimizer.state)
    optimizer.accumulate([mx.ones(1)])
    assert [pop()[0].item(), pop()[0].item()] == [1, 0]


def test_one_bad_micro_batch_costs_one_step():
    model, optimizer = network(), optim.SGD(0.1, skip_nonfinite=True)
    for factor in (mx.inf, 1):
        optimizer.accumulate(tree_map(lambda g: g * factor, ones_for(model)))
        optimizer.accumulate(ones_for(model))
        optimizer.update(model, optimizer.pop_accumulated())
    assert (optimizer.step, optimizer.skipped_steps) == (1, 1)


def test_a_multi_optimizer_a_copy_and_a_transaction():
    part = optim.SGD(1.0)
    optimizer = optim.MultiOptimizer([mlx.optimizers.SGD(1.0), part], [lambda *_: False])
    optimizer.accumulate([mx.ones(1)])
    twin = copy.deepcopy(part)
    with pytest.raises(KeyError), part.transaction():
        optimizer.accumulate([mx.full((1,), 9.0)])
        raise KeyError
    optimizer.accumulate([mx.full((1,), 3.0)])
    assert optimizer.pop_accumulated()[0] == 2 and twin.pop_accumulated()[0] == 1


@pytest.mark.parametrize(
    ("gradients", "weight", "message"),
    [
        ({"w": mx.ones(3)}, 1, r"'w': this gradient is .* shape \(3,\)"),
        ({"w": np.ones(2)}, 1, "must be an mx.array"),
        ({"w": optim.RowGradient(mx.array([0]), mx.ones(1))}, 1, "join those with"),
        ({}, 1, "no gradients"),
        ({"w": mx.ones(2)}, -1, "weight must lie"),
        ({"w": mx.ones(2)}, mx.ones(2), "one number"),
    ],
)
def test_a_bad_micro_batch_changes_nothing(gradients, weight, message):
    optimizer = optim.SGD(1.0)
    optimizer.accumulate({"w": mx.full((2,), 5.0)})
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.accumulate(gradients, weight)
    assert optimizer.pop_accumulated()["w"].tolist() == [5, 5]
    with pytest.raises(RuntimeError, match="nothing has been accumulated"):
        optimizer.pop_accumulated()
