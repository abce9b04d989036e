"""Cases and mistakes for schedules."""

from typing import Any

import numpy as np

from conformance.protocol.case import Case
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import call, option_names
from refopt import schedules

MISTAKES = [
    *mistakes_in(
        schedules.exponential_decay,
        (
            "schedule-counts-from-one",
            "The first step sees k = 1. It must see 0.",
            "** k",
            "** (k + 1)",
        ),
    ),
    *mistakes_in(
        schedules.step_decay, ("step-decay-smooth", "The exponent is not rounded down.", "//", "/")
    ),
    *mistakes_in(
        schedules.linear_schedule,
        ("linear-overshoots", "The line goes on after its last step.", "min(k, steps)", "k"),
    ),
    *mistakes_in(
        schedules.cosine_decay,
        (
            "cosine-climbs-again",
            "The cosine climbs again after its last step.",
            "min(k, decay_steps)",
            "k",
        ),
    ),
    *mistakes_in(
        schedules.warmup_stable_decay,
        (
            "wsd-stable-includes-warmup",
            "The stable steps are counted from step 0, and not from the end of the warm-up.",
            "warmup_steps + stable_steps",
            "stable_steps",
        ),
        (
            "wsd-root-of-the-rest",
            "The decay follows √(1 − p), where it should follow 1 − √p.",
            "np.sqrt(p)",
            "1 - np.sqrt(1 - p)",
        ),
    ),
    *mistakes_in(
        schedules.join_schedules,
        (
            "joined-schedule-not-restarted",
            "A later schedule does not count from its own 0.",
            "k - [0, *boundaries][index]",
            "k",
        ),
    ),
]


def cases() -> list[Case]:
    warmup = {"name": "linear_schedule", "init": 0.0, "end": 0.5, "steps": 4}
    cosine = {"name": "cosine_decay", "init": 0.5, "decay_steps": 8, "end": 0.125}
    rows: list[tuple[dict[str, Any], str]] = [
        ({"name": "exponential_decay", "init": 0.5, "decay_rate": 0.9}, "schedule-counts-from-one"),
        (
            {"name": "step_decay", "init": 0.5, "decay_rate": 0.5, "step_size": 3},
            "step-decay-smooth",
        ),
        (warmup, "linear-overshoots"),
        (cosine, "cosine-climbs-again"),
        (
            {"name": "join_schedules", "schedules": [warmup, cosine], "boundaries": [4]},
            "joined-schedule-not-restarted",
        ),
    ]
    phases = {"name": "warmup_stable_decay", "peak": 0.5, "init": 0.0625, "end": 0.125}
    phases |= {"warmup_steps": 3, "stable_steps": 4, "decay_steps": 6}
    rows += [
        (phases, "wsd-stable-includes-warmup"),
        (phases | {"shape": "cosine"}, "wsd-stable-includes-warmup"),
        (phases | {"shape": "1-sqrt"}, "wsd-root-of-the-rest"),
    ]
    steps = {"steps": np.arange(16, dtype=np.uint64)}
    return [
        call(
            f"schedules/{option_names(row[key] for key in ('name', 'shape') if key in row)}",
            "Schedules",
            catches,
            "schedule",
            steps,
            row,
            [row["name"]],
        )
        for row, catches in rows
    ]
