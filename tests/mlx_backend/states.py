"""What the tests of `optimizer.state` share."""

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten


def own_values(model):
    return model.trainable_parameters()


def flat(tree):
    return {path: np.array(array) for path, array in tree_flatten(tree) if "cohort" not in path}


def assert_alike(ours, theirs):
    ours, theirs = flat(ours), flat(theirs)
    assert ours.keys() == theirs.keys()
    for path in theirs:
        np.testing.assert_allclose(ours[path], theirs[path], rtol=1e-4, atol=1e-6, err_msg=path)


def through_safetensors(state, folder):
    mx.save_safetensors(path := folder / "state.safetensors", dict(tree_flatten(state)))
    loaded = mx.load(path)
    mx.eval(loaded)
    return tree_unflatten(loaded)


def first(optimizer):
    return optimizer.state["layers"][0]["weight"]
