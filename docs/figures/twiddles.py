"""The pictures of the lesson on twiddles."""

from typing import Any

import numpy as np

import refopt
from docs.figures.saving import new_figure, save
from refopt import butterfly
from refopt.arrays import Array

LENGTH = 32
STEPS = 100
RULES: dict[str, refopt.Rule[Any]] = {
    "Adam, lr 0.05": refopt.Adam(0.05),
    "Twiddle, lr 0.05": refopt.Twiddle(0.05),
}


def condition_number(twiddles: Array, length: int) -> float:
    """The network's largest singular value over its smallest."""
    return float(np.linalg.cond(butterfly.transform(twiddles, np.eye(length))))


def training(rule: refopt.Rule[Any]) -> tuple[Array, Array]:
    """The loss and the encoder's condition number in each step, from twiddles at wrong angles."""
    rng = np.random.default_rng(0)
    exact = butterfly.exact_twiddles(LENGTH).view(complex)
    start = (exact * np.exp(1j * rng.standard_normal(exact.size))).view(float)
    signal = rng.uniform(-1, 1, (32, LENGTH))
    x = np.stack([start, start])
    state, losses, conditions = rule.init(x), [], []
    for _ in range(STEPS + 1):
        encoder, decoder = x
        losses.append(butterfly.loss(encoder, decoder, signal))
        conditions.append(condition_number(encoder, LENGTH))
        x, state = rule.step(x, np.stack(butterfly.loss_gradient(encoder, decoder, signal)), state)
    return np.array(losses), np.array(conditions)


def wiring(length: int) -> list[tuple[int, int, int, complex]]:
    """For each butterfly of the FFT: its stage, the rows of p and of q, and its twiddle."""
    twiddles = butterfly.exact_twiddles(length).view(complex).reshape(-1, length // 2)
    butterflies = []
    for stage, of_stage in enumerate(twiddles):
        span = 2**stage
        rows = [row for row in range(length) if not row & span]
        butterflies += [(stage, p, p + span, w) for p, w in zip(rows, of_stage, strict=True)]
    return butterflies


def draw_network() -> None:
    figure = new_figure(3.0)
    axes = figure.subplots()
    for stage, p, q, w in wiring(4):
        left, right, color = 2 * stage + 0.7, 2 * stage + 2, f"C{p // 2 + p % 2}"
        for row in p, q:
            axes.plot([2 * stage, left], [row, row], color=color)
            for end in p, q:
                axes.plot([left, right], [row, end], color=color)
            axes.plot(right, row, "o", color=color, zorder=3)
        name = "1" if np.isclose(w, 1) else "−i"
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": color}
        axes.text(left - 0.33, q, f"w = {name}", ha="center", va="center", bbox=box)
        axes.text(right, p - 0.13, "p + wq", ha="center", color=color)
        axes.text(right, q + 0.3, "p − wq", ha="center", color=color)
    for row, index in enumerate(butterfly.bit_reversal(4)):
        axes.text(-0.08, row, f"$z_{index}$", ha="right", va="center", size=13)
        axes.text(4.25, row, f"$Z_{row}$", va="center", size=13)
    for stage in range(2):
        axes.text(2 * stage + 1.2, -0.45, f"stage {stage + 1}", ha="center")
    axes.set(xlim=(-0.3, 4.5), ylim=(3.5, -0.7))
    axes.set_axis_off()
    save(figure, "twiddles-network")


def draw_training() -> None:
    figure = new_figure()
    left, right = figure.subplots(1, 2)
    for label, rule in RULES.items():
        losses, conditions = training(rule)
        left.semilogy(losses, label=label)
        right.plot(conditions, label=label)
    left.set(xlabel="step", ylabel="loss")
    right.set(xlabel="step", ylabel="condition number of the encoder", ylim=(0, None))
    left.legend()
    save(figure, "twiddles-training")


def draw() -> None:
    draw_network()
    draw_training()
