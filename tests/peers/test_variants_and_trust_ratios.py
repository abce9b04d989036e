"""NAdam, RAdam, Rprop, ASGD, LAMB and LARS beside their live peers, for 50 steps in float64."""

import os
from dataclasses import replace

os.environ.setdefault("KERAS_BACKEND", "numpy")

import jax
import keras
import numpy as np
import optax
import pytest
import torch

import refopt

RNG = np.random.default_rng(0)
START = {
    name: RNG.standard_normal(shape) for name, shape in {"a": (4, 3), "b": (5,), "c": ()}.items()
}
START = {name: np.asarray(x) for name, x in START.items()} | {"zeros": np.zeros(3)}
GRADIENTS = [
    {name: np.asarray(RNG.standard_normal(x.shape) + 0.5) for name, x in START.items()}
    for _ in range(50)
]
for gradients in GRADIENTS[2::7]:
    gradients["b"][:2] = 0
RATES = [(1 + step % 5) / 128 for step in range(50)]
ADAM = {"betas": (0.8, 0.9), "eps": 0.01}
DECAY = {"weight_decay": 0.25}


@pytest.fixture(autouse=True)
def in_float64():
    """PyTorch keeps NAdam's product and ASGD's eta and mu in its default dtype."""
    torch.set_default_dtype(torch.float64)
    with jax.enable_x64(True):
        yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def keras_in_float64():
    """By default it rounds the result of every operation to float32."""
    mode, floatx = keras.config.x64_mode(), keras.config.floatx()
    keras.config.set_x64_mode("explicit_x64")
    keras.config.set_floatx("float64")
    yield
    keras.config.set_floatx(floatx)
    keras.config.set_x64_mode(mode)


def with_reference(rule):
    parameters, state = START, refopt.OptimizerState()
    for rate, gradients in zip(RATES, GRADIENTS, strict=True):
        optimizer = refopt.Optimizer(replace(rule, learning_rate=rate))
        parameters, state = optimizer.step(parameters, gradients, state)
    return parameters, state.parameters


def with_optax(transformation):
    parameters, state = START, transformation.init(START)
    for gradients in GRADIENTS:
        updates, state = transformation.update(gradients, state, parameters)
        parameters = optax.apply_updates(parameters, updates)
    return parameters, state


def scheduled(count):
    return jax.numpy.asarray(RATES)[count]


