"""Going on from a saved run. A load checks everything first, and is then carried to its end."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_backend.kernels import device
from mlx_backend.kernels.dtypes import from_file
from mlx_backend.optimizers import checkpoints, models
from mlx_backend.optimizers.checkpoints import Part
from mlx_backend.optimizers.differences import warning_about
from mlx_backend.optimizers.recording import check_weights_fit, leading
from mlx_backend.state.loss_scale import LOSS_SCALING
from mlx_backend.state.sharding import Sharding
from refopt import Checkpoint, RecordError, trees
from refopt.arrays import Array
from refopt.trees import Tree


class Weight(NamedTuple):
    """A saved parameter, whether it may stay float64, and where it goes."""

    array: Array
    float64: bool
    places: list[models.Place]


def restore(
    parts: Sequence[Part], run: list[Checkpoint], model: Tree, keep: bool, note: str | None = None
) -> dict[Any, Any]:
    """Have the optimizers and the model go on from the run. Returns its extra.

    `note` is one more warning to give, once the run is known to fit.
    """
    commit, extra = _prepared(parts, run, model, keep), checkpoints.revived(run[0].extra)
    pairs = [] if keep else zip(parts, run, strict=True)
    changes = [warning_about(part.hyperparameters, saved) for part, saved in pairs]
    if LOSS_SCALING in run[0].own_state and not parts[0].stepper.loss_scale:
        changes.append("the run scaled its loss, but this optimizer has no loss_scaling")
    for warning in (note, *changes):
        if warning:
            warnings.warn(warning, stacklevel=3)
    _to_its_end(commit)
    return extra


def _to_its_end(commit: Callable[[], None]) -> None:
    """The old arrays are freed to make room for the new, so there is no way back."""
    try:
        commit()
    except (KeyboardInterrupt, SystemExit):
        _to_its_end(commit)
        raise


def _prepared(
    parts: Sequence[Part], run: list[Checkpoint], model: Tree, keep: bool
) -> Callable[[], None]:
    """The call that does the load. It must not refer to the arrays that it replaces."""
    for part in parts:
        part.stepper.refuse_while_evaluating("loading a run")
        part.sharding.inspect(model)
    leaves = None if model is None else trees.flatten(models.parameters_of(model))
    commits = []
    for part, saved in zip(parts, run, strict=True):
        with device.entered(part.stepper.place):
            commits.append(checkpoints.restoring(*part, saved, leaves, keep))
    sharding, keys = leading(parts), run[0].random_keys
    weights = [] if leaves is None else _weights(sharding, run, model, leaves)
    key = None if model is None or keys is None else sharding.own_key(keys)

    def commit() -> None:
        for weight in weights:
            _put(None, weight.places)
        for commit_part in commits:
            commit_part()
        for array, float64, places in weights:
            _put(from_file(array, float64), places)
        mx.eval([owner[name] for weight in weights for owner, name in weight.places])
        if key is not None:
            mx.random.seed(int(key[0]) << 32 | int(key[1]))

    return commit


def _put(x: mx.array | None, places: list[models.Place]) -> None:
    for owner, key in places:
        owner[key] = x


def _weights(
    sharding: Sharding, run: list[Checkpoint], model: Tree, leaves: dict[str, mx.array]
) -> list[Weight]:
    if (parameters := run[0].parameters) is None:
        raise RecordError("it was saved without a model, so it has no parameters to load")
    shapes = dict(sharding.as_whole(path, x.shape) for path, x in leaves.items())
    for path, array in parameters.items():
        if path not in shapes:
            raise RecordError(f"it has a parameter {path!r} that the model lacks")
        checkpoints.compare_shapes(path, array.shape, shapes[path], "model")
    check_weights_fit(run)
    for saved in run:
        for path in sorted((saved.slots.keys() & shapes.keys()) - parameters.keys()):
            if saved.state.parameters[path].step:
                raise RecordError(f"its run has trained {path!r}, but it lacks that one's values")
    arrays = {sharding.local_path(path): array for path, array in parameters.items()}
    places = models.places_of(model, arrays)
    return [
        Weight(sharding.own_part_of_parameter(p, array), leaves[p].dtype == mx.float64, places[p])
        for p, array in arrays.items()
    ]
