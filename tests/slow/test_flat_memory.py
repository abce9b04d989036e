"""Five thousand steps in which something changes every time, each run in a process of its own.

`mx.compile` keeps a trace for each structure and shape of a function's arguments, whatever the
optimizer. So the compiled runs draw from fewer choices, all of which come up in the first steps.
"""

import math
import random
import subprocess
import sys

import mlx.core as mx
import psutil
import pytest

import mlx_backend as optim
from tests.mlx_backend.helpers import module

STEPS, WARM = 5000, 1000


def one_cycle(_):
    model, optimizer = module(layers=[mx.ones((32, 32)) for _ in range(8)]), optim.AdamW()

    def gradients(step):
        height = math.sin(math.pi * step / STEPS)
        optimizer.learning_rate, optimizer.betas = 1e-3 * height, (0.95 - 0.1 * height, 0.999)
        return model.parameters()

    return model, optimizer, gradients


def momentum_warm_up(_):
    model, optimizer = module(up=mx.ones((64, 16)), down=mx.ones((16, 64))), optim.Muon(0.02)

    def gradients(step):
        optimizer.momentum = 0.85 + 0.1 * step / STEPS
        return model.parameters()

    return model, optimizer, gradients


def layer_subsets(compiled, layers=30):
    model, optimizer = module(layers=[[mx.ones((16, 8))] for _ in range(layers)]), optim.AdamW()

    def gradients(_):
        dropped = random.sample(range(layers), 1 if compiled else 3)
        return {"layers": [[] if i in dropped else own[:] for i, own in enumerate(model.layers)]}

    return model, optimizer, gradients


def frozen_layers(compiled):
    model = module(layers=[module(w=mx.ones((16, 8))) for _ in range(30)])
    optimizer = optim.AdamW()

    def gradients(_):
        for layer in random.sample(model.unfreeze().layers, 1 if compiled else 3):
            layer.freeze()
        optimizer.init(model)
        return model.trainable_parameters()

    return model, optimizer, gradients


def row_counts(compiled):
    model, optimizer = module(users=mx.ones((1000, 8)), wares=mx.ones((1000, 8))), optim.AdamW()

    def gradients(_):
        counts = {
            path: random.randrange(100, 300, 25 if compiled else 1) for path in ("users", "wares")
        }
        return {path: (mx.arange(n), mx.ones((n, 8))) for path, n in counts.items()}

    return model, optimizer, gradients


def growth_in_megabytes(name, compiled):
    random.seed(0)
    model, optimizer, gradients = globals()[name](compiled)
    optimizer.init(model)

    def update(given):
        rows = {k: optim.RowGradient(*g) for k, g in given.items() if isinstance(g, tuple)}
        optimizer.update(model, given | rows)

    state = [model.state, optimizer.state]
    update = mx.compile(update, state, state) if compiled else update
    used = []
    for step in range(STEPS):
        update(gradients(step))
        mx.eval(state)
        if step in (WARM, STEPS - 1):
            used.append(psutil.Process().memory_info().rss / 1e6)
    return used[1] - used[0]


@pytest.mark.parametrize("way", ["plain", "compiled"])
@pytest.mark.parametrize(
    "name", ["one_cycle", "momentum_warm_up", "layer_subsets", "frozen_layers", "row_counts"]
)
def test_memory_stays_flat(name, way):
    command = [sys.executable, "-m", "tests.slow.test_flat_memory", name, way]
    assert float(subprocess.check_output(command)) < 4  # a leak of 1 kB a step would be that


if __name__ == "__main__":
    print(growth_in_megabytes(sys.argv[1], sys.argv[2] == "compiled"))