def assert_agree(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, x in ours.items():
        np.testing.assert_allclose(x, theirs[name], rtol=1e-9, atol=1e-9, err_msg=name)


@pytest.mark.parametrize(
    ("rule", "settings"),
    [
        *((rule, {}) for rule in ("NAdam", "RAdam", "Rprop", "ASGD")),
        *((rule, {"maximize": True}) for rule in ("NAdam", "RAdam", "Rprop", "ASGD")),
        *((rule, ADAM | DECAY) for rule in ("NAdam", "RAdam")),
        *((rule, DECAY | {"decoupled_decay": True}) for rule in ("NAdam", "RAdam")),
        ("NAdam", {"momentum_decay": 0.5}),
        ("RAdam", {"betas": (0.9, 0.6)}),  # it never rectifies
        ("Rprop", {"etas": (0.25, 1.5), "step_sizes": (0.01, 0.05)}),
        ("ASGD", DECAY | {"lambd": 0.5, "alpha": 0.5, "t0": 7.5}),
    ],
    ids=str,
)
def test_torch(rule, settings):
    tensors = {name: torch.tensor(x) for name, x in START.items()}
    theirs = {k.replace("decoupled_", "decoupled_weight_"): v for k, v in settings.items()}
    optimizer = getattr(torch.optim, rule)(tensors.values(), **theirs)
    assert optimizer.defaults["lr"] == getattr(refopt, rule).like("torch").learning_rate
    for rate, gradients in zip(RATES, GRADIENTS, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        for name, x in tensors.items():
            x.grad = torch.tensor(gradients[name])
        optimizer.step()
    parameters, states = with_reference(getattr(refopt, rule).like("torch", **settings))
    assert_agree(parameters, tensors)
    for name, state in states.items():
        assert_agree(state.arrays() | {"step": state.step}, optimizer.state[tensors[name]])


@pytest.mark.parametrize(
    ("rule", "peer", "settings"),
    [
        *((rule, rule.lower(), {}) for rule in ("NAdam", "RAdam", "LAMB", "LARS")),
        *((rule, rule.lower(), ADAM) for rule in ("NAdam", "RAdam", "LAMB")),
        ("NAdam", "nadamw", DECAY),
        ("LAMB", "lamb", DECAY),
        ("LARS", "lars", DECAY | {"momentum": 0.5, "trust_coefficient": 0.5, "eps": 0.25}),
        ("LARS", "lars", {"nesterov": True, "trust_coefficient": 0.5}),
        ("LARS", "lars", {"momentum": 0.0}),
    ],
    ids=str,
)
def test_optax(rule, peer, settings):
    theirs = dict(settings)
    theirs |= zip(("b1", "b2"), theirs.pop("betas", ()), strict=False)
    expected, _ = with_optax(getattr(optax, peer)(scheduled, **theirs))
    assert_agree(with_reference(getattr(refopt, rule).like("optax", **settings))[0], expected)


def test_lars_with_the_rate_outside_its_velocity():
    theirs = optax.chain(optax.lars(1.0, nesterov=True), optax.scale_by_schedule(scheduled))
    ours = refopt.LARS(nesterov=True, lr_in_buffer=False)
    assert_agree(with_reference(ours)[0], with_optax(theirs)[0])


def test_lars_with_the_papers_sum_of_norms():
    """optax has no such switch, but its eps can stand for what the sum has beyond ‖g + 0.25 x‖."""
    norm, parameters = np.linalg.norm, dict(START)
    states = {name: optax.lars(scheduled).init(x) for name, x in START.items()}
    for gradients in GRADIENTS:
        for name, g in gradients.items():
            x = parameters[name]
            eps = norm(g) + 0.25 * norm(x) - norm(g + 0.25 * x)
            theirs = optax.lars(scheduled, 0.25, trust_coefficient=0.5, eps=eps)
            update, states[name] = theirs.update(g, states[name], x)
            parameters[name] = x + update
    assert_agree(with_reference(refopt.LARS(trust_coefficient=0.5, **DECAY))[0], parameters)


@pytest.mark.parametrize("numbers", [(0.5, 1.2, 1e-6, 50.0), (0.25, 1.5, 0.005, 0.05)])
def test_optaxs_rprop_works_out_the_same_moves(numbers):
    """It has a bug, and returns the previous step's move. The right one is in its state."""
    theirs = optax.rprop(RATES[0], *numbers)
    parameters, state = START, theirs.init(START)
    for gradients in GRADIENTS:
        _, state = theirs.update(gradients, state)
        parameters = jax.tree.map(lambda x, move: x - move, parameters, state[0].prev_updates)
    ours, states = with_reference(refopt.Rprop.like("optax", 0.0, numbers[:2], numbers[2:]))
    assert_agree(ours, parameters)
    assert_agree({name: own.step_size for name, own in states.items()}, state[0].step_sizes)


@pytest.mark.parametrize("settings", [{}, ADAM | DECAY], ids=str)
@pytest.mark.parametrize("rule", ["NAdam", "LAMB"])
def test_keras(rule, settings, keras_in_float64):
    variables = {k: keras.Variable(x.copy(), dtype="float64") for k, x in START.items()}
    theirs = {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 0.01, **DECAY} if settings else {}
    optimizer = getattr(keras.optimizers, rule.capitalize())(**theirs)
    for rate, gradients in zip(RATES, GRADIENTS, strict=True):
        optimizer.learning_rate = rate
        optimizer.apply(list(gradients.values()), list(variables.values()))
    expected = {name: variable.numpy() for name, variable in variables.items()}
    assert_agree(with_reference(getattr(refopt, rule).like("keras", **settings))[0], expected)
