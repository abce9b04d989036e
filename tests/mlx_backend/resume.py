"""Runs that the tests interrupt. As a program, it finishes those saved in a folder."""

import sys
from pathlib import Path

import mlx.core as mx

import mlx_backend as optim
from tests.support import EUCLIDEAN, RIEMANNIAN, rate_for, settings_for

RUNS = [(rule, "float32", {}) for rule in [*EUCLIDEAN, *RIEMANNIAN, "Twiddle"]]
RUNS += [(rule, "bfloat16", {}) for rule in EUCLIDEAN]
RUNS += [
    ("AdamW", "bfloat16", {"state_dtype": kind, "rounding": "stochastic"})
    for kind in ("bfloat16", "int8")
]


def start(number):
    rule, dtype, settings = RUNS[number]
    points = optim.Sphere().random((2, 3, 6), key=mx.random.key(0)).astype(getattr(mx, dtype))
    rate = rate_for(rule, optim.cosine_decay(0.1, 30))
    optimizer = getattr(optim, rule)(rate, **settings_for(rule), **settings)
    return optimizer, {"b": points[0], "a": points[1]}


def train(optimizer, parameters, steps):
    for step in steps:
        gradients = {
            k: mx.random.normal(x.shape, key=mx.random.key(step)).astype(x.dtype)
            for k, x in parameters.items()
        }
        parameters.update(optimizer.apply_gradients(gradients, parameters))


if __name__ == "__main__":
    for number in range(len(RUNS)):
        (optimizer, parameters), path = start(number), Path(sys.argv[1]) / str(number)
        optimizer.load(path, parameters)
        train(optimizer, parameters, range(10, 20))
        optimizer.save(path, parameters)
