import mlx.core as mx
import numpy as np
import pytest
import torch

import mlx_backend as optim
import refopt
from refopt import interop

RNG = np.random.default_rng(0)
START = {"weight": RNG.standard_normal((3, 4), "f"), "bias": RNG.standard_normal(3, "f")}
GRADIENTS = [{k: RNG.standard_normal(x.shape, "f") for k, x in START.items()} for _ in range(20)]


def with_torch(rule, settings, values, gradients, state_dict=None):
    parameters = {k: torch.nn.Parameter(torch.tensor(np.array(x))) for k, x in values.items()}
    groups = [
        {"params": [("weight", parameters["weight"])]},
        {"params": [("bias", parameters["bias"])], "lr": 0.02, "weight_decay": 0},
    ]
    optimizer = getattr(torch.optim, rule)(groups, lr=0.01, weight_decay=0.1, **settings)
    if state_dict:
        optimizer.load_state_dict(state_dict)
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


@pytest.mark.parametrize(
    ("rule", "settings"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {}),
        ("Adagrad", {"lr_decay": 0.1}),
        ("Adafactor", {}),
    ],
)
def test_a_run_moves_between_torch_and_the_backend(rule, settings):
    expected, _ = with_torch(rule, settings, START, GRADIENTS)
    halfway, state_dict = with_torch(rule, settings, START, GRADIENTS[:10])
    with pytest.warns(match="saved hyperparameters apply"):
        (second := getattr(optim, rule)()).restore(
            interop.from_torch(state_dict, getattr(refopt, rule))
        )
    there = with_backend(second, halfway, GRADIENTS[10:])

    first = getattr(optim, rule).like(
        "torch",
        0.01,
        weight_decay=0.1,
        groups=[optim.Group("bias", lr_scale=2, weight_decay=0.0)],
        **settings,
    )
    halfway = with_backend(first, START, GRADIENTS[:10])
    back, _ = with_torch(
        rule,
        settings,
        halfway,
        GRADIENTS[10:],
        interop.to_torch(first.checkpoint(), [["weight"], ["bias"]]),
    )
    for name, x in expected.items():
        np.testing.assert_allclose(there[name], x, atol=2e-6)
        np.testing.assert_allclose(back[name], x, atol=2e-6)


def test_the_wrong_rule_is_refused():
    with pytest.raises(refopt.RecordError, match="'weight' has the state"):
        interop.from_torch(with_torch("Adam", {}, START, GRADIENTS[:1])[1], refopt.RMSprop)
