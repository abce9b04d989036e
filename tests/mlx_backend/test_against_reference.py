import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_backend as optim
import refopt
from conformance.checking import runner
from conformance.targets import open_targets
from mlx_backend.kernels.dtypes import from_numpy, to_numpy
from tests.mlx_backend.helpers import on

# Each further target needs its own runs of g++, so those are among the slow tests.
TARGETS = open_targets("mlx_backend")[:1]
TARGETS[0].hasten()
CASES = [c for c in runner.select() if not TARGETS[0].lacks(c) and "million" not in c.id]


@pytest.mark.parametrize("subject", dict.fromkeys(case.subject for case in CASES))
def test_golden_records(subject):
    results = [
        r
        for target in TARGETS
        for r in runner.check(target, [c for c in CASES if c.subject == subject])
    ]
    assert {r.case.id: r.message for r in results if r.status != "passed"} == {}


@pytest.mark.parametrize("device", ["cpu", "graph", "metal-simulator"])
@settings(max_examples=15)
@given(
    st.lists(
        st.sampled_from([(), (0,), (1,), (3,), (7,), (2, 3), (2, 3), (40_000,)]),
        min_size=1,
        max_size=130,
    ),
    st.sampled_from([{}, {"max_grad_norm": 1.0}, {"max_tensor_norm": 0.5}]),
    st.integers(0, 99),
)
def test_packing_and_coming_and_going_change_nothing(device, shapes, limits, seed):
    rng = np.random.default_rng(seed)
    expected = {
        str(i): rng.standard_normal(shape).astype("f") if shape else np.ones((), "f")
        for i, shape in enumerate(shapes)
    }
    reference, state = (
        refopt.Optimizer(refopt.AdamW(0.1), clipping=refopt.Clipping(**limits)),
        refopt.OptimizerState(),
    )
    optimizer, got = optim.AdamW(0.1, **limits), {k: from_numpy(x) for k, x in expected.items()}
    for share in (0.9, 0.9, 1):
        gradients = {
            k: np.asarray(rng.uniform(1, 2, x.shape), "f")
            for k, x in expected.items()
            if rng.random() < share
        }
        expected, state = reference.step(expected, gradients, state)
        with on(device):
            got |= optimizer.apply_gradients({k: from_numpy(g) for k, g in gradients.items()}, got)
    for path, x in expected.items():
        np.testing.assert_allclose(to_numpy(got[path]), x, atol=2e-6, strict=True)


@pytest.mark.parametrize("rule", ["Muon", "Adafactor", "Twiddle"])
def test_a_stack_of_matrices_steps_as_each_would_alone(rule):
    parameters = {
        str(i): mx.random.normal((3, 6), key=mx.random.key(i)) * (i + 1) for i in range(3)
    }
    together = getattr(optim, rule)(0.1).apply_gradients(
        {k: x * x for k, x in parameters.items()}, parameters
    )
    for path, x in parameters.items():
        np.testing.assert_allclose(
            together[path], getattr(optim, rule)(0.1).apply_gradients(x * x, x), atol=1e-5
        )


@pytest.mark.parametrize("device", ["cpu", "graph"])
@pytest.mark.parametrize(
    ("rule", "switches"),
    [
        ("AdamW", {"amsgrad": True, "max_after_correction": True}),
        ("AdamW", {"eps_hat": True, "betas": (0.5, 0.5)}),
        ("RMSprop", {"bias_correction": True, "initial_accumulator_value": 1.0, "alpha": 0.25}),
        ("RMSprop", {"bias_correction": True, "centered": True, "eps_inside_root": True}),
    ],
)
def test_a_floor_for_eps_goes_with_the_other_switches(device, rule, switches):
    chosen = {"learning_rate": 0.25, "eps": 1.0, "eps_as_floor": True} | switches
    reference, optimizer = getattr(refopt, rule)(**chosen), getattr(optim, rule)(**chosen)
    expected = np.ones(32)
    state, got = reference.init(expected), mx.ones(32)
    for gradient in 2 * np.random.default_rng(0).standard_normal((4, 32), np.float32):
        expected, state = reference.step(expected, gradient.astype(float), state)
        with on(device):
            got = optimizer.apply_gradients(mx.array(gradient), got)
    np.testing.assert_allclose(got, expected, atol=2e-5)
