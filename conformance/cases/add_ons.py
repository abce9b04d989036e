"""Cases and mistakes for `cautious`, `cautious_decay`, `lookahead` and `ema`, on a few rules."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import refopt
from conformance.cases.adam import LOUD
from conformance.protocol.case import Case
from conformance.suite import at_scale
from conformance.suite.crossed import SHAPE
from conformance.suite.in_practice import with_feature
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes
from refopt import add_ons, stepping

DECAY: dict[str, Any] = {"weight_decay": 1 / 2}
LOOKAHEAD: dict[str, Any] = {"lookahead": (3, 1 / 4)}
EMA: dict[str, Any] = {"ema": 3 / 4, "evaluates": True}

MISTAKES = [
    *mistakes_in(
        add_ons.cautious_step,
        ("cautious-ignored", "`cautious` has no effect.", "if rule.cautious:", "if False:"),
        (
            "cautious-mask-inverted",
            "A cautious step keeps the moves that go uphill, and drops the others.",
            "np.sign(u) * g > 0",
            "np.sign(u) * g < 0",
        ),
        (
            "cautious-coasts",
            "In a cautious step, an element whose gradient is zero still moves.",
            " | (g == 0)",
            "",
        ),
        (
            "cautious-masks-decay",
            "The cautious mask also acts on the weight decay.",
            "(mask - 1) * u",
            "(mask - 1) * (new - x)",
        ),
        (
            "cautious-rescaling-swapped",
            'The mask is divided by its mean with cautious=True, or not with "rescaled".',
            "== 'rescaled'",
            "!= 'rescaled'",
        ),
        (
            "cautious-mean-per-row",
            "The mask is divided by its mean over a row, and not over the parameter.",
            "max(np.mean(mask),",
            "np.maximum(np.mean(mask, -1, keepdims=True),",
        ),
        (
            "cautious-divides-by-zero",
            "The mask is divided by its mean even where no element moves.",
            "LEAST_SHARE",
            "0",
        ),
        (
            "cautious-decay-ignored",
            "`cautious_decay` has no effect.",
            "if rule.cautious_decay:",
            "if False:",
        ),
        (
            "cautious-decay-inverted",
            "The elements that move toward zero are spared the decay, and not the others.",
            "np.sign(u) * x > 0",
            "np.sign(u) * x < 0",
        ),
        (
            "cautious-decay-by-gradient",
            "Which elements decay is decided by the gradient, and not by the rule's move.",
            "np.sign(u) * x > 0",
            "np.sign(g) * x < 0",
        ),
    ),
    *mistakes_in(
        add_ons.step_with_add_ons,
        (
            "lookahead-ignored",
            "`lookahead` has no effect.",
            "if rule.lookahead and",
            "if False and",
        ),
        (
            "lookahead-counts-from-zero",
            "The weights are drawn back in steps 1, k + 1 and so on, and not in steps k and 2k.",
            "state.step %",
            "(state.step - 1) %",
        ),
        (
            "lookahead-shares-swapped",
            "The slow weights go the share 1 − alpha of the way, and not alpha.",
            "rule.lookahead[1]",
            "(1 - rule.lookahead[1])",
        ),
        (
            "lookahead-slow-weights-stay",
            "The parameter is drawn back, but the slow weights never move.",
            "x = slow = slow",
            "x = slow",
        ),
        (
            "lookahead-fast-weights-run-on",
            "The slow weights move, but the parameter is not drawn back to them.",
            "x = slow = slow",
            "slow = slow",
        ),
        (
            "ema-shares-swapped",
            "The decay of `ema` is taken as the weight of the new value.",
            "(1 - rule.ema)",
            "rule.ema",
        ),
    ),
    *mistakes_in(
        stepping._first_state,
        (
            "ema-starts-at-zero",
            "The average of `ema` starts at zero, and not at the parameter.",
            "is None else x",
            "is None else 0 * x",
        ),
    ),
    *mistakes_in(
        stepping.checked_evaluation,
        (
            "ema-off-the-manifold",
            "The average of points on a manifold is not projected back onto it.",
            "rule.projected(state.ema)",
            "state.ema",
        ),
    ),
]


def _rescaled(case: Case) -> Case:
    """Most libraries have only one of the two forms, so each is a feature of its own."""
    return replace(case, needs=sorted({*case.needs, "cautious-rescaled"} - {"cautious"}))


def _cautious(r: Recipes) -> Iterator[Case]:
    catches = "cautious-ignored cautious-mask-inverted cautious-coasts cautious-rescaling-swapped"
    yield r.case(
        "cautious", f"{catches} cautious-masks-decay", steps=6, rough=True, cautious=True, **DECAY
    )
    catches = "cautious-decay-ignored cautious-decay-inverted cautious-decay-by-gradient"
    yield r.case("cautious-decay", catches, steps=6, cautious_decay=True, **DECAY)


def _rescaling(r: Recipes) -> Iterator[Case]:
    """The mean is each parameter's own, though several of one shape may step together."""
    catches = "cautious-rescaling-swapped cautious-mean-per-row cautious-divides-by-zero"
    case = r.case("cautious-rescaled", catches, shapes=[SHAPE] * 3, steps=5, cautious="rescaled")
    case.request["steps"][2]["gradients"]["w1"] *= 0
    yield _rescaled(case)


