"""What the backend's tests share."""

import itertools
import sys
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from mlx_backend.kernels.device import CPU, SIMULATOR, Device, acting_as
from mlx_backend.kernels.dtypes import to_numpy
from mlx_backend.kernels.launchers.gpu import GpuLaunch, Metal
from mlx_backend.optimizers.state_view import PACKED


class UnfusedLaunch(GpuLaunch):
    """In place of Metal's kernel, an equal graph that has no gradient of its own either."""

    def _dispatch(self, shapes, *arrays):
        return self._as_graph(shapes, *map(mx.stop_gradient, arrays))


class LazyMetal(Metal):
    """Unlike the simulator, it takes the path of a real GPU through `mx.compile` and `mx.grad`."""

    def launch(self, kernel, shapes):
        return UnfusedLaunch(self, kernel, shapes)


DEVICES = {
    "cpu": Device(CPU, is_cpu=True, strict=True),
    "graph": Device(None, is_cpu=True),
    "metal-simulator": Device(SIMULATOR, strict=True),
    "metal": Device(LazyMetal(), strict=True),
}


@contextmanager
def on(name):
    """A block in which the backend acts as on this device. Its work is done by the CPU."""
    with mx.stream(mx.cpu), acting_as(DEVICES[name]):
        yield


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


def packed(optimizer):
    """The arrays that the optimizer really holds, and that `mx.eval` finds in its state."""
    return dict.__getitem__(optimizer.state, PACKED)


def interrupted(action, line, error=KeyboardInterrupt, folder=""):
    """Whether the action got as far as this one of the folder's lines, where it is interrupted."""
    lines, previous = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise error
        return trace if frame.f_code.co_filename.startswith(folder) else None

    sys.settrace(trace)
    try:
        action()
    except error:
        return True
    finally:
        sys.settrace(previous)
    return False
