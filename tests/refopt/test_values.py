"""Complex parameters, a momentum that comes and goes, and squares that underflow."""

from dataclasses import replace

import numpy as np
import pytest

import refopt
from refopt.registry import rules
from tests.support import ELEMENTWISE, same_bits, settings_for


def pairs(z):
    return np.stack([z.real, z.imag], -1)


@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 2)])
def test_a_complex_parameter_steps_as_pairs_of_reals(name, dtype, shape):
    rule, rng = rules()[name](0.1, **settings_for(name)), np.random.default_rng(0)
    z, g = (rng.standard_normal((2, *shape, 2)) @ [1, 1j]).astype(dtype)
    new, state = rule.step(z, g, rule.init(z))
    assert (new.dtype, new.shape) == (dtype, shape)
    assert same_bits([pairs(new), state], list(rule.step(pairs(z), pairs(g), rule.init(pairs(z)))))


@pytest.mark.parametrize("limit", ["max_grad_norm", "max_tensor_norm", "max_grad_value"])
def test_complex_gradients_are_clipped_as_pairs_also_by_rows(limit):
    optimizer = refopt.Optimizer(refopt.SGD(0.5, 0.5), clipping=refopt.Clipping(**{limit: 2.0}))
    z = np.array([3 + 4j, 1 - 1j], "complex64")

    def step(form):
        parameters = {"dense": form(z), "table": form(z)}
        gradients = {"dense": form(z), "table": refopt.RowGradient(np.array([1, 1]), form(z))}
        return optimizer.step(parameters, gradients, optimizer.init(parameters))

    new, state = step(np.asarray)
    assert same_bits([{path: pairs(x) for path, x in new.items()}, state], list(step(pairs)))


@pytest.mark.parametrize("name", ["Muon", "Adafactor", "Twiddle", "RiemannianAdam"])
def test_other_rules_refuse_a_complex_parameter(name):
    rule, z = rules()[name](**settings_for(name)), np.eye(2, dtype=complex)
    with pytest.raises(TypeError, match=f"'w': this {name} .* no complex"):
        refopt.Optimizer(rule).init({"w": z})
    with pytest.raises(TypeError, match="no complex"):
        rule.step(z, z, rule.init(z.real))


def test_a_real_parameter_refuses_a_complex_gradient():
    with pytest.raises(TypeError, match="gradient has dtype complex128"):
        refopt.SGD().step(np.ones(1), np.ones(1, complex), refopt.SGD().init(np.ones(1)))


@pytest.mark.parametrize("kind", [refopt.SGD, refopt.RiemannianSGD])
@pytest.mark.parametrize("g", [np.ones(2), refopt.RowGradient(np.array([0]), np.ones(1))])
def test_a_velocity_starts_with_the_momentum_and_then_rests_without_it(kind, g):
    x, moves = np.zeros(2), []
    state = kind().init(x)
    for momentum in (0, 0.5, 0, 0.5):
        new, state = kind(1.0, momentum, dampening=0.5).step(x, g, state)
        moves.append(-new[0])
    assert moves == [1, 0.5, 1, 0.75]
    with pytest.raises(ValueError, match="the state holds"):
        kind().step(x, g, replace(state, velocity=np.zeros(3)))


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_a_stored_square_that_underflows_gives_no_huge_step(state_dtype):
    rule, x = refopt.Adam(1.0, eps=0, state_dtype=state_dtype), np.zeros(1, "f")
    _, state = rule.step(x, np.array([1e-25]), rule.init(x))
    assert abs(rule.step(x, np.array([1e-35]), state)[0]) < 1
