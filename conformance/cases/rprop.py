"""Cases and mistakes for Rprop."""

import refopt
from conformance.protocol.case import Case
from conformance.suite.essential import essential
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes

LOUD = {"etas": (1 / 4, 3 / 2), "step_sizes": (1 / 64, 8.0)}

MISTAKES = mistakes_in(
    refopt.Rprop.step,
    (
        "rprop-moves-after-flip",
        "An element whose sign has flipped moves, where it should rest for one step.",
        "g = np.where(agreement < 0, 0.0, g)",
        "pass",
    ),
    (
        "rprop-flip-remembered",
        "After a flip, prev is not set to 0, so the next step changes the size again.",
        "prev=g",
        "prev=np.where(agreement < 0, -state.prev, g)",
    ),
    (
        "rprop-zero-counts-as-agreement",
        "A step size grows when a gradient is 0, as the one before the first step is.",
        "agreement > 0",
        "agreement >= 0",
    ),
    (
        "rprop-old-size",
        "The step has the size from before it was adapted.",
        "x - s * np.sign(g)",
        "x - state.step_size * np.sign(g)",
    ),
    (
        "rprop-unbounded",
        "The step sizes are not kept within their limits.",
        "np.minimum(np.maximum(s, self.step_sizes[0]), self.step_sizes[1])",
        "s",
    ),
    (
        "rprop-one-step-late",
        "Each step makes the move that the previous one worked out.",
        "x - s * np.sign(g)",
        "x - np.where(agreement < 0, 0.0, state.step_size * np.sign(state.prev))",
    ),
)


def cases() -> list[Case]:
    r = Recipes(refopt.Rprop, LOUD, reads_rate_once=True)
    return [
        *essential(r),
        r.case(
            "flips",
            "rprop-moves-after-flip rprop-flip-remembered rprop-zero-counts-as-agreement rprop-old-size rprop-one-step-late",
            steps=4,
        ),
        r.case("limits", "rprop-unbounded", steps=4, step_sizes=(1 / 8, 5 / 16)),
    ]