def _lookahead(r: Recipes) -> Case:
    catches = "lookahead-ignored lookahead-counts-from-zero lookahead-shares-swapped"
    catches += " lookahead-slow-weights-stay lookahead-fast-weights-run-on"
    # A parameter that joins late is drawn back after its own k steps.
    settings: dict[str, Any] = {"shapes": [SHAPE] * 2, "steps": 8, "joins": 1, "omitted": ["state"]}
    return r.case("lookahead", catches, **settings, **LOOKAHEAD)


def _ema(r: Recipes) -> Case:
    catches = "ema-shares-swapped ema-starts-at-zero evaluation-ignored"
    return r.case("ema", catches, shapes=[SHAPE] * 2, steps=4, joins=2, **EMA)


def _together(r: Recipes) -> Iterator[Case]:
    """The order of the add-ons shows only where they meet."""
    every: dict[str, Any] = {"cautious": True, "cautious_decay": True} | DECAY | LOOKAHEAD | EMA
    climbing = r.case("add-ons-maximize", "maximize-ignored", steps=7, **every)
    yield with_feature(climbing, "maximize", maximize=True)
    yield r.case("add-ons-reloaded", "state-lost-on-load", steps=7, reloads=4, **every)
    yield r.case("add-ons-step-9", "lookahead-slow-weights-stay", t=9, steps=2, **every)
    yield r.case("add-ons-float64", "float32-arithmetic", dtype="float64", steps=4, **every)
    yield r.case(
        "add-ons-bfloat16",
        "dtype-promoted",
        dtype="bfloat16",
        rate=1,
        steps=4,
        needs=["residual"],
        omitted=["state"],
        **every,
    )
    vectors = [(0, (length,)) for length in at_scale.SOME]
    yield at_scale.large(r, "add-ons-edges", "chunk-tail-skipped", vectors, steps=4, **every)


def cases() -> list[Case]:
    adamw, sgd = Recipes(refopt.AdamW, LOUD), Recipes(refopt.SGD, {"momentum": 3 / 4})
    lion = Recipes(refopt.Lion, {"betas": (7 / 8, 7 / 8)})
    sphere = Recipes(refopt.RiemannianAdam, LOUD).on(refopt.Sphere(), (3, 5))
    adafactor = Recipes(refopt.Adafactor, {"relative_step": False, "min_dim_to_factor": 2})
    long = [(0, (69_635,)), (1, (2051,))]
    patterns = [(at_scale.ENTRIES,)] * 2
    return [
        *(case for r in (adamw, sgd, lion) for case in _cautious(r)),
        *(case for r in (adamw, lion) for case in _rescaling(r)),
        *(make(r) for r in (adamw, sgd, adafactor) for make in (_lookahead, _ema)),
        *_together(adamw),
        _rescaled(
            at_scale.large(
                adamw,
                "cautious-rescaled-edges",
                "chunk-tail-skipped",
                long,
                patterns,
                3,
                cautious="rescaled",
                omitted=["state"],
            )
        ),
        sgd.case(
            "lookahead-evaluation", "evaluation-ignored", steps=5, evaluates=True, **LOOKAHEAD
        ),
        sphere.case("sphere/ema", "ema-off-the-manifold", steps=4, **EMA),
    ]
