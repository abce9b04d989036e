"""The claims that the reference pages make in their pictures and definitions."""

import numpy as np
import pytest

import refopt
from docs.figures import reference


def test_shampoo_ends_closer_to_the_minimum_than_adam_and_soap_much_closer():
    adam, shampoo, soap = (
        np.linalg.norm(reference.path(reference.IN_THE_VALLEY[name])[-1])
        for name in ("Adam", "Shampoo", "SOAP")
    )
    assert shampoo < 0.8 * adam and soap < 0.2 * adam


def test_only_the_error_of_float32_angles_grows_with_the_position():
    per_position = reference.rotary_errors("float32") / reference.POSITIONS
    assert np.all((per_position > 2e-8) & (per_position < 2e-7))
    assert reference.rotary_errors("exact").max() < 1e-6


def test_muon_leaves_a_tiny_singular_value_far_below_one():
    tiny = refopt.Muon().orthogonalize(np.diag([1.0, 1e-5]))[1, 1]
    assert tiny == pytest.approx(485e-5, rel=1e-3)


def test_the_balls_addition_and_transport_are_as_defined():
    c = 0.7
    ball = refopt.PoincareBall(c)
    x, y, v = np.random.default_rng(0).uniform(-0.4, 0.4, (3, 3))

    def add(a, b):
        numerator = (1 + 2 * c * a @ b + c * b @ b) * a + (1 - c * a @ a) * b
        return numerator / (1 + 2 * c * a @ b + c**2 * (a @ a) * (b @ b))

    def gyration(a, b, w):
        return add(-add(a, b), add(a, add(b, w)))

    assert ball.mobius_add(x, y) == pytest.approx(add(x, y))
    assert gyration(x, y, add(y, x)) == pytest.approx(add(x, y))
    ratio_of_factors = (1 - c * y @ y) / (1 - c * x @ x)
    assert ball.transport(x, y, v) == pytest.approx(gyration(y, -x, v) * ratio_of_factors)
