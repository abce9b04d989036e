"""Any numeric hyperparameter may be a number, an array or a schedule, and none is in a kernel."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from mlx_backend.contract.numbers import places
from mlx_backend.contract.update import update_of
from mlx_backend.engine import graph_form, kernel_form
from refopt.registry import rules
from tests.mlx_backend.helpers import module, on, snapshot, stepper
from tests.support import same_bits, settings_for

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["plain", "compiled"])
# Those that other settings would otherwise leave without an effect.
NEEDS = {
    "ns_coefficients": {"ns_steps": 1},  # any more would overflow with these
    **{name: {"d0": 0.25, "d_coef": 16.0} for name in ("beta3", "growth_rate")},
    "damping": {"method": "gauss_newton"},
    "clip_threshold": {"relative_step": False},
}
# What is added to the schedule for each number of a pair, where the two must differ.
OFFSETS = {"etas": (0, 1), "step_sizes": (0, 1)}
NUMBERS = [
    (rule, name)
    for rule, kind in rules().items()
    for name in places(kind)
    if name in kind.__dataclass_fields__
    and name not in (*update_of(kind).FIXED, "lookahead", "ema")
    and not (name == "learning_rate" and kind.READS_RATE_ONCE)
] + [
    ("SGD", name)
    for name in ("max_grad_norm", "max_tensor_norm", "max_grad_value", "clip_eps", "ema")
]


@pytest.fixture
def traces():
    """Counts how often a step's arithmetic runs in Python, which is once for each trace."""
    counter = mock.Mock(side_effect=graph_form.stepped)
    with (
        mock.patch.object(graph_form, "stepped", counter),
        mock.patch.object(kernel_form, "stepped", counter),
    ):
        yield counter


def points(seed):
    return optim.Sphere().random((3, 4), key=mx.random.key(seed))


@pytest.mark.parametrize(("rule", "name"), NUMBERS)
@pytest.mark.slow
def test_every_number_follows_a_schedule_as_the_reference_would(rule, name):
    needs = {k: v for k, v in NEEDS.get(name, {}).items() if hasattr(rules()[rule], k)}
    settings = settings_for(rule) | needs
    settings |= {"max_grad_norm": 0.5} if name == "clip_eps" else {}
    count, sign = len(places(rules()[rule])[name]), -1 if name == "decay_rate" else 1

    def schedule(step, offset=name == "growth_rate"):
        return sign * (0.125 + 0.25 * step) + offset

    schedules = [partial(schedule, offset=offset) for offset in OFFSETS.get(name, [0] * count)]
    given = {"learning_rate": 0.25} | settings | {name: schedules if count > 1 else schedule}
    optimizer, x = getattr(optim, rule)(**given), points(0)
    expected, state, reference = np.array(x), refopt.OptimizerState(), optimizer.settings
    for step in range(3):
        value = tuple(own(step) for own in schedules) if count > 1 else schedule(step)
        part = "rule" if hasattr(reference.rule, name) else "clipping"
        reference = replace(reference, **{part: replace(getattr(reference, part), **{name: value})})
        expected, state = reference.step(expected, np.array(points(step + 1)), state)
        x = optimizer.apply_gradients(points(step + 1), x)
        assert np.array_equal(getattr(optimizer, name), value)
    np.testing.assert_allclose(x, expected, atol=2e-5)
    evaluated = reference.evaluation_parameters(expected, state)
    np.testing.assert_allclose(optimizer.evaluation_parameters(x), evaluated, atol=2e-5)
    assert optimizer.checkpoint().optimizer == reference


@both_ways
@pytest.mark.parametrize("device", ["cpu", "graph", "metal"])
def test_changing_numbers_takes_effect_and_traces_nothing(device, compiled, traces):
    def change(optimizer, i, convert):
        optimizer.momentum, optimizer.max_grad_norm = convert(i / 8), convert(64.0 / i)
        optimizer.weight_decay, optimizer.learning_rate = convert(i % 2 / 4), convert(i / 16)
        optimizer.groups[0].dampening, optimizer.groups[0].lr_scale = (
            convert(i / 16),
            convert(i / 2),
        )
        optimizer.groups[1].learning_rate, optimizer.groups[1].eps = convert(i / 32), convert(i / 4)

    groups = [optim.Group("a"), optim.Group("m", optim.Muon)]
    with on(device):
        model = module(a=mx.ones(9), b=mx.ones(9), m=mx.eye(3) + 1)
        optimizer = optim.SGD(1.0, 0.9, max_grad_norm=1.0, groups=groups)
        optimizer.init(model)
        step, runs = stepper(optimizer, model, compiled, lambda m: m.parameters())
        expected, state = snapshot(model.parameters()), refopt.OptimizerState()
        for i in range(1, 7):
            change(optimizer, i, mx.array if i % 2 else float)
            step()
            if i == 1:
                traces.reset_mock()
            own = [
                refopt.Group("a", dampening=i / 16, lr_scale=i / 2),
                refopt.Group("m", refopt.Muon, learning_rate=i / 32, eps=i / 4),
            ]
            expected, state = refopt.Optimizer(
                refopt.SGD(i / 16, i / 8, i % 2 / 4),
                groups=tuple(own),
                clipping=refopt.Clipping(max_grad_norm=64 / i),
            ).step(expected, expected, state)
    assert not traces.called and len(runs) == (1 if compiled else 6)
    for path, x in expected.items():
        np.testing.assert_allclose(model[path], x, atol=1e-5)


