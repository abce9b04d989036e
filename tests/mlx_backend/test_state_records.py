import mlx.core as mx
import mlx.optimizers
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import mlx_backend as optim
import refopt
from refopt.records import cbor
from tests.mlx_backend.helpers import module, on, snapshot, stepper
from tests.support import same_bits

KINDS = {
    "plain": (lambda: optim.RMSprop(0.1, momentum=0.5, max_grad_norm=9.0), mx.float32),
    "residual": (lambda: optim.Adam(0.01, state_dtype="bfloat16"), mx.bfloat16),
    "int8": (lambda: optim.Adam(0.01, state_dtype="int8"), mx.float16),
    "factored": (lambda: optim.Adafactor(), mx.float32),
    "stateless": (lambda: optim.SGD(0.1), mx.float32),
    "float64": (lambda: optim.Lion(0.1), mx.float64),
    "complex": (lambda: optim.Adam(0.1), mx.complex64),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def as_graphs(unfused):
    with on("graph"):
        yield


def own_values(model):
    return model.trainable_parameters()


def started(kind="plain", steps=2):
    """An optimizer and its model, in which `w` has sat out the first step."""
    build, dtype = KINDS[kind]
    mx.random.seed(0)
    w, b = (mx.random.normal(shape).astype(dtype) for shape in [(7, 10), (3,)])
    optimizer, model = build(), module(w=w, layers=[module(b=b)])
    optimizer.init(model)
    for step in range(steps):
        optimizer.update(model, own_values(model) | ({} if step else {"w": {}}))
    return optimizer, model


def through_the_reference(item):
    return cbor.decode(cbor.encode(refopt.from_item(item).copy().into_item()))


@every_kind
def test_the_whole_state_goes_through_the_reference_bit_for_bit(kind):
    (optimizer, model), (resumed, twin) = started(kind), started(kind, steps=0)
    item = optimizer.state.into_item()
    assert same_bits(item, optimizer.checkpoint().state)
    resumed.state = resumed.state.from_item(through_the_reference(item))
    assert same_bits(resumed.state, item)
    twin.update(model.parameters())
    optimizer.update(model, own_values(model)), resumed.update(twin, own_values(twin))
    assert same_bits(resumed.checkpoint(twin), optimizer.checkpoint(model))


@every_kind
def test_one_parameters_state_goes_through_the_reference_bit_for_bit(kind):
    (optimizer, _), (other, _) = started(kind, steps=3), started(kind, steps=1)
    item, before = optimizer.state["w"].into_item(), other.checkpoint().state
    assert item["step"] == 2 and same_bits(item, optimizer.checkpoint().state.parameters["w"])
    held = dict(other.state["w"])
    other.state["w"].from_item(through_the_reference(item))
    assert same_bits(other.state["w"], item) and other.step == 1
    assert same_bits(other.state["layers"][0]["b"], before.parameters["layers.0.b"])
    for name in held.keys() - {"missed_steps"}:
        assert mx.array_equal(other.state["w"][name], optimizer.state["w"][name])


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
def test_a_state_of_the_reference_goes_through_the_backend_bit_for_bit(state_dtype):
    optimizer = optim.Adam(0.01, state_dtype=state_dtype)
    x = {"w": mx.linspace(-1, 2, 70).astype(mx.bfloat16)}
    _, state = optimizer.settings.step(snapshot(x), snapshot(x), refopt.OptimizerState())
    assert state.parameters["w"].residual.any()
    optimizer.init(x)
    assert same_bits(
        optimizer.state["w"].from_item(state.parameters["w"].into_item()), state.parameters["w"]
    )
    assert same_bits(optimizer.state.from_item(state.into_item()), state)


@pytest.mark.parametrize("whole", [False, True])
def test_an_item_reaches_a_compiled_step(whole):
    mx.enable_compile()
    model, optimizer = module(a=mx.zeros(1), b=mx.zeros(1)), optim.SGD(1.0, momentum=0.5)
    step, _ = stepper(optimizer, model, compiled=True)
    step()
    item = (optimizer.state if whole else optimizer.state["a"]).into_item()
    step(), step()
    (optimizer.state if whole else optimizer.state["a"]).from_item(item)
    step()
    assert [optimizer.state[k]["v"].item() for k in "ab"] == [1.5, 1.5 if whole else 1.875]
    assert optimizer.state["a"].recorded().step == 2


def test_precision_and_files(tmp_path):
    optimizer, _ = started()
    assert optimizer.state["w"].into_item("half")["square_avg"].dtype.name == "bfloat16"
    refopt.save(tmp_path / "state", optimizer.state)
    assert same_bits(refopt.load(tmp_path / "state"), optimizer.checkpoint().state)


def test_an_item_leaves_the_settings_and_the_users_entries():
    optimizer, _ = started()
    item = optimizer.state.into_item()
    optimizer.learning_rate, optimizer.state["tokens"] = 0.5, mx.array(7)
    optimizer.state.from_item(item)
    assert optimizer.learning_rate == 0.5 and optimizer.state["tokens"] == 7


def test_items_and_copies_share_nothing_with_the_optimizer():
    optimizer, model = started()
    optimizer.state["seen"] = [mx.array([1])]
    before = snapshot(optimizer.state)
    whole, one, item = (
        optimizer.state.copy(),
        optimizer.state["w"].copy(),
        optimizer.state.into_item(),
    )
    layers = optimizer.state["layers"].copy()
    assert (type(whole), type(whole["w"]), type(layers[0])) == (dict, dict, dict)
    for _, array in tree_flatten([whole, one, layers]):
        array += 1
    optimizer.state.from_item(item)
    item["parameters"]["w"]["square_avg"][:] = 9
    optimizer.state["w"].into_item()["velocity"][:] = 9
    assert same_bits(snapshot(optimizer.state), before)
    kept = optimizer.state.copy()
    optimizer.state["w"]["v"][0] = 9.0
    optimizer.update(model, own_values(model))
    assert same_bits(snapshot(kept), before)
    optimizer.state = kept
    assert same_bits(snapshot(optimizer.state), before)


def state_of(rule, shape):
    return rule.step(np.ones(shape), np.ones(shape), rule.init(np.ones(shape)))[1]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("w", state_of(refopt.Adam(), (7, 10)), "needs SGDState, got AdamState"),
        ("w", state_of(refopt.SGD(momentum=0.5), (7, 9)), "'w': the state holds"),
        ("w", state_of(refopt.SGD(momentum=0.5), (7, 10)), "keeps no velocity"),
        ("w", refopt.OptimizerState(), "not the state of one parameter"),
        (None, refopt.SGDState(), "not OptimizerState"),
        (None, refopt.OptimizerState(5, {"x": refopt.SGDState()}), "'x'.* call `init` first"),
        (None, refopt.OptimizerState(5, {"w": state_of(refopt.Lion(), 2)}), "'w': SGD needs"),
    ],
)
def test_an_item_that_does_not_fit_changes_nothing(key, value, message):
    optimizer, _ = started("stateless")
    before = optimizer.checkpoint()
    with pytest.raises(optim.RecordError, match=message):
        (optimizer.state[key] if key else optimizer.state).from_item(value.into_item())
    assert same_bits(optimizer.checkpoint(), before)


