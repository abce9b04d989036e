"""Redraws the pictures of the guide: `python -m docs.draw`."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from matplotlib.figure import Figure

import mlx_backend
import refopt
from conformance.explain.landscapes import draw

PICTURES = Path(__file__).parent / "pictures"


def on(manifold: refopt.Manifold) -> dict[str, Any]:
    return {
        "Riemannian Adam": refopt.RiemannianAdam(0.15, manifold=manifold),
        "Riemannian SGD": refopt.RiemannianSGD(0.1, manifold=manifold),
    }


TRAJECTORIES: dict[str, dict[str, Any]] = {
    "sgd": {"SGD": refopt.SGD(0.03), "momentum 0.8": refopt.SGD(0.03, 0.8)},
    "rmsprop": {"RMSprop": refopt.RMSprop(0.15, 0.9), "Adagrad": refopt.Adagrad(0.15)},
    "adam": {"Adam": refopt.Adam(0.1), "uncorrected, as in MLX": refopt.Adam.like("mlx", 0.1)},
    "matrices": {"Muon": refopt.Muon(0.15, 0.5, 0.0), "Adafactor": refopt.Adafactor(0.15)},
    "preconditioners": {
        "Shampoo": refopt.Shampoo(0.1, precondition_frequency=2),
        "SOAP": refopt.SOAP(0.1, (0.9, 0.99), weight_decay=0.0),
    },
    "sphere": on(refopt.Sphere()),
    "disk": on(refopt.PoincareBall()),
}


def draw_rotary() -> None:
    """Each kind of angle in the backend, against the reference."""
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, x, positions = figure.subplots(), np.ones((8, 128)), [4**i for i in range(1, 13)]
    exact = refopt.RotaryEncoding(128, pairing="halves")
    for angles in ("float32", "exact"):
        rope = mlx_backend.RotaryEncoding(128, pairing="halves", angles=angles)
        errors = [abs(np.array(rope(mx.array(x), p)) - exact(x, p)).max() for p in positions]
        axes.loglog(positions, errors, "o-", label=f'angles="{angles}"')
    axes.set(xlabel="position", ylabel="largest error in float32")
    axes.legend()
    figure.savefig(PICTURES / "rotary.png", dpi=110)


if __name__ == "__main__":
    for name, rules in TRAJECTORIES.items():
        draw(rules, PICTURES / f"{name}.png", steps=40)
    draw_rotary()
