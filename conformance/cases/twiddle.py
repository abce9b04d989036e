"""Cases and mistakes for the twiddle rule."""

import refopt
from conformance.cases.adam import LOUD
from conformance.protocol.case import Case
from conformance.suite import at_scale, battery
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

MISTAKES = mistakes_in(
    refopt.Twiddle.step,
    (
        "twiddle-no-conjugate",
        "The angle gradient is Im(G·u), without the conjugate.",
        "* u_re - g[:, 0]",
        "* u_re + g[:, 0]",
    ),
    (
        "twiddle-not-normalized",
        "The twiddle is turned without being brought to the circle.",
        "(w / np.maximum(norm(w), self.TINY)).T",
        "w.T",
    ),
    (
        "twiddle-clipped-in-the-plane",
        "The Cartesian gradient is clipped where the angle gradient should be.",
        "self.clip(g[:, 1] * u_re - g[:, 0] * u_im)",
        "self.clip(g)[:, 1] * u_re - self.clip(g)[:, 0] * u_im",
    ),
    (
        "twiddle-precond-corrected",
        "diag_precond has bias correction. It must have none.",
        "np.sqrt(v) + self.eps",
        "np.sqrt(v / (1 - beta2 ** t)) + self.eps",
    ),
    (
        "twiddle-no-projection",
        "A Cartesian step does not return to the circle.",
        "if self.project",
        "if False",
    ),
    (
        "twiddle-always-projected",
        "A Cartesian step returns to the circle though project is off.",
        "if self.project",
        "if True",
    ),
    ("twiddle-angles-ignored", "on_angles has no effect.", "(not self.on_angles)", "True"),
    ("twiddle-undamped", "The Gauss–Newton step has no damping.", "a * a + self.damping", "a * a"),
)


def cases() -> list[Case]:
    r = Recipes(refopt.Twiddle, LOUD, shape=(24,))
    return [
        *battery.trajectories(r, "adam/"),
        *at_scale.rows(r, "adam/", 2),
        *battery.late_steps(r, "adam/"),
        *battery.noisy_runs(r, [(8,), (8,), (2, 3, 2)], {"grad_clip": 2.0}, prefix="adam/"),
        r.case("adam/angles", "twiddle-no-conjugate twiddle-not-normalized t-off-by-one"),
        r.case(
            "adam/pair",
            "twiddle-clipped-in-the-plane",
            shapes=[(24,), (24,)],
            steps=3,
            grad_clip=1.0,
        ),
        r.case("adam/save-and-load", "state-lost-on-load", steps=4, reloads=2),
        r.case("diag-precond", "twiddle-precond-corrected", steps=3, method="diag_precond"),
        r.case("sgd", "twiddle-no-projection", steps=2, method="sgd", grad_clip=1.0),
        r.case("sgd-unprojected", "twiddle-always-projected", method="sgd", project=False),
        r.case("sgd-on-angles", "twiddle-angles-ignored", steps=2, method="sgd", on_angles=True),
        r.case("gauss-newton", "twiddle-undamped", method="gauss_newton", damping=1 / 4),
    ]