def test_only_the_live_state_of_a_parameter_or_of_all_has_an_item():
    optimizer, _ = started()
    with pytest.raises(optim.RecordError, match=r"no state for a parameter 'layers\.0'"):
        optimizer.state["layers"][0].into_item()
    saved, optimizer.state = optimizer.state, {}
    with pytest.raises(optim.RecordError, match="set aside"):
        saved.into_item()


def test_a_multi_optimizers_item_is_a_list_and_is_taken_whole():
    x = {"w": mx.ones((2, 2)), "b": mx.ones(2)}
    first, second, third = (
        optim.MultiOptimizer([optim.Adam(), last(0.1)], [optim.not_a_matrix])
        for last in (optim.Lion, optim.Lion, optim.Adam)
    )
    first.apply_gradients(x, x), second.init(x), third.init(x)
    item = first.state.into_item()
    assert same_bits(item, [saved.state for saved in first.checkpoint()])
    assert same_bits(second.state.from_item(item), item)
    for wrong, message in ((item, "needs AdamState"), (item[0], "states of 2 optimizers")):
        with pytest.raises(optim.RecordError, match=message):
            third.state.from_item(wrong)
    assert third.step == 0 and not third.state["states"][0]["b"]["m"].any()
    with pytest.raises(TypeError, match="every part"):
        optim.MultiOptimizer([mlx.optimizers.SGD(0.1)]).state.into_item()


