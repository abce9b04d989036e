"""Cases and mistakes for narrow state and stochastic rounding. The arithmetic here is exact."""

from typing import Any

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes, generator
from refopt import narrow

MISTAKES = [
    *mistakes_in(
        narrow.round_stochastically,
        (
            "narrow-rounded-to-nearest",
            "Values are rounded to nearest, so a second moment never decays.",
            "random >> 32 - dropped",
            "1 << dropped - 1",
        ),
    ),
    *mistakes_in(
        narrow.random_bits,
        (
            "narrow-same-bits-every-step",
            "The random bits do not depend on the step.",
            "step ^ stream_of(name)",
            "1 ^ stream_of(name)",
        ),
    ),
    *mistakes_in(
        narrow.Blocks.encode,
        (
            "int8-small-moment-zeroed",
            "A small second moment beside a large one decodes to zero.",
            "255 - below_top, 1",
            "255 - below_top, 0",
        ),
        (
            "int8-one-scale",
            "The whole tensor shares one top, not each block of 64.",
            ".max(axis=1)",
            ".max(axis=1) * 0 + level.max()",
        ),
    ),
]


def cases() -> list[Case]:
    rng = generator("narrow")
    # Eleven bits, so that float32 holds every square and sum below.
    g = rng.integers(1024, 2048, 70) * rng.choice([-1, 1], 70) * 2.0 ** rng.integers(-30, -9, 70)
    sgd = Recipes(refopt.SGD, {"momentum": 1 / 2}, subject="Narrow")
    rmsprop = Recipes(refopt.RMSprop, {"alpha": 3 / 4}, subject="Narrow")
    rounded = "narrow-rounded-to-nearest narrow-same-bits-every-step"
    inputs: dict[str, Any] = {"x": np.ones(70), "g": g, "exact": ["state"]}
    coarse = rng.integers(64, 128, 70) / 128
    return [
        sgd.case(
            "bfloat16-state",
            rounded,
            steps=2,
            state_dtype="bfloat16",
            omitted=["parameters"],
            **inputs,
        ),
        sgd.case(
            "int8-first-moment",
            "int8-one-scale",
            steps=2,
            state_dtype="int8",
            omitted=["parameters"],
            **inputs,
        ),
        sgd.case(
            "int8-many-tensors",
            "int8-one-scale later-tensors-skipped",
            shapes=[(70,)] * 13,
            state_dtype="int8",
            omitted=["parameters"],
            **inputs,
        ),
        rmsprop.case(
            "int8-second-moment", "int8-small-moment-zeroed", state_dtype="int8", **inputs
        ),
        *(
            sgd.case(
                f"stochastic-{dtype}",
                rounded,
                dtype=dtype,
                x=np.ones(70),
                g=coarse,
                steps=2,
                rate=1 / 64,
                rounding="stochastic",
                exact=["parameters"],
            )
            for dtype in ("bfloat16", "float16")
        ),
    ]
