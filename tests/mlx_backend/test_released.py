"""What version 0.1.0 saved goes on as it did there."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

from tests.mlx_backend import released
from tests.mlx_backend.helpers import on


@pytest.mark.parametrize("device", ["cpu", "metal-simulator"])
@pytest.mark.parametrize("form", ["checkpoint", "flattened state", "still flat", "by update"])
@pytest.mark.parametrize("name", released.RUNS)
def test_a_saved_run_goes_on(name, form, device):
    saved = tree_unflatten(list(mx.load(str(released.FOLDER / f"{name}.safetensors")).items()))
    with on(device):
        optimizer, parameters = released.start(name)
        if form == "checkpoint":
            optimizer.load(released.FOLDER / f"{name}.cbor", parameters)
        elif form == "by update":
            optimizer.state.update(saved["state"])
        else:
            flat = dict(tree_flatten(saved["state"]))
            optimizer.state = flat if form == "still flat" else saved["state"]
        parameters = parameters if form == "checkpoint" else saved["before"]
        released.train(name, optimizer, parameters, range(3, 5))
    for path, x in parameters.items():
        got, expected = (np.array(a.astype(mx.float32)) for a in (x, saved["after"][path]))
        np.testing.assert_allclose(got, expected, atol=1e-6, err_msg=path)
    steps = {path: state.step for path, state in optimizer.checkpoint().state.parameters.items()}
    assert steps == dict.fromkeys(parameters, 5) | {"w19": 4}
