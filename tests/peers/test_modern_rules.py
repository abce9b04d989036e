"""AdaBelief, Adan, AdEMAMix, ScheduleFreeAdamW and Prodigy beside live libraries, in float64."""

import os

os.environ.setdefault("KERAS_BACKEND", "numpy")

import jax
import keras
import numpy as np
import optax
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch
import transformers

import refopt
from refopt.rules.ademamix import decay_between

STEPS = 50
SHAPES = {"matrix": (3, 4), "scalar": (), "vector": (7,)}


def drawn(seed):
    rng = np.random.default_rng(seed)
    return {path: rng.standard_normal(shape) for path, shape in SHAPES.items()}


def gradients(parameters, k):
    """Those of a noisy bowl. They agree from step to step, so that Prodigy's d grows."""
    noise = drawn(k + 1)
    return {path: np.asarray(x) - 3 + noise[path] for path, x in parameters.items()}


def changing(rate):
    """It rises and falls, and reaches new heights."""
    return lambda k: rate * (1 + (k % 7) / 4 + k / 50)


def ours(rule, rates, present=lambda k: SHAPES, groups=()):
    optimizer = refopt.Optimizer(rule, schedule=rates, groups=groups)
    parameters, state = drawn(0), refopt.OptimizerState()
    for k in range(STEPS):
        given = {path: g for path, g in gradients(parameters, k).items() if path in present(k)}
        parameters, state = optimizer.step(parameters, given, state)
    return parameters, optimizer.evaluation_parameters(parameters, state), state


def in_torch(make, rates, present=lambda k: SHAPES):
    parameters = {path: torch.tensor(x) for path, x in drawn(0).items()}
    optimizer = make(list(parameters.values()))
    getattr(optimizer, "train", lambda: None)()
    for k in range(STEPS):
        for path, g in gradients(parameters, k).items():
            parameters[path].grad = torch.tensor(g) if path in present(k) else None
        for group in optimizer.param_groups:
            group["lr"] = rates(k) * group.get("lr_scale", 1)
        optimizer.step()
    return parameters, optimizer


def in_optax(make, rates):
    parameters = jax.tree.map(jax.numpy.asarray, drawn(0))
    state = make(1.0).init(parameters)
    for k in range(STEPS):
        updates, state = make(rates(k)).update(gradients(parameters, k), state, parameters)
        parameters = optax.apply_updates(parameters, updates)
    return parameters, state


@pytest.fixture(autouse=True)
def float64_in_jax():
    with jax.enable_x64(True):
        yield


def assert_agree(found, expected):
    for path in SHAPES:
        np.testing.assert_allclose(np.asarray(found[path]), expected[path], 0, 1e-9, err_msg=path)
    assert max(np.max(abs(expected[path] - start)) for path, start in drawn(0).items()) > 1e-2


def renamed(settings, **names):
    return {names.get(name, name): value for name, value in settings.items()}


def for_optax(settings):
    betas = {f"b{number}": beta for number, beta in enumerate(settings.get("betas", ()), 1)}
    return {name: value for name, value in settings.items() if name != "betas"} | betas


TWO = {"betas": (0.7, 0.9), "eps": 1e-2, "weight_decay": 0.3}
THREE = TWO | {"betas": (0.7, 0.8, 0.95)}


@pytest.mark.parametrize(
    ("kind", "make", "settings"),
    [
        (refopt.AdaBelief, optax.adabelief, {}),
        (refopt.AdaBelief, optax.adabelief, TWO),
        (refopt.AdaBelief, optax.adabelief, {"eps_root": 1e-3}),
        (refopt.Adan, optax.adan, {}),
        (refopt.Adan, optax.adan, THREE | {"eps_root": 1e-3}),
        (refopt.AdEMAMix, optax.contrib.ademamix, {}),
        (refopt.AdEMAMix, optax.contrib.ademamix, THREE | {"alpha": 2.0}),
    ],
)
def test_the_dialect_of_optax(kind, make, settings):
    found, _ = in_optax(lambda rate: make(rate, **for_optax(settings)), changing(0.02))
    assert_agree(found, ours(kind.like("optax", **settings), changing(0.02))[0])


