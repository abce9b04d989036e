import copy

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlx_backend as optim
import refopt
from refopt import interop

RNG = np.random.default_rng(0)
START = {"weight": RNG.standard_normal((3, 4), "f"), "head": RNG.standard_normal((5, 3), "f")}
GRADIENTS = [{k: RNG.standard_normal(x.shape, "f") for k, x in START.items()} for _ in range(20)]
GROUPS = [["weight"], ["head"]]
RUNS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "alpha": 0.9, "eps": 0.01}),
    ("Adam", {"amsgrad": True, "betas": (0.8, 0.9), "eps": 0.01}),
    ("Adam", {"decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("Adamax", {"betas": (0.8, 0.9), "eps": 0.01}),
    ("NAdam", {}),
    ("NAdam", {"momentum_decay": 0.5, "decoupled_weight_decay": True, "maximize": True}),
    ("RAdam", {}),
    ("RAdam", {"betas": (0.8, 0.9), "eps": 0.01, "decoupled_weight_decay": True}),
    ("Rprop", {}),
    ("Rprop", {"etas": (0.25, 1.5), "step_sizes": (0.004, 0.03), "maximize": True}),
    ("ASGD", {}),
    ("ASGD", {"lambd": 0.5, "alpha": 0.5, "t0": 4}),
    ("AdamW", {"maximize": True}),
    ("SGD", {"momentum": 0.9, "maximize": True}),
    ("Adafactor", {"maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01}),
    ("AdaDelta", {"rho": 0.5, "eps": 0.01}),
    ("Adafactor", {}),
    ("Adafactor", {"beta2_decay": -0.5, "eps": (0.5, 2.0), "d": 1.5}),
    ("Muon", {}),
    ("Muon", {"ns_coefficients": (1.875, -1.25, 0.375), "adjust_lr_fn": "match_rms_adamw"}),
    ("Muon", {"momentum": 0.5, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "original"}),
]
every_run = pytest.mark.parametrize(("rule", "settings"), RUNS, ids=str)


@pytest.fixture
def exact_muon(monkeypatch):
    """PyTorch's Muon iterates in bfloat16. Without that cast it is a peer in float32."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


def decay_of(rule, strength):
    return {"weight_decay": strength} if hasattr(getattr(refopt, rule), "weight_decay") else {}


def with_torch(rule, settings, values, gradients, state_dict=None):
    parameters = {k: torch.nn.Parameter(torch.tensor(np.array(x))) for k, x in values.items()}
    groups = [
        {"params": [("weight", parameters["weight"])]},
        {"params": [("head", parameters["head"])], "lr": 0.02} | decay_of(rule, 0),
    ]
    kind = getattr(torch.optim, rule.replace("Delta", "delta"))
    optimizer = kind(groups, **{"lr": 0.01} | decay_of(rule, 0.1) | settings)
    if state_dict:
        optimizer.load_state_dict(copy.deepcopy(state_dict))
    for gradient in gradients:
        for name, parameter in parameters.items():
            parameter.grad = torch.tensor(gradient[name])
        optimizer.step()
    return {k: x.detach().numpy() for k, x in parameters.items()}, optimizer.state_dict()


def with_backend(optimizer, values, gradients):
    parameters = {k: mx.array(x) for k, x in values.items()}
    for gradient in gradients:
        parameters = optimizer.apply_gradients(
            {k: mx.array(g) for k, g in gradient.items()}, parameters
        )
    return parameters


def with_reference(checkpoint, values, gradients):
    state = checkpoint.state
    for gradient in gradients:
        values, state = checkpoint.optimizer.step(values, gradient, state)
    return values


def taken_over(rule, state_dict):
    optimizer = getattr(optim, rule)()
    with pytest.warns(match="saved hyperparameters apply"):
        optimizer.restore(interop.from_torch(state_dict, getattr(refopt, rule)))
    return optimizer


def assert_close(got, expected, atol=2e-6):
    for name, x in expected.items():
        np.testing.assert_allclose(got[name], x, atol=atol, err_msg=name)


@every_run
def test_a_run_moves_from_torch_to_both_packages(rule, settings, exact_muon):
    expected, _ = with_torch(rule, settings, START, GRADIENTS)
    halfway, state_dict = with_torch(rule, settings, START, GRADIENTS[:10])
    assert_close(with_backend(taken_over(rule, state_dict), halfway, GRADIENTS[10:]), expected)
    checkpoint = interop.from_torch(state_dict, getattr(refopt, rule))
    assert_close(with_reference(checkpoint, halfway, GRADIENTS[10:]), expected)


@every_run
@pytest.mark.parametrize("steps", [0, 10])
def test_a_run_moves_from_the_backend_to_torch(rule, settings, steps, exact_muon):
    expected, _ = with_torch(rule, settings, START, GRADIENTS)
    ours = interop.from_torch(with_torch(rule, settings, START, [])[1], getattr(refopt, rule))
    first = getattr(optim, rule)(
        **ours.optimizer.rule.settings(),
        groups=[optim.Group("head", lr_scale=2, **decay_of(rule, 0.0))],
    )
    first.init({k: mx.array(x) for k, x in START.items()})
    halfway = with_backend(first, START, GRADIENTS[:steps])
    state_dict = interop.to_torch(first.checkpoint(), GROUPS)
    # The new optimizer has other settings, so that all of them must come from the state_dict.
    assert_close(with_torch(rule, {"lr": 0.5}, halfway, GRADIENTS[steps:], state_dict)[0], expected)


@every_run
def test_a_round_trip_changes_no_bit(rule, settings):
    expected, _ = with_torch(rule, settings, START, GRADIENTS)
    halfway, state_dict = with_torch(rule, settings, START, GRADIENTS[:10])
    back = interop.to_torch(interop.from_torch(state_dict, getattr(refopt, rule)), GROUPS)
    got, _ = with_torch(rule, {"lr": 0.5}, halfway, GRADIENTS[10:], back)
    assert all(np.array_equal(got[name], x) for name, x in expected.items())


def test_asgds_mean_travels_both_ways():
    settings = {"lambd": 0.5, "t0": 4}
    expected = with_torch("ASGD", settings, START, GRADIENTS)[1]["state"]
    halfway, state_dict = with_torch("ASGD", settings, START, GRADIENTS[:10])
    parameters = with_backend(optimizer := taken_over("ASGD", state_dict), halfway, GRADIENTS[10:])
    means = {name: expected[number]["ax"].numpy() for number, name in enumerate(START)}
    assert_close(optimizer.evaluation_parameters(parameters), means)
    back = interop.to_torch(optimizer.checkpoint(), GROUPS)["state"]
    assert_close({name: back[number]["ax"] for number, name in enumerate(START)}, means)


@pytest.mark.parametrize("rule", ["NAdam", "ASGD"])
def test_float32_numbers_beside_float64_moments(rule):
    start, gradient = ({k: x.astype(float) for k, x in t.items()} for t in (START, GRADIENTS[0]))
    state_dict = with_torch(rule, {}, start, [gradient])[1]
    checkpoint = interop.from_torch(state_dict, getattr(refopt, rule))
    assert checkpoint.slots["head"].dtype == "float64"


def test_one_group_can_climb_while_another_descends():
    tensors = {name: torch.zeros(2, requires_grad=True) for name in "ab"}
    groups = [{"params": [tensors["a"]]}, {"params": [tensors["b"]], "maximize": True}]
    state_dict = torch.optim.SGD(groups, lr=1.0).state_dict()
    checkpoint = interop.from_torch(state_dict, refopt.SGD, [["a"], ["b"]])
    ones = dict.fromkeys("ab", np.ones(2))
    assert_close(with_reference(checkpoint, ones, [ones]), {"a": 0, "b": 2})
    back = interop.to_torch(checkpoint, [["a"], ["b"]])
    assert [group["maximize"] for group in back["param_groups"]] == [False, True]


def test_an_add_on_that_is_switched_off_is_left_behind():
    optimizer, parameters = refopt.Optimizer(refopt.SGD(ema=0.5)), {"w": np.ones(2)}
    state = optimizer.step(parameters, parameters, optimizer.init(parameters))[1]
    checkpoint = refopt.Checkpoint.of(refopt.Optimizer(refopt.SGD()), parameters, state)
    assert list(interop.to_torch(checkpoint, ["w"])["state"][0]) == ["step"]


def test_muon_goes_on_as_near_to_torchs_as_bfloat16_allows():
    settings = {"ns_coefficients": (1.875, -1.25, 0.375), "adjust_lr_fn": "match_rms_adamw"}
    expected, _ = with_torch("Muon", settings, START, GRADIENTS)
    halfway, state_dict = with_torch("Muon", settings, START, GRADIENTS[:10])
    got = with_backend(taken_over("Muon", state_dict), halfway, GRADIENTS[10:])
    for name, x in expected.items():
        assert np.linalg.norm(np.array(got[name]) - x) < 0.02 * np.linalg.norm(x - halfway[name])


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("theirs", dict(RUNS))
def test_the_wrong_rule_is_refused(theirs, steps):
    state_dict = with_torch(theirs, {}, START, GRADIENTS[:steps])[1]
    # PyTorch's AdamW is its Adam with decoupled decay, and has that class's very state_dict.
    for ours in dict(RUNS).keys() - {theirs, "Adam" if theirs == "AdamW" else ""} | {"Lion"}:
        with pytest.raises(refopt.RecordError, match=ours):
            interop.from_torch(state_dict, getattr(refopt, ours))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_tensors_as_hyperparameters(shape):
    settings = {"lr": torch.full(shape, 0.25), "betas": (torch.tensor(0.5), torch.tensor(0.75))}
    state_dict = with_torch("Adam", settings, START, GRADIENTS[:1])[1]
    rule = interop.from_torch(state_dict, refopt.Adam).optimizer.rule
    assert rule == refopt.Adam(0.25, (0.5, 0.75), weight_decay=0.1)


def test_a_scheduler_and_a_kernel_leave_their_keys():
    optimizer = torch.optim.AdamW([torch.zeros(2, requires_grad=True)], fused=True)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=10, div_factor=2)
    rule = interop.from_torch(optimizer.state_dict(), refopt.AdamW, ["w"]).optimizer.rule
    assert rule == refopt.AdamW(0.25, (0.95, 0.999))


def test_adafactors_eps_follows_the_dtype():
    start = {k: x.astype(float) for k, x in START.items()}
    gradients = [{k: 1e-9 * g.astype(float) for k, g in step.items()} for step in GRADIENTS]
    expected, _ = with_torch("Adafactor", {}, start, gradients)
    halfway, state_dict = with_torch("Adafactor", {}, start, gradients[:10])
    checkpoint = interop.from_torch(state_dict, refopt.Adafactor)
    assert_close(with_reference(checkpoint, halfway, gradients[10:]), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("rule", "settings"), [run for run in RUNS if run[0] not in ("Adafactor", "Muon")], ids=str
)
def test_complex_moments_are_pairs_of_reals(rule, settings):
    def mixed(tree):
        return {k: x + 1j * x[::-1] for k, x in tree.items()}

    def pairs(tree):
        return {k: np.stack([x.real, x.imag], -1) for k, x in tree.items()}

    start, gradients = mixed(START), list(map(mixed, GRADIENTS))
    expected, _ = with_torch(rule, settings, start, gradients)
    halfway, state_dict = with_torch(rule, settings, start, gradients[:10])
    checkpoint = interop.from_torch(state_dict, getattr(refopt, rule), halfway)
    got = with_reference(checkpoint, pairs(halfway), map(pairs, gradients[10:]))
    assert_close(got, pairs(expected))
    back = interop.to_torch(checkpoint, [{name: torch.tensor(x)} for name, x in halfway.items()])
    assert_close(with_torch(rule, {}, halfway, gradients[10:], back)[0], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("sparse", [False, True])
def test_narrow_and_sparse_buffers(dtype, sparse):
    x, g = torch.zeros(3, 2, dtype=dtype, requires_grad=True), torch.eye(3, 2, dtype=dtype)
    optimizer, x.grad = torch.optim.SGD([x], momentum=0.5), g.to_sparse() if sparse else g
    optimizer.step()
    state = interop.from_torch(optimizer.state_dict(), refopt.SGD, {"w": x}).state.parameters["w"]
    np.testing.assert_array_equal(state.velocity, np.eye(3, 2, dtype="f"), strict=True)
