"""The pictures of the lesson on rotary encoding."""

import numpy as np

import refopt
from docs.figures.saving import new_figure, save
from refopt.arrays import Array, dtype_named
from refopt.rotary.encoding import Angles

CHANNELS = 64
KEY_POSITIONS = np.arange(100)
DISTANCES = (1, 5, 20)
FAR_POSITIONS = 4 ** np.arange(1, 13)
QUERY, KEY = np.random.default_rng(0).standard_normal((2, CHANNELS))


def encoding(angles: Angles = "exact") -> refopt.RotaryEncoding:
    return refopt.RotaryEncoding(CHANNELS, pairing="adjacent", angles=angles, max_sequence_length=1)


def rotated(vector: Array, positions: Array, angles: Angles = "exact") -> Array:
    """The vector at each position, by rotary encoding."""
    return encoding(angles)(np.tile(vector, (len(positions), 1)), positions=positions)


def added(vector: Array, positions: Array) -> Array:
    """The vector plus the cosines and sines of each position's angles."""
    return vector + rotated(np.tile([1.0, 0.0], CHANNELS // 2), positions)


def scores(distance: int) -> tuple[Array, Array]:
    """One query's score for one key as both move along the text: by adding, and by rotating."""
    ahead = KEY_POSITIONS + distance
    by_adding = np.vecdot(added(QUERY, ahead), added(KEY, KEY_POSITIONS))
    return by_adding, np.vecdot(rotated(QUERY, ahead), rotated(KEY, KEY_POSITIONS))


def score_errors(position: int) -> dict[str, float]:
    """How far the score for the key just before the query is off, at worst in 64 positions."""
    positions, right = position + np.arange(65), scores(1)[1][0]

    def error(at: Array, angles: Angles) -> float:
        found = np.vecdot(rotated(QUERY, at[1:], angles), rotated(KEY, at[:-1], angles))
        return float(abs(found - right).max())

    rounded = positions.astype(dtype_named("bfloat16")).astype(np.int64)
    return {
        "positions rounded to bfloat16": error(rounded, "exact"),
        'angles="float32"': error(positions, "float32"),
        'angles="exact"': error(positions, "exact"),
    }


def draw_scores() -> None:
    figure = new_figure()
    left, right = figure.subplots(1, 2)
    for distance in DISTANCES:
        by_adding, by_rotating = scores(distance)
        left.plot(KEY_POSITIONS, by_adding, label=f"query {distance} after the key")
        right.plot(KEY_POSITIONS, by_rotating)
    left.set(title="Position added", xlabel="position of the key", ylabel="score")
    right.set(title="Position as a rotation", xlabel="position of the key", ylabel="score")
    figure.legend(loc="outside lower center", ncols=3)
    save(figure, "rotary-scores")


def draw_precision() -> None:
    figure = new_figure()
    axes, errors = figure.subplots(), [score_errors(int(position)) for position in FAR_POSITIONS]
    for label in errors[0]:
        axes.loglog(FAR_POSITIONS, [error[label] for error in errors], "o-", label=label)
    axes.set(xlabel="position", ylabel="error of the score")
    figure.legend(loc="outside upper center", ncols=3)
    save(figure, "rotary-precision")


def draw() -> None:
    draw_scores()
    draw_precision()
