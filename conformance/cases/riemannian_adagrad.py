"""Cases and mistakes for Riemannian Adagrad."""

import refopt
from conformance.protocol.case import Case
from conformance.suite import at_scale, battery, in_practice
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = mistakes_in(
    refopt.RiemannianAdagrad.step,
    (
        "radagrad-euclidean-norm",
        "The sum uses the Euclidean gradient's norm.",
        "manifold.squared_lengths(x, r)",
        "np.sum(g * g, tuple(range(-manifold.POINT_AXES, 0)), keepdims=True)",
    ),
    ("radagrad-lr-decay-ignored", "lr_decay has no effect.", "(t - 1) * self.lr_decay", "0"),
)


def cases() -> list[Case]:
    ball = Recipes(refopt.RiemannianAdagrad, {"eps": 1 / 16}).on(refopt.PoincareBall(), (3, 5))
    return [
        *battery.trajectories(ball, "poincare-ball/"),
        *at_scale.rows(ball, "poincare-ball/", 5),
        in_practice.row_gradient(ball),
        *battery.noisy_runs(
            ball.on(refopt.Lorentz(k=4), (3,)),
            [(3,), (2, 2, 4)],
            {"weight_decay": 1 / 8},
            prefix="lorentz/",
        ),
        ball.case("poincare-ball/lr-decay", "radagrad-lr-decay-ignored", steps=3, lr_decay=1 / 2),
        ball.case("sphere/sum", "radagrad-euclidean-norm", steps=3, manifold=refopt.Sphere()),
    ]