def test_a_repr_shows_small_arrays_and_describes_large_ones():
    optimizer, x = optim.SGD(0.5, momentum=0.5), {"w": mx.ones((30, 30)), "b": [mx.ones(2)]}
    optimizer.apply_gradients(x, x)
    large = "<float32 array of shape (30, 30)>"
    assert repr(optimizer.state["w"]) == f"{{'v': {large}}}"
    assert repr(optimizer.state["b"]) == "[{'v': array([1, 1], dtype=float32)}]"
    recorded = f"SGDState(step=1, residual=None, velocity={large})"
    assert repr(optimizer.state["w"].recorded()) == recorded
    assert recorded in repr(optimizer.state.recorded()) and large in str(optimizer.state)
    narrow = repr(started("int8")[0].state["w"].recorded())
    assert "exp_avg=Blocks(codes=<int8 array of shape (7, 10)>" in narrow


def test_a_copy_in_the_reference_shares_nothing():
    state = started("int8")[0].state.recorded()
    twin, before = state.copy(), cbor.encode(state.into_item())
    assert same_bits(twin, state)
    own = twin.parameters.pop("w")
    own.exp_avg.codes[:], own.residual[:] = 1, 1
    assert cbor.encode(state.into_item()) == before


def step_of(pair, array):
    w, g = (array(np.linspace(*ends, 24, dtype="f")) for ends in ((1, 2), (-1, 1)))
    return [np.array(new) for new in pair.step_pair(w, w, g, -g, lr=0.1)]


@pytest.mark.parametrize("method", ["sgd", "adam", "diag_precond"])
@pytest.mark.parametrize("steps", [0, 2])
def test_the_pair_goes_between_the_packages_bit_for_bit(method, steps):
    packages = [(optim, mx.array), (refopt, np.array)]
    for (package, array), (other, _) in (packages, reversed(packages)):
        pair = package.TwiddleOptState(method, 24, 24, beta2=0.5, on_angles=True)
        for _ in range(steps):
            step_of(pair, array)
        item, twin = pair.into_item(), pair.copy()
        moved = other.TwiddleOptState.from_item(item)
        assert type(moved) is other.TwiddleOptState and type(twin) is type(pair)
        assert same_bits(moved.into_item(), item) and repr(moved) == repr(pair)
        expected = step_of(pair, array)
        assert same_bits(twin, item) and same_bits(step_of(twin, array), expected)


def test_a_pairs_copy_and_item_are_its_own():
    step_of(pair := optim.TwiddleOptState("adam", 24, 24), mx.array)
    before, twin = pair.into_item(), pair.copy()
    twin.state["encoder"]["m"][:] = 9.0
    pair.into_item()["encoder"]["exp_avg"][:] = 9
    assert same_bits(pair, before) and pair.encoder.exp_avg.max() < 1
    assert "TwiddleState(step=1, residual=None, exp_avg=<float32 array of shape (12,)>" in repr(
        pair
    )
    with pytest.raises(optim.RecordError, match="not TwiddleOptState"):
        optim.TwiddleOptState.from_item(refopt.SGDState().into_item())


def test_a_pair_obeys_a_method_that_is_set_before_its_first_step():
    pair, other = (optim.TwiddleOptState(method, 24, 24) for method in ("sgd", "adam"))
    pair.optimizer = "adam"
    assert same_bits(step_of(pair, mx.array), step_of(other, mx.array))


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "gauss_newton"}, {"method": "sgd"}, {"method": "sgd", "project": False}],
    ids=str,
)
def test_infinite_and_huge_twiddles_step_as_in_the_reference(settings):
    x = np.array([np.inf, 0.5, 0, -np.inf, np.inf, np.inf, 3e38, -3e38, 2e19, 1, 0.6, 0.8], "f")
    g, optimizer = np.linspace(1, 2, 12, dtype="f"), optim.Twiddle(0.1, grad_clip=1.0, **settings)
    expected, state = optimizer.settings.step(x, g, refopt.OptimizerState())
    got = np.array(optimizer.apply_gradients(*tree_map(mx.array, [g, x])))
    np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-6, equal_nan=False)
    assert (got[np.isinf(x)] == x[np.isinf(x)]).all()
    for name, moment in state.parameters[""].arrays().items():
        own = optimizer.state.recorded().parameters[""].arrays()[name]
        np.testing.assert_allclose(own, moment, rtol=1e-5, equal_nan=False)
