"""Values at the edges: infinities, huge and zero gradients, long sums and a momentum of 0."""

import warnings
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from mlx_backend.kernels.sums import LONGEST, column_products, total
from mlx_backend.optimizers.settings import keeping_velocity, with_plain_zeros
from refopt.storage import decode
from tests.mlx_backend.helpers import module, on, snapshot, stepper
from tests.support import EUCLIDEAN, RIEMANNIAN, same_bits, settings_for

both_forms = pytest.mark.parametrize("device", ["cpu", "graph"])
both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["plain", "compiled"])


pytestmark = pytest.mark.usefixtures("unfused")


def moments(optimizer, path=""):
    state = optimizer.checkpoint().state.parameters[path]
    return {name: decode(moment) for name, moment in state.arrays().items()}


def run(optimizer, x, gradients):
    """The parameter after these steps, from the backend and from the reference."""
    reference, expected, state = optimizer.settings, snapshot(x), refopt.OptimizerState()
    for g in gradients:
        x = optimizer.apply_gradients(g, x)
        with warnings.catch_warnings(action="error"):
            expected, state = reference.step(expected, snapshot(g), state)
    return np.array(x.astype(mx.float32)), expected.astype(np.float32)


def check_mask(build, dtype):
    mask = mx.array([[1.0, -mx.inf], [mx.inf, -2.0]], dtype)
    gradients, finite = [mx.array([[0.5, 0], [0, 1]], dtype)] * 2, np.eye(2, dtype=bool)
    zeroed = run(beside_zeros := build(), mx.where(mx.isinf(mask), 0, mask), gradients)
    for got, expected in zip(run(optimizer := build(), mask, gradients), zeroed, strict=True):
        assert got[~finite].tolist() == [-np.inf, np.inf]
        assert got[finite].tolist() == expected[finite].tolist()
    assert same_bits(moments(optimizer), moments(beside_zeros))


@pytest.mark.parametrize("rule", [*EUCLIDEAN, *RIEMANNIAN])
@pytest.mark.parametrize("dtype", [mx.float64, mx.float32, mx.bfloat16, mx.float16], ids=str)
def test_infinities_stay_and_count_as_zeros(rule, dtype):
    kind = getattr(optim, rule)
    has_choice = "decoupled_decay" in kind.SPEC.__dataclass_fields__
    decay = {"weight_decay": 0.5} if hasattr(kind.SPEC, "weight_decay") else {}
    for own in [{"decoupled_decay": False}, {"decoupled_decay": True}] if has_choice else [{}]:
        with on("graph"):
            check_mask(lambda own=own: kind(0.25, **decay, **own), dtype)


@both_forms
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (mx.float32, {}),
        (mx.bfloat16, {"state_dtype": "bfloat16"}),
        (mx.float16, {"state_dtype": "int8", "rounding": "stochastic"}),
    ],
    ids=str,
)
def test_infinities_stay_in_every_storage(device, dtype, settings):
    with on(device):
        check_mask(lambda: optim.Adam(0.25, weight_decay=0.5, **settings), dtype)


@pytest.mark.parametrize("rule", ["AdamW", "Lion", "Muon", "Adafactor"])
def test_infinities_survive_a_decay_that_takes_all_else_to_zero(rule):
    with on("graph"):
        check_mask(lambda: getattr(optim, rule)(0.5, weight_decay=2.0), mx.float32)


def test_an_infinity_that_was_written_in_ignores_the_old_residual():
    optimizer, x = optim.AdamW(1e-3, weight_decay=100.0), mx.array([1, 1.5, 3, 5], mx.bfloat16)
    optimizer.apply_gradients(x, x)
    saved, mask = optimizer.checkpoint(), mx.full(4, -mx.inf, mx.bfloat16)
    assert (saved.state.parameters[""].residual < 0).any()
    expected, _ = saved.optimizer.step(snapshot(mask), snapshot(x), saved.state)
    assert optimizer.apply_gradients(x, mask).tolist() == expected.tolist() == [-np.inf] * 4


@both_forms
@pytest.mark.parametrize("rule", ["SGD", "Adafactor"])
@pytest.mark.parametrize(
    ("size", "limits", "skipped"),
    [
        (2.0**62, {}, 0),
        (2.0**63, {}, 1),
        (1e30, {"max_grad_norm": 1.0}, 0),
        (1e30, {"max_grad_norm": 1e25}, 1),
        (1e30, {"max_grad_value": 1.0}, 0),
        (np.inf, {"max_grad_value": 1.0}, 1),
    ],
    ids=str,
)
def test_a_norm_whose_square_overflows_is_skipped(device, rule, size, limits, skipped):
    optimizer = getattr(optim, rule)(0.25, skip_nonfinite=True, **limits)
    with on(device):
        got, expected = run(optimizer, mx.ones((2, 2)), [mx.full((2, 2), size)])
    assert (optimizer.skipped_steps.item(), (got == 1).all()) == (skipped, skipped)
    np.testing.assert_allclose(got, expected, rtol=1e-5, equal_nan=False)


def falls_to_zero(step):
    return 0.5 * (step == 0)


