"""The state as an argument, a result or a captured input of a compiled function."""

import mlx.core as mx
import mlx.optimizers
import pytest
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_backend as optim
from tests.mlx_backend.helpers import module, network, on, ones_for, stepper
from tests.mlx_backend.states import assert_alike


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
