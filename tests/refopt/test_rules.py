import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refopt
from refopt.registry import rules
from tests.support import EUCLIDEAN, same_bits, settings_for


def run(rule, x, gradients, rates=None):
    x = np.array(x, float)
    state = rule.init(x)
    for i, g in enumerate(gradients):
        rule = dataclasses.replace(rule, learning_rate=rates[i]) if rates else rule
        x, state = rule.step(x, np.full(x.shape, g, float), state)
    return x


@pytest.mark.parametrize(
    ("rule", "start", "gradients", "expected"),
    [
        (refopt.Adam(0.1), 1, [1], 0.9),
        (refopt.Adam.like("mlx", 0.1), 1, [1], 0.683772),
        (refopt.Adamax(1.0), 0, [1e-3], -0.99999),
        (refopt.Adamax.like("mlx", 1.0), 0, [1e-3], -0.099999),
        (refopt.RMSprop(1.0, eps=0.01), 0, [0.1], -5),
        (refopt.RMSprop.like("optax", 1.0, 0.99, 0.01), 0, [0.1], -0.995037),
        (refopt.Adam(1.0, amsgrad=True), 0, [1, 0], -1.669723),
        (refopt.Adam.like("optax", 1.0, amsgrad=True), 0, [1, 0], -(1 + 0.09 / 0.19)),
        (refopt.Adam(1.0, eps=1e-7), 0, [1e-6], -0.909091),
        (refopt.Adam.like("Keras", 1.0), 0, [1e-6], -0.240253),
        (refopt.SGD(0.1, 0.9, dampening=0.5), 0, [1], -0.1),
        (refopt.SGD.like("mlx", 0.1, 0.9, dampening=0.5), 0, [1], -0.05),
        (refopt.SGD.like("luma", 1.0, 0.5, dampening=0.5, nesterov=True), 0, [1], -0.75),
        (refopt.SGD.like("burn", 1.0, 0.9), 0, [1, 1], -2.8),
        (refopt.RiemannianSGD(1.0, 0.9), 0, [1], -1),
        (refopt.Adam(1.0, eps=0, lr_decay=1.0), 0, [1, 1, 1], -(1 + 1 / 2 + 1 / 3)),
        (refopt.RiemannianAdam.like("manopt-rs", 1.0, eps=1e-7), 0, [1e-6], -0.240253),
    ],
)
def test_known_values(rule, start, gradients, expected):
    assert run(rule, [start], gradients) == pytest.approx(expected, abs=1e-6)


def test_keras_keeps_the_rate_in_the_velocity():
    assert run(refopt.SGD.like("keras", momentum=0.9), [0], [1, 1], [0.1, 0.01]) == pytest.approx(
        -0.2
    )
    assert run(refopt.SGD(momentum=0.9), [0], [1, 1], [0.1, 0.01]) == pytest.approx(-0.119)


def test_muon_treats_a_convolution_as_its_flattened_matrix():
    g, rule = np.random.default_rng(0).standard_normal((64, 9)), refopt.Muon(1.0)
    flat, kernel = (
        run(rule, np.zeros(shape), [g.reshape(shape)]) for shape in [(64, 9), (64, 3, 3, 1)]
    )
    np.testing.assert_allclose(kernel.reshape(64, 9), flat)


def test_muon_only_decays_under_a_zero_gradient():
    np.testing.assert_allclose(
        run(refopt.Muon(0.02, weight_decay=0.01), np.eye(3), [0]), 0.9998 * np.eye(3)
    )


@pytest.mark.parametrize("name", rules())
@given(seed=st.integers(0, 99), dtype=st.sampled_from(["float32", "float64"]))
def test_a_step_is_pure_and_keeps_the_dtype(name, seed, dtype):
    rule, rng = rules()[name](**settings_for(name)), np.random.default_rng(seed)
    x, g = (refopt.Sphere().random((3, 4), rng).astype(dtype) for _ in range(2))
    x, state = rule.step(x, g, rule.init(x))
    before = [
        x.copy(),
        g.copy(),
        dataclasses.replace(state, **{k: m.copy() for k, m in state.arrays().items()}),
    ]
    new, new_state = rule.step(x, g, state)
    assert same_bits(before, [x, g, state])
    assert (new.dtype, new_state.step) == (dtype, 2)
    assert not np.array_equal(new, x)


@pytest.mark.parametrize("name", EUCLIDEAN)
@pytest.mark.parametrize("shape", [(), (0,), (2, 0)])
def test_scalars_and_empty_arrays(name, shape):
    rule, x = rules()[name](**settings_for(name)), np.ones(shape)
    new, state = rule.step(x, x, rule.init(x))
    assert (new.shape, state.step) == (shape, 1)


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: refopt.Adam(-1), ValueError, "learning_rate must lie in"),
        (lambda: refopt.Adam(float("nan")), ValueError, "learning_rate"),
        (lambda: refopt.Adam("0.1"), TypeError, "learning_rate"),
        (lambda: refopt.Adam(betas=(0.9, 1.0)), ValueError, r"betas\[1\]"),
        (lambda: refopt.Adam(betas=(0.9,)), ValueError, "betas must have 2"),
        (lambda: refopt.Adam(amsgrad="no"), TypeError, "amsgrad"),
        (lambda: refopt.Adam.like("pytorch"), ValueError, "Did you mean torch"),
        (lambda: refopt.Lion.like("torch"), ValueError, "dialect of Lion"),
        (lambda: refopt.Adafactor(state_dtype="int8"), ValueError, "elementwise"),
        (lambda: refopt.RMSprop(centered=True, state_dtype="int8"), ValueError, "centered"),
        (lambda: refopt.PoincareBall(c=0), ValueError, "c must lie in"),
        (lambda: refopt.RiemannianAdam(manifold="sphere"), TypeError, "manifold"),
        (lambda: refopt.Adam().init(np.arange(3)), TypeError, "dtype int64"),
        (
            lambda: run(refopt.RiemannianAdam(manifold=refopt.Sphere()), [1, 1], []),
            ValueError,
            "not on Sphere",
        ),
        (
            lambda: refopt.RiemannianSGD(manifold=refopt.Sphere()).init(np.ones(1, "f2")),
            TypeError,
            "float16",
        ),
        (lambda: refopt.Twiddle().init(np.ones(3)), ValueError, "pairs"),
    ],
)
def test_bad_settings_are_named(build, error, words):
    with pytest.raises(error, match=words):
        build()


def test_bad_arguments_of_a_step_are_named():
    rule, x = refopt.Adam(), np.ones((2, 3))
    with pytest.raises(ValueError, match=r"gradient has shape \(3,\)"):
        rule.step(x, x[0], rule.init(x))
    with pytest.raises(TypeError, match="needs AdamState, got LionState"):
        rule.step(x, x, refopt.Lion().init(x))
    with pytest.raises(ValueError, match="max_exp_avg_sq"):
        refopt.Adam(amsgrad=True).step(x, x, rule.init(x))


def test_a_dialect_reaches_the_manifold_unless_it_was_set():
    like = refopt.RiemannianAdam.like
    assert like("geoopt", manifold=refopt.Stiefel()).manifold.retraction == "qr"
    assert like("geoopt", manifold=refopt.PoincareBall()).manifold.margin == 4e-3
    assert like("geoopt", manifold=refopt.PoincareBall(margin=0.1)).manifold.margin == 0.1