@pytest.mark.parametrize("settings", [{}, TWO, TWO | {"decoupled_decay": False}])
def test_adabelief_as_its_paper_has_it(settings):
    theirs = renamed(settings, decoupled_decay="weight_decouple")
    found, _ = in_torch(lambda xs: pytorch_optimizer.AdaBelief(xs, **theirs), changing(0.02))
    assert_agree(found, ours(refopt.AdaBelief(**settings), changing(0.02))[0])


@pytest.mark.parametrize(("settings", "proximal"), [({}, True), (THREE, True), (THREE, False)])
def test_adan_as_its_paper_has_it(settings, proximal):
    """optax is no peer for this: it takes its b2 both as the paper's β2 and as 1 − β2."""
    theirs = settings | {"weight_decouple": not proximal}
    found, _ = in_torch(lambda xs: pytorch_optimizer.Adan(xs, **theirs), changing(0.02))
    assert_agree(found, ours(refopt.Adan(**settings, proximal_decay=proximal), changing(0.02))[0])


@pytest.mark.parametrize("settings", [{}, THREE | {"alpha": 2.0}])
def test_both_warmups_of_ademamix(settings):
    theirs = settings | {"t_alpha_beta3": 30, "weight_decouple": True}
    found, _ = in_torch(lambda xs: pytorch_optimizer.AdEMAMix(xs, **theirs), changing(0.02))
    rule = refopt.AdEMAMix(**settings, alpha_warmup=30, beta3_warmup=30)
    assert_agree(found, ours(rule, changing(0.02))[0])


def test_warmups_of_different_lengths_as_schedules_of_optax():
    """Its schedules count from 0."""
    schedules = {
        "alpha": lambda k: 5 * min(1, (int(k) + 1) / 10),
        "b3": lambda k: decay_between(0.9, 0.9999, min(1, (int(k) + 1) / 40)),
    }
    found, _ = in_optax(lambda rate: optax.contrib.ademamix(rate, **schedules), changing(0.02))
    assert_agree(found, ours(refopt.AdEMAMix(alpha_warmup=10, beta3_warmup=40), changing(0.02))[0])


@pytest.mark.parametrize("rates", [changing(0.02), refopt.schedules.linear_schedule(0, 0.05, 9)])
@pytest.mark.parametrize(
    "settings",
    [{}, TWO, {"warmup_steps": 12}, {"r": 1.5}, {"weight_lr_power": 0}, {"weight_lr_power": 0.5}],
    ids=str,
)
def test_schedule_free_in_training_and_after_eval(settings, rates):
    found, optimizer = in_torch(lambda xs: schedulefree.AdamWScheduleFree(xs, **settings), rates)
    y, x, _ = ours(refopt.ScheduleFreeAdamW(**settings), rates)
    assert_agree(found, y)
    optimizer.eval()
    assert_agree(found, x)


@pytest.mark.parametrize("settings", [{}, TWO | {"weight_lr_power": 1.0}])
def test_schedule_free_like_optax(settings):
    """Its `warmup_steps` is left out: it weighs each point by the rate of the following step."""
    make, rates = optax.contrib.schedule_free_adamw, changing(0.02)
    found, state = in_optax(lambda rate: make(rate, **for_optax(settings)), rates)
    y, x, _ = ours(refopt.ScheduleFreeAdamW.like("optax", **settings), rates)
    assert_agree(found, y)
    assert_agree(optax.contrib.schedule_free_eval_params(state, found), x)


def test_the_warmup_of_optax_is_a_step_behind_its_weights():
    theirs, x = optax.contrib.schedule_free_adamw(1.0, warmup_steps=4), jax.numpy.ones(1)
    update, state = theirs.update(x, theirs.init(x), x)
    assert abs(update.item()) < 1e-15 and state.max_lr == 1 / 4


def test_schedule_free_like_keras():
    """Keras computes in float32 whatever the dtype, so 50 steps err by up to 50 roundoffs of x."""
    variables = {path: keras.Variable(x, dtype="float32") for path, x in drawn(0).items()}
    optimizer, rates = (
        keras.optimizers.ScheduleFreeAdamW(beta_2=0.875, warmup_steps=12),
        changing(0.02),
    )
    for k in range(STEPS):
        optimizer.learning_rate = rates(k)
        given = gradients({path: x.numpy() for path, x in variables.items()}, k)
        optimizer.apply([np.asarray(g, np.float32) for g in given.values()], [*variables.values()])
    rule = refopt.ScheduleFreeAdamW.like("keras", betas=(0.9, 0.875), warmup_steps=12)
    for path, y in ours(rule, rates)[0].items():
        np.testing.assert_allclose(variables[path].numpy(), y, 0, STEPS * 2.0**-24 * 4)


