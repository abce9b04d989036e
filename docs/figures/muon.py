"""The pictures of the lesson on Muon."""

from typing import Any

import numpy as np

import refopt
from docs.figures.saving import new_figure, save
from refopt.arrays import Array

SIZE = 16
STEPS = 100
RULES: dict[str, refopt.Rule[Any]] = {
    "SGD, lr 3, momentum 0.9": refopt.SGD(3.0, momentum=0.9),
    "Adam, lr 0.3": refopt.Adam(0.3),
    "Muon, lr 0.1, momentum 0.5": refopt.Muon(0.1, momentum=0.5, weight_decay=0.0),
}


def layer_problem() -> tuple[Array, Array]:
    """The right weights of a linear layer, and the covariance of its inputs."""
    rng = np.random.default_rng(0)
    target, directions = np.linalg.qr(rng.standard_normal((2, SIZE, SIZE)))[0]
    return target, directions * np.geomspace(1, 0.003, SIZE) @ directions.T


def weights_by_step(rule: refopt.Rule[Any], steps: int) -> Array:
    """The layer's weights, from the start at zero."""
    target, covariance = layer_problem()
    path = [np.zeros((SIZE, SIZE))]
    state = rule.init(path[0])
    for _ in range(steps):
        x, state = rule.step(path[-1], (path[-1] - target) @ covariance, state)
        path.append(x)
    return np.array(path)


def first_step_spectrum(rule: refopt.Rule[Any]) -> Array:
    """The singular values of the first step, as shares of the largest."""
    values = np.linalg.svdvals(weights_by_step(rule, 1)[1])
    return values / values[0]


def worst_errors(rule: refopt.Rule[Any], steps: int) -> Array:
    """After each step, the layer's error on the input of length 1 that it handles worst."""
    return np.linalg.svdvals(weights_by_step(rule, steps) - layer_problem()[0])[:, 0]


def iterated(values: Array, rule: refopt.Muon) -> Array:
    """Where the rule takes singular values that are these shares of the Frobenius norm."""
    matrices = (np.diag([s, np.sqrt(1 - s * s)]) for s in values)
    return np.array([rule.orthogonalize(matrix)[0, 0] for matrix in matrices])


def draw_spectra() -> None:
    figure = new_figure()
    axes = figure.subplots()
    for label, rule in RULES.items():
        axes.plot(range(1, SIZE + 1), first_step_spectrum(rule), "o-", label=label)
    axes.set(xlabel="direction, from strongest to weakest", ylabel="singular value / the largest")
    axes.legend()
    save(figure, "muon-spectra")


def draw_iterations() -> None:
    figure = new_figure()
    axes, values = figure.subplots(), np.geomspace(1e-5, 1, 3000)
    axes.axhspan(0.68, 1.21, color="0.9", label="0.68 to 1.21")
    for count, color in ((1, "C4"), (3, "C9"), (5, "C2")):
        results = iterated(values, refopt.Muon(ns_steps=count))
        axes.semilogx(values, results, color=color, label=f"Muon, ns_steps={count}")
    axes.set(xlabel="singular value before / Frobenius norm", ylabel="singular value after")
    axes.legend(loc="upper left")
    save(figure, "muon-iterations")


def draw_errors() -> None:
    figure = new_figure()
    axes = figure.subplots()
    for label, rule in RULES.items():
        axes.plot(worst_errors(rule, STEPS), label=label)
    axes.set(xlabel="step", ylabel="error in the worst direction", ylim=(0, None))
    axes.legend()
    save(figure, "muon-errors")


def draw() -> None:
    draw_spectra()
    draw_iterations()
    draw_errors()
