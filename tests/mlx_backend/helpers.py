"""What the backend's tests share."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from mlx_backend.state.convert import to_numpy


def network(seed=0):
    mx.random.seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.Linear(4, 2))


def ones_for(model):
    return tree_map(mx.ones_like, model.trainable_parameters())


def snapshot(tree):
    return tree_map(lambda a: np.array(to_numpy(a)), tree)


def stepper(optimizer, model, compiled, gradients=ones_for):
    """A training step, and a list that grows whenever its Python runs."""
    runs, state = [], [model.state, optimizer.state]

    def step(*arguments):
        runs.append(1)
        optimizer.update(model, gradients(model, *arguments))

    return (mx.compile(step, inputs=state, outputs=state) if compiled else step), runs


def module(**arrays):
    model = nn.Module()
    for name, array in arrays.items():
        setattr(model, name, array)
    return model