def prodigy_in_torch(settings, split=list):
    theirs = renamed(settings, bias_correction="use_bias_correction", decoupled_decay="decouple")
    return lambda xs: prodigyopt.Prodigy(split(xs), **theirs)


def assert_prodigies_agree(theirs, own):
    (found, optimizer), (expected, _, state) = theirs, own
    assert_agree(found, expected)
    group, shared = optimizer.param_groups[0], state.parameters["matrix"]
    for name in ("d", "d_max", "d_numerator"):
        assert getattr(shared, name) == pytest.approx(group[name], rel=1e-9)
    assert group["d"] > 10 * group["d0"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        TWO,
        TWO | {"decoupled_decay": False},
        {"beta3": 0.9, "d0": 1e-3, "d_coef": 0.5},
        {"growth_rate": 1.2, "d0": 1e-4},
        {"bias_correction": True},
        {"safeguard_warmup": True},
    ],
    ids=str,
)
def test_prodigy(settings):
    rule, rates = refopt.Prodigy(**settings), changing(0.5)
    assert_prodigies_agree(in_torch(prodigy_in_torch(settings), rates), ours(rule, rates))


@pytest.mark.parametrize("bias_correction", [False, True])
def test_prodigy_with_a_late_and_a_paused_parameter(bias_correction):
    """The package counts the steps of a whole group, which shows only in the bias correction."""

    def present(k):
        return ["matrix", *["vector"] * (k >= 8), *["scalar"] * (k % 5 != 3)]

    settings, rates = {"bias_correction": bias_correction}, changing(0.5)
    rule = refopt.Prodigy(**settings, shared_step=bias_correction)
    theirs = in_torch(prodigy_in_torch(settings), rates, present)
    assert_prodigies_agree(theirs, ours(rule, rates, present))


@pytest.mark.parametrize("safeguard_warmup", [False, True])
def test_prodigy_with_a_decayed_and_a_frozen_group(safeguard_warmup):
    def split(xs):
        matrix, scalar, vector = ({"params": [x]} for x in xs)
        return [matrix | {"weight_decay": 0.3}, scalar, vector | {"lr_scale": 0}]

    settings, rates = {"safeguard_warmup": safeguard_warmup}, changing(0.5)
    groups = refopt.Group("matrix", weight_decay=0.3), refopt.Group("vector", lr_scale=0)
    own = ours(refopt.Prodigy(**settings), rates, groups=groups)
    assert_prodigies_agree(in_torch(prodigy_in_torch(settings, split), rates), own)


@pytest.mark.parametrize(
    "settings", [{}, TWO | {"beta3": 0.9, "d0": 1e-3, "d_coef": 0.5}, {"safeguard_warmup": True}]
)
def test_prodigy_like_optax(settings):
    theirs, rates = renamed(settings, d0="estim_lr0", d_coef="estim_lr_coef"), changing(1.0)
    found, _ = in_optax(lambda rate: optax.contrib.prodigy(rate, **theirs), rates)
    assert_agree(found, ours(refopt.Prodigy.like("optax", **settings), rates)[0])


@pytest.mark.parametrize("shape", ["linear", "cosine", "1-sqrt"])
@pytest.mark.parametrize(("lengths", "least"), [((5, 7, 11), 0), ((5, 7, 11), 0.1), ((0, 0, 9), 0)])
def test_warmup_stable_decay_beside_transformers(shape, lengths, least):
    """Its `min_lr_ratio` is both where the warm-up starts and where the decay ends."""
    warmup, stable, decay = lengths
    optimizer = torch.optim.SGD([torch.zeros(1)])
    theirs = transformers.get_wsd_schedule(
        optimizer, warmup, decay, num_stable_steps=stable, decay_type=shape, min_lr_ratio=least
    ).lr_lambdas[0]
    own = refopt.schedules.warmup_stable_decay(1.0, *lengths, init=least, end=least, shape=shape)
    np.testing.assert_allclose([*map(own, range(30))], [*map(theirs, range(30))], 0, 1e-15)
