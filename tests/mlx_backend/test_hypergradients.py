"""`mx.grad` and `mx.vmap` with respect to every number, against differences of the reference."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from mlx_backend.contract.numbers import places
from mlx_backend.contract.update import update_of
from mlx_backend.optimizers.settings import CLIPPING, entries_of
from refopt.registry import rules
from tests.mlx_backend.helpers import on
from tests.support import DECOMPOSING

# Values at which the steps are smooth enough for a difference to be a derivative.
SMOOTH = {"learning_rate": 0.125, "eps": 0.0625, "momentum": 0.5, "betas": (0.0, 0.75)}
SMOOTH |= {"beta1": 0.5, "beta2": 0.75, "row_eps": 0.0625}
SMOOTH |= {"alpha": 0.75, "rho": 0.75, "damping": 0.25, "ns_coefficients": (1.5, -0.75, 0.25)}
# These scale a direction to a fixed length, so under a zero gradient the least decay is a jump.
OWN = {"LAMB": {"weight_decay": 0.25}, "LARS": {"weight_decay": 0.25, "trust_coefficient": 0.5}}
VARIANTS = [
    *((rule, OWN.get(rule, {})) for rule in rules() if rule != "Adafactor"),
    ("SGD", {"nesterov": True, "lr_in_buffer": True, "max_grad_norm": 0.5, "clip_eps": 0.0}),
    ("ASGD", {"t0": 0.5, "lambd": 0.25}),
    ("Adam", {"amsgrad": True, "max_tensor_norm": 0.5}),
    ("RMSprop", {"centered": True, "max_grad_value": 0.5}),
    ("Adafactor", {"eps": (0.0625, 0.001), "beta_1": 0.5, "clip_threshold": 0.5}),
    ("Adafactor", {"eps": (0.0625, 2.0), "eps_as_floor": True, "fixed_relative_step": 0.25}),
    ("AdEMAMix", {"betas": (0.25, 0.75, 0.5), "alpha_warmup": 4.0, "beta3_warmup": 4.0}),
    ("ScheduleFreeAdamW", {"warmup_steps": 4.0, "r": 0.5}),
    ("Prodigy", {"d0": 0.5, "d_coef": 8.0, "bias_correction": True}),
    ("Twiddle", {"method": "gauss_newton", "grad_clip": 0.5}),
    *(
        (rule, {"manifold": manifold})
        for rule in ("RiemannianSGD", "RiemannianAdam")
        for manifold in (refopt.Sphere(), refopt.PoincareBall(), refopt.Lorentz())
    ),
]


# For the rules that take three, or no first one of 0.
BETAS = {"Adan": (0.0, 0.5, 0.75), "AdEMAMix": (0.0, 0.75, 0.5), "ScheduleFreeAdamW": (0.5, 0.75)}


@pytest.fixture(autouse=True)
def as_graphs(unfused):
    with on("graph"):
        yield


@pytest.mark.parametrize(("rule", "own"), VARIANTS, ids=str)
def test_every_number_through_three_steps_with_zero_gradients(rule, own):
    kind, rng = rules()[rule], np.random.default_rng(0)
    settings = {k: SMOOTH.get(k, v) for k, v in kind().settings().items() if k in places(kind)}
    settings |= {"betas": BETAS[rule]} if rule in BETAS else {}
    settings |= own
    if rule in DECOMPOSING:  # MLX cannot differentiate a decomposition
        settings |= {"max_precondition_dim": 0}
    start = own.get("manifold", refopt.Sphere()).random((3, 4), rng)
    weights, *gradients = rng.standard_normal((4, 3, 4)) * [[0], [1], [1]]
    weights[0] = 1
    # Muon's whole gradient is never 0: the norm that it divides by has no derivative there.
    gradients[0] *= issubclass(kind, refopt.Muon)

    def reference(settings):
        limits = {name: settings.pop(name) for name in CLIPPING & settings.keys()}
        optimizer = refopt.Optimizer(kind(**settings), clipping=refopt.Clipping(**limits))
        x, state = start, refopt.OptimizerState()
        for g in gradients:
            x, state = optimizer.step(x, g, state)
        return (weights * x).sum()

    def backend(settings):
        optimizer, x = getattr(optim, rule)(**settings), mx.array(start)
        for g in gradients:
            x = optimizer.apply_gradients(mx.array(g), x)
        return (mx.array(weights) * x).sum()

    for name in sorted(settings.keys() & places(kind).keys() - set(update_of(kind).FIXED)):
        # A grad_clip of 0 is no limit, and the least above it is the tightest.
        if settings[name] is None or (name, settings[name]) == ("grad_clip", 0):
            continue
        for position, at in enumerate(entries := entries_of(settings[name])):

            def changed(value, name=name, position=position, entries=entries):
                new = (*entries[:position], value, *entries[position + 1 :])
                return settings | {name: new if len(new) > 1 else value}

            here, near, far = (reference(changed(at + h)) for h in (0, 1e-8, 0.125))
            slope = mx.grad(lambda value: backend(changed(value)))(mx.array(at))
            mapped = mx.vmap(lambda value: backend(changed(value)))(mx.array([at, at + 0.125]))
            assert slope.item() == pytest.approx((near - here) / 1e-8, 2e-3, 1e-4), name
            assert mapped.tolist() == pytest.approx([here, far], abs=1e-4), name


@pytest.mark.parametrize(
    "build",
    [
        lambda value: optim.Adagrad(initial_accumulator_value=value),
        lambda value: optim.PoincareBall(margin=value),
        lambda value: optim.Stiefel.like("geoopt", max_step=value),
    ],
)
def test_a_setting_that_is_read_once_refuses_to_be_differentiated(build):
    assert build(mx.array(0.5))
    with pytest.raises(TypeError, match="cannot be differentiated"):
        mx.grad(lambda value: build(value) and value)(mx.array(0.5))
