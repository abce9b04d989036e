"""Runs an optimizer of the backend beside the reference that it describes itself as."""

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.kernels.dtypes import to_numpy

SHAPES = [(3, 4), (3, 4), (3, 4), (5,), (300,), (), (2, 3, 2)]


def random_tree(seed, shapes=SHAPES, dtype=mx.float32):
    rng = np.random.default_rng(seed)
    values = (rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape) for shape in shapes)
    return {
        f"w{i}": mx.array(np.asarray(x, np.float32)).astype(dtype) for i, x in enumerate(values)
    }


def in_numpy(tree):
    return {path: np.array(to_numpy(x)) for path, x in tree.items()}


def assert_close(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    for path, x in in_numpy(found).items():
        assert x.dtype == expected[path].dtype
        wanted = expected[path].astype(float)
        np.testing.assert_allclose(x.astype(float), wanted, tolerance, tolerance, err_msg=path)


class Beside:
    """The same parameters under both."""

    def __init__(self, optimizer, parameters, compiled=False):
        self.optimizer, self.parameters = optimizer, parameters
        self.expected, self.state = in_numpy(parameters), refopt.OptimizerState()
        self.steps, self._apply = 0, optimizer.apply_gradients
        if compiled:
            optimizer.init(parameters)
            self._apply = mx.compile(self._apply, optimizer.state, optimizer.state)

    def step(self, count=1, without=(), **special):
        for _ in range(count):
            self.steps += 1
            shapes = [x.shape for x in self.parameters.values()]
            gradients = random_tree(self.steps, shapes) | special
            gradients = {path: g for path, g in gradients.items() if path not in without}
            self.parameters = self.parameters | self._apply(gradients, self.parameters)
            self.expected, self.state = self.optimizer.settings.step(
                self.expected, in_numpy(gradients), self.state
            )
        return self

    def check(self, tolerance=2e-5):
        assert_close(self.parameters, self.expected, tolerance)
        expected = self.optimizer.settings.evaluation_parameters(self.expected, self.state)
        assert_close(self.optimizer.evaluation_parameters(self.parameters), expected, tolerance)
        return self