WITHOUT_EPS = [
    *((rule, {"eps": 0.0}) for rule in ("Adam", "AdamW", "Adamax", "RMSprop", "Adagrad")),
    ("RMSprop", {"eps": 0.0, "eps_inside_root": True, "centered": True}),
    ("Adagrad", {"eps": 0.0, "eps_inside_root": True}),
    ("AdaDelta", {"eps": falls_to_zero}),
    ("Adafactor", {"eps": (0.0, 0.0), "clip_threshold": falls_to_zero}),
    ("Adafactor", {"eps": (0.0, 1e-3), "eps_as_floor": True}),
    ("Adafactor", {"eps": (0.0, 1e-3), "min_dim_to_factor": 9}),
    ("Twiddle", {"eps": 0.0}),
    ("Twiddle", {"eps": 0.0, "method": "diag_precond"}),
    ("Twiddle", {"damping": falls_to_zero, "method": "gauss_newton"}),
    *(
        (rule, {"eps": 0.0, "manifold": manifold})
        for rule in ("RiemannianAdam", "RiemannianAdagrad")
        for manifold in (optim.Sphere(), optim.PoincareBall(), optim.Lorentz())
    ),
]


def start_for(settings):
    return settings.get("manifold", optim.Sphere()).random((3, 2))


@pytest.mark.parametrize(("rule", "settings"), WITHOUT_EPS)
def test_without_eps_a_zero_gradient_is_a_zero_step(rule, settings):
    settings = settings | ({"weight_decay": 0.0} if rule == "AdamW" else {})
    optimizer, start = getattr(optim, rule)(8.0, **settings), start_for(settings)
    with on("graph"):
        got, expected = run(optimizer, start, [mx.zeros_like(start)] * 2)
        saved, zeros = optimizer.checkpoint(), np.zeros((3, 2), "f")
        resumed, _ = saved.optimizer.step(got, zeros, saved.state)
        faint = optimizer.apply_gradients(mx.full((3, 2), 1e-25), start)
    for x in (got, expected, resumed):
        np.testing.assert_allclose(x, start, atol=1e-6)
    np.testing.assert_allclose(faint, start, atol=1e-3)


@pytest.mark.parametrize("device", ["cpu", "graph", "metal-simulator"])
def test_the_floor_survives_compilers_and_flushing_to_zero(device):
    mx.enable_compile()
    with on(device):
        x = optim.Adam(1.0, eps=0.0).apply_gradients(mx.array([0, 1e-25, 1e-12]), mx.zeros(3))
    assert x.tolist() == [0, pytest.approx(0, abs=1e-5), pytest.approx(-1)]


def test_adafactor_without_eps_takes_a_zero_row_and_column_beside_large_ones():
    g = mx.array([[0.0, 0.0], [0.0, 1e6]])
    got, expected = run(optim.Adafactor(0.25, eps=(0.0, 1e-3)), mx.ones((2, 2)), [g])
    assert got.tolist() == expected.tolist() == [[1, 1], [1, 0.75]]


@pytest.mark.parametrize("length", [LONGEST, LONGEST + 1, 1 << 17, 1_000_003])
def test_blocked_sums_are_right_along_any_axis(length):
    a = mx.full((length, 2), 0.1) * mx.array([1, 2])
    sums, close = np.array([[0.1, 0.2]]) * length, {"rtol": 2e-4 if length == LONGEST else 3e-5}
    np.testing.assert_allclose(total(a, (-2,)), sums, **close)
    np.testing.assert_allclose(total(a.T), sums.T, **close)
    np.testing.assert_allclose(column_products(a, a), sums.T @ sums / length, **close)
    np.testing.assert_allclose(total(a, (-2, -1)), [[sums.sum()]], **close)


@pytest.mark.parametrize(
    ("rule", "settings", "shape"),
    [
        ("Adafactor", {}, (1 << 20,)),
        ("Adafactor", {}, (1 << 20, 2)),
        ("Adafactor", {}, (2, 1 << 20)),
        ("Twiddle", {"method": "sgd", "grad_clip": 100.0}, (1 << 20,)),
        ("RiemannianAdam", {"manifold": optim.Sphere()}, (1 << 20,)),
        ("RiemannianAdam", {"manifold": optim.PoincareBall()}, (1 << 20,)),
        ("RiemannianAdam", {"manifold": optim.Lorentz()}, (1 << 20,)),
        ("RiemannianAdam", {"manifold": optim.Stiefel()}, (1 << 20, 1)),
    ],
    ids=str,
)
def test_a_step_keeps_its_length_over_a_long_axis(rule, settings, shape):
    x = mx.full(shape, 7e-4)
    x = settings["manifold"].project(x) if "manifold" in settings else x * 1000
    g = mx.where(mx.arange(x.size) % 3 == 0, 0.3, -0.15).reshape(shape)
    got, expected = (y - np.array(x) for y in run(getattr(optim, rule)(0.5, **settings), x, [g]))
    assert np.linalg.norm(got - expected) < 1e-4 * np.linalg.norm(expected)