def test_a_number_can_be_set_to_a_traced_array_and_another_from_outside():
    optimizer, x = optim.AdamW(0.5, eps=1.0), mx.ones(1)
    optimizer.init(x)

    def step(x, decay):
        optimizer.weight_decay = decay
        return optimizer.apply_gradients(mx.ones(1), x)

    step = mx.compile(step, optimizer.state, optimizer.state)
    x = step(x, mx.array(0.5))
    optimizer.eps = 3.0
    assert step(x, mx.array(1.0)).item() == pytest.approx((0.75 - 0.25) / 2 - 0.125)
    assert optimizer.weight_decay == optimizer.checkpoint().optimizer.rule.weight_decay == 1


@pytest.mark.parametrize("device", ["cpu", "metal"])
def test_gradients_and_vmap_reach_a_hyperparameter(device):
    def stepped(rate, decay):
        optimizer = optim.SGD(rate, weight_decay=decay)
        return optimizer.apply_gradients(mx.full(9, 2.0), mx.full(9, 4.0))[0]

    with on(device):
        rate, decay = mx.array(0.5), mx.array(0.25)
        assert [d.item() for d in mx.grad(stepped, (0, 1))(rate, decay)] == [-3, -2]
        assert mx.grad(stepped, 1)(rate, mx.array(0.0)).item() == -2
        assert mx.vmap(stepped)(mx.array([0.5, 1]), mx.array([0.25, 0])).tolist() == [2.5, 2]


@pytest.mark.parametrize("device", ["cpu", "graph", "metal"])
@pytest.mark.parametrize("rule", ["AdamW", "Adafactor", "Twiddle"])
def test_other_subsets_of_gradients_trace_nothing_and_count_for_themselves(device, rule, traces):
    shapes = [(2, 4)] * 4 + [(2, 3, 2)] * 2 + [(10,), (12,)]
    parameters = {str(i): mx.random.normal(shape) for i, shape in enumerate(shapes)}
    optimizer, rng = getattr(optim, rule)(0.1), random.Random(0)
    expected, state = snapshot(parameters), refopt.OptimizerState()
    with on(device):
        for step in range(8):
            paths = rng.sample(sorted(parameters), 5 if step else 8)
            gradients = {path: mx.random.normal(parameters[path].shape) for path in paths}
            parameters |= optimizer.apply_gradients(gradients, parameters)
            expected, state = optimizer.settings.step(expected, snapshot(gradients), state)
            if not step:
                traces.reset_mock()
    assert not traces.called
    for path, x in expected.items():
        np.testing.assert_allclose(parameters[path], x, atol=1e-5)


@pytest.mark.parametrize("after_a_rollback", [False, True])
def test_a_compiled_step_learns_that_the_counts_have_parted(after_a_rollback):
    model, optimizer = module(a=mx.zeros(3), b=mx.zeros(3)), optim.Adam(1.0)
    optimizer.init(model)
    step, _ = stepper(optimizer, model, compiled=True)
    step()
    if after_a_rollback:
        with pytest.raises(KeyError), optimizer.transaction():
            optimizer.apply_gradients({"a": mx.ones(3)}, model)
            raise KeyError
    for _ in range(3):
        optimizer.update(model, {"a": mx.ones(3)})
    step()
    assert [model.a[0].item(), model.b[0].item()] == pytest.approx([-5, -2])


@pytest.mark.parametrize("device", ["cpu", "graph"])
def test_no_cache_grows_with_subsets_or_numbers_of_rows(device):
    model = module(table=mx.ones((400, 4)), layers=[mx.ones(8 + i) for i in range(12)])
    optimizer, rng, used = optim.AdamW(max_grad_norm=1.0), random.Random(0), []
    with on(device):
        optimizer.init(model)
        for step in range(1, 400):
            rows = optim.RowGradient(mx.arange(step), mx.ones((step, 4)))
            layers = [x if rng.random() < 0.7 else {} for x in model.layers]
            optimizer.update(model, {"table": rows, "layers": layers})
            mx.eval(model.state, optimizer.state)
            used.append((len(optimizer._stepper._known), len(optimizer._stepper._shared)))
    assert used[100] == used[-1]


