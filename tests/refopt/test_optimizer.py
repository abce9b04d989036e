import numpy as np
import pytest

import refopt
from refopt import Group, Optimizer, RowGradient
from tests.support import same_bits


def test_a_late_parameter_counts_its_own_steps_and_the_schedule_counts_all():
    optimizer = Optimizer(refopt.Adam(eps=0), schedule=lambda k: 0.1 * k)
    params = {"a": [np.zeros(1)], "step": np.zeros(1), "empty": {}}
    state = optimizer.init({"a": params["a"]})
    for _ in range(3):
        params, state = optimizer.step(params, {"a": [np.ones(1)]}, state)
    params, state = optimizer.step(params, {"step": np.ones(1)}, state)
    assert [*params["a"][0], *params["step"]] == pytest.approx([-0.3, -0.3])
    assert (state.step, state.parameters["a.0"].step, state.parameters["step"].step) == (4, 3, 1)


def test_the_first_matching_group_and_manifold_count():
    sphere = refopt.Sphere()
    groups = (Group("b", refopt.SGD, lr_scale=2), Group(lambda path, x: path in "bc", eps=1.0))
    optimizer = Optimizer(
        refopt.RiemannianAdam(0.25, eps=0), groups=groups, manifolds={"a": sphere}
    )
    params = dict.fromkeys("abcd", np.array([1.0, 0.0]))
    new, _ = optimizer.step(params, dict.fromkeys("abcd", np.ones(2)), optimizer.init(params))
    assert sphere.contains(new["a"])
    assert [new[k][1] for k in "bcd"] == pytest.approx([-0.5, -0.125, -0.25])


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (Optimizer(refopt.SGD(), groups=(Group("*.bais"),)), r"'\*.bais' matches no parameter"),
        (Optimizer(refopt.RiemannianSGD(), manifolds={"v": refopt.Sphere()}), "'v' matches no"),
        (Optimizer(refopt.SGD(), manifolds={"w": refopt.Sphere()}), "which SGD ignores"),
        (
            Optimizer(refopt.RiemannianSGD(), manifolds={"w": refopt.Sphere()}),
            "parameter 'w': 1 starting",
        ),
    ],
)
def test_patterns_and_starting_points_are_checked(optimizer, words):
    with pytest.raises(ValueError, match=words):
        optimizer.init({"w": np.ones(2)})


@pytest.mark.parametrize(
    ("gradients", "error", "words"),
    [
        ({"v": np.ones((3, 2))}, ValueError, "gradient for 'v', but no such parameter"),
        ({"w": np.ones(2)}, ValueError, "parameter 'w': the gradient has shape"),
        ({"w": RowGradient(np.array([-1]), np.ones((1, 2)))}, IndexError, "row -1"),
        ({"w": RowGradient(np.array([0.0]), np.ones((1, 2)))}, TypeError, "integers"),
        ({"w": RowGradient(np.array([0]), np.ones((2, 2)))}, ValueError, "does not fit"),
    ],
)
def test_bad_gradients_are_named(gradients, error, words):
    with pytest.raises(error, match=words):
        Optimizer(refopt.SGD()).step({"w": np.ones((3, 2))}, gradients, refopt.OptimizerState())


def test_repeated_rows_are_summed_and_idle_rows_stand_still():
    rule, x = refopt.SGD(1.0, momentum=0.5, weight_decay=0.5), np.ones((3, 1))
    x, state = rule.step(x, RowGradient(np.array([2, 0, 2]), np.ones((3, 1))), rule.init(x))
    assert x.ravel().tolist() == [-0.5, 1, -1.5]
    assert state.velocity.ravel().tolist() == [1.5, 0, 2.5]


def test_a_skipped_step_changes_only_its_own_count():
    optimizer = Optimizer(refopt.Adam(), clipping=refopt.Clipping(max_grad_norm=1.0))
    params, state = optimizer.step({"w": np.ones(2)}, {"w": np.ones(2)}, refopt.OptimizerState())
    new, skipped = optimizer.step(params, {"w": np.array([np.inf, 1])}, state)
    assert same_bits([new, skipped.parameters, skipped.step], [params, state.parameters, 1])
    assert skipped.skipped_steps == 1