WITH_MOMENTUM = [
    ("SGD", {"dampening": 0.5}),
    ("SGD", {"nesterov": True, "lr_in_buffer": True}),
    ("RMSprop", {"lr_in_buffer": True}),
    ("RiemannianSGD", {"dampening": 0.5, "manifold": optim.Sphere()}),
    ("RiemannianSGD", {"nesterov": True, "manifold": optim.PoincareBall()}),
]
MOMENTA = [0.5, 0.5, 0.0, 0.0, 0.75]


@pytest.mark.parametrize("given", ["number", "array", "schedule"])
@pytest.mark.parametrize(("rule", "settings"), WITH_MOMENTUM, ids=str)
def test_a_velocity_rests_while_the_momentum_is_zero(rule, settings, given):
    first = (lambda step: mx.array(MOMENTA)[step]) if given == "schedule" else MOMENTA[0]
    optimizer, x = getattr(optim, rule)(0.125, momentum=first, **settings), start_for(settings)
    reference, expected, state = optimizer.settings.rule, np.array(x), None
    for momentum in MOMENTA:
        if given != "schedule":
            optimizer.momentum = mx.array(momentum) if given == "array" else momentum
        before, g = state and moments(optimizer), mx.random.normal(x.shape)
        reference = replace(reference, momentum=momentum)
        expected, state = reference.step(expected, np.array(g), state or reference.init(expected))
        x = optimizer.apply_gradients(g, x)
        assert optimizer.momentum == momentum
        assert optimizer.checkpoint().optimizer.rule == reference
        np.testing.assert_allclose(x, expected, atol=1e-5)
        np.testing.assert_allclose(moments(optimizer)["velocity"], state.velocity, atol=1e-5)
        if not momentum and "manifold" not in settings:
            assert same_bits(moments(optimizer)["velocity"], before["velocity"])


@both_ways
def test_a_group_and_the_optimizer_each_pause_without_a_new_trace(compiled):
    mx.enable_compile()
    optimizer = optim.SGD(1.0, 0.5, groups=[optim.Group("b")])
    optimizer.init(model := module(a=mx.zeros(1), b=mx.zeros(1)))
    step, runs = stepper(optimizer, model, compiled)
    for own, of_group in [(0.5, 0.5), (0.5, 0), (0, 0.5), (0.5, 0.5)]:
        optimizer.groups[0].momentum, optimizer.momentum = of_group, own
        step()
        assert (optimizer.momentum, optimizer.groups[0].momentum) == (own, of_group)
    assert model.a.item() == model.b.item() == -(1 + 1 + 1.5 + 1.75)
    assert len(runs) == (1 if compiled else 4)


def test_a_run_that_is_saved_while_it_rests_goes_on_with_its_velocity(tmp_path):
    def resting():
        optimizer = optim.SGD(1.0, 0.5, nesterov=True)
        x = optimizer.apply_gradients({"w": mx.ones(1)}, {"w": mx.zeros(1)})
        optimizer.momentum = 0
        return optimizer, x

    saved, x = resting()
    saved.save(tmp_path / "run")
    for optimizer, keep in ((resting()[0], False), (optim.SGD(1.0), True)):
        with warnings.catch_warnings(action="error"):
            optimizer.load(tmp_path / "run", keep_hyperparameters=keep)
        assert optimizer.momentum == 0
        assert optimizer.apply_gradients({"w": mx.ones(1)}, x)["w"].item() == -2.5
        assert moments(optimizer, "w")["velocity"].tolist() == [1]


def test_without_any_momentum_there_is_no_velocity_and_no_nesterov():
    optimizer = optim.SGD(1.0)
    optimizer.momentum = 0
    optimizer.apply_gradients(mx.ones(1), mx.ones(1))
    assert not moments(optimizer)
    with pytest.raises(ValueError, match="nesterov needs a momentum"):
        optimizer.nesterov = True
    with pytest.raises(ValueError, match="nesterov needs a momentum"):
        optim.RiemannianSGD(nesterov=True, **settings_for("RiemannianSGD") | {"momentum": 0})


def test_a_group_that_keeps_its_velocity_goes_on_following_the_optimizer():
    groups = refopt.Group("a"), refopt.Group("b", momentum=0.0), refopt.Group("c", refopt.Muon)
    settings = refopt.Optimizer(refopt.SGD(), groups=groups)
    for asked, expected in (([0], [True, True, False]), ([1, 2], [False, False, True])):
        kept = keeping_velocity(settings, asked)
        assert [bool(kept.rule_for("", g)[0].momentum) for g in (None, 0, 1)] == expected
        assert with_plain_zeros(kept) == settings


def test_integer_and_complex_gradients_are_clipped():
    gradients = {"i": mx.array([2, 4]), "z": mx.array([1 + 2j]), "h": mx.zeros(1, mx.float16)}
    clipped, norm = optim.clip_grad_norm(gradients, 1.25)
    assert [g.dtype for g in clipped.values()] == [mx.float32, mx.complex64, mx.float16]
    assert norm.item() == pytest.approx(5)
    assert [*clipped["i"].tolist(), clipped["z"].item()] == pytest.approx([0.5, 1, 0.25 + 0.5j])