def test_a_group_reads_the_optimizers_settings_until_it_has_its_own():
    optimizer = optim.AdamW(0.5, groups=[optim.Group("a"), given := optim.Group("b", eps=0.5)])
    first, second = optimizer.groups
    optimizer.eps, first.weight_decay = 0.25, optim.linear_schedule(0.125, 0, 9)
    assert (first.eps, second.eps, first.learning_rate, first.match) == (0.25, 0.5, 0.5, ("a",))
    assert (first.weight_decay, second.weight_decay, optimizer.weight_decay) == (0.125, 0.01, 0.01)
    assert optim.AdamW(groups=optimizer.groups).groups[0].weight_decay == 0.125
    assert second == given != first and second.matches("b", None)
    for group, name in ((given, "eps"), (first, "match"), (first, "max_grad_norm"), (first, "lr")):
        with pytest.raises(AttributeError, match=name):
            setattr(group, name, 1.0)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("eps", mx.array(-1.0), ValueError),
        ("eps", lambda step: -1.0, ValueError),
        ("eps", mx.ones(2), TypeError),
        ("initial_accumulator_value", lambda step: 1.0, TypeError),
        ("eps_inside_root", lambda step: True, TypeError),
    ],
)
def test_a_bad_number_is_named_and_changes_nothing(name, value, error):
    optimizer = optim.Adagrad()
    before = snapshot(optimizer.state), optimizer.settings
    with pytest.raises(error, match=name):
        setattr(optimizer, name, value)
    assert same_bits((snapshot(optimizer.state), optimizer.settings), before)


@pytest.mark.parametrize("saved_at", [0, 1, 2, 4, 6])
def test_schedules_that_pass_through_zero_resume_bit_for_bit(tmp_path, saved_at):
    def build():
        falling = optim.linear_schedule(1.0, 0.0, 4)
        groups = [optim.Group("b", learning_rate=falling, lr_scale=lambda step: 1 + step)]
        momentum = optim.linear_schedule(0.0, 0.9, 3)
        return optim.SGD(0.1, momentum, nesterov=True, max_grad_norm=falling, groups=groups)

    def train(optimizer, parameters, steps):
        for _ in steps:
            parameters |= optimizer.apply_gradients(parameters, parameters)
        return snapshot(parameters)

    optimizer, parameters = build(), {"a": mx.ones(3), "b": mx.ones(3)}
    train(optimizer, parameters, range(saved_at))
    optimizer.save(tmp_path / "run", parameters)
    with warnings.catch_warnings(action="error"):
        (resumed := build()).load(tmp_path / "run", loaded := dict(parameters))
    rest = range(saved_at, 8)
    assert same_bits(train(resumed, loaded, rest), whole := train(optimizer, parameters, rest))
    assert whole["a"][0] < 0.9 and whole["b"][0] != 1


def test_a_number_that_a_compiled_step_assigns_is_obeyed_even_if_it_was_set_before():
    optimizer, model = optim.AdamW(1.0, weight_decay=0.5), module(w=mx.ones(1))
    optimizer.init(model)

    def gradients(model, decay):
        optimizer.weight_decay = decay
        return {"w": mx.zeros(1)}

    step, _ = stepper(optimizer, model, True, gradients)
    for decay in (0.5, 0.0, 0.5):
        step(decay)
    optimizer.weight_decay = 0.0
    optimizer.update(model, {"w": mx.zeros(1)})
    assert model.w.item() == 0.25


@pytest.mark.parametrize("source", ["a schedule", "the step"])
def test_a_group_can_stop_following_a_number_that_a_compiled_step_writes(source):
    optimizer = optim.AdamW(1.0, weight_decay=lambda _: 0.5, groups=[optim.Group("b")])
    optimizer.init(model := module(a=mx.ones(1), b=mx.ones(1)))

    def gradients(model):
        if source == "the step":
            optimizer.weight_decay = 0.5
        return {"a": mx.zeros(1), "b": mx.zeros(1)}

    step, _ = stepper(optimizer, model, True, gradients)
    step(), step()
    optimizer.groups[0].weight_decay = 0.0
    step()
    assert (model.a.item(), model.b.item()) == (0.125, 0.25)


def test_loading_warns_of_a_schedule_that_the_saved_run_had_left(tmp_path):
    def build():
        return optim.SGD(groups=[optim.Group("", lr_scale=optim.linear_schedule(1.0, 2.0, 9))])

    (saved := build()).groups[0].lr_scale = 0.0
    saved.save(tmp_path / "run")
    with pytest.warns(match="lr_scale was 0, but this optimizer's schedule stays"):
        build().load(tmp_path / "run")


def test_a_number_that_one_thread_sets_serves_a_step_in_another():
    optimizer, x = optim.SGD(0.5), mx.array([1.0])
    optimizer.weight_decay = 0.5
    with ThreadPoolExecutor(1) as worker:
        assert worker.submit(lambda: optimizer.apply_gradients(x, x).item()).result() == 0.25
