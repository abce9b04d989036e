"""The claims of docs/learn/manifolds.md."""

import numpy as np
from numpy.linalg import norm
from pytest import approx

from docs.figures import manifolds
from docs.figures.manifolds import BALL, BEST, PULL, SPHERE, degrees

X, Y, M = np.array([0.5, -0.2]), np.array([0.1, 0.7]), np.array([0.3, 0.4])


def conformal_factor(x):
    return 2 / (1 - x @ x)


def test_only_riemannian_adam_finds_the_minimum_on_the_circle():
    plain, normalized, riemannian = manifolds.circle_paths().values()
    assert norm(plain[-1]) > 9
    assert degrees(normalized[-1]) == approx(45, abs=0.1)
    assert degrees(np.array([BEST, riemannian[-1]])) == approx(18.4, abs=0.1)
    assert norm(riemannian, axis=1) == approx(1)


def test_the_drawn_vectors_are_tangent_where_they_stand():
    at = manifolds.one_step()
    assert [at["r"] @ at["x"], at["carried"] @ at["y"], norm(at["y"])] == approx([0, 0, 1])
    assert abs(at["r"] @ at["y"]) > 0.4


def test_the_marks_are_equally_far_apart_but_look_crowded():
    marks = manifolds.unit_marks()
    assert BALL.distance(marks[:-1], marks[1:]) == approx(1)
    assert np.all(np.diff(norm(marks, axis=1), 2) < 0)


def test_riemannian_adam_follows_the_geodesic_toward_the_centre():
    path, geodesic = manifolds.disk_path(), manifolds.geodesic()
    assert geodesic[:, 1].min() < 0.35 < manifolds.DISK_START[1]
    assert norm(path[:, None] - geodesic, axis=-1).min(axis=1).max() < 0.06
    assert path[-1] == approx(manifolds.DISK_TARGET, abs=1e-3)


def test_the_formulas_for_the_ball_are_those_of_the_code():
    top = (1 + 2 * X @ Y + Y @ Y) * X + (1 - X @ X) * Y
    assert BALL.mobius_add(X, Y) == approx(top / (1 + 2 * X @ Y + (X @ X) * (Y @ Y)))
    move = np.tanh(conformal_factor(X) * norm(M) / 2) * M / norm(M)
    assert BALL.exp(X, M) == approx(BALL.mobius_add(X, move))
    assert BALL.retract(X, M) == approx(X + M)


def test_transport_is_the_gyration_and_a_change_of_scale():
    gyration = complex(*BALL.mobius_add(Y, -X)) / complex(*BALL.mobius_add(-X, Y))
    expected = conformal_factor(X) / conformal_factor(Y) * gyration * complex(*M)
    assert abs(gyration) == approx(1)
    assert complex(*BALL.transport(X, Y, M)) == approx(expected)


def test_exercise_1_riemannian_gradients():
    gradients = SPHERE.riemannian_gradient(np.array([[0, 1], BEST, -BEST]), -PULL)
    assert gradients == approx(np.array([[-3, 0], [0, 0], [0, 0]]))


def test_exercise_2_the_retraction_falls_short():
    x, u = np.eye(2)
    assert degrees(np.array([SPHERE.retract(x, u), SPHERE.exp(x, u)])) == approx([45, 57.3], 1e-3)


def test_exercise_3_gradients_shrink_near_the_rim():
    centre, rim = norm(BALL.riemannian_gradient(np.array([[0, 0], [0.99, 0]]), M), axis=1)
    assert centre / rim == approx(2525, abs=0.5)


def test_exercise_4_distances_add_along_a_line():
    half = np.array([0.5, 0.0])
    twice = BALL.mobius_add(half, half)
    assert twice == approx([0.8, 0])
    assert BALL.distance(np.zeros(2), np.array([half, twice])) == approx(np.log([3, 9]))
