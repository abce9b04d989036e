"""Saving and loading a run, beside safetensors with the same sync."""

import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np

import mlx_backend
from benchmarks.timing import Comparison, Contender
from refopt.arrays import Shape

RUNS: dict[str, list[Shape]] = {
    "1 GB": [(1024, 1024)] * 80,
    "1,000 tensors": [(256,)] * 1000,
    "10,000 tensors": [(256,)] * 10_000,
}


def _contender(shapes: list[Shape], folder: Path, action: str, library: str) -> Contender:
    mx.random.seed(0)
    parameters = {f"w{i}": mx.random.normal(shape) for i, shape in enumerate(shapes)}
    optimizer = mlx_backend.AdamW()
    parameters = optimizer.apply_gradients(parameters, parameters)
    # As much data, in as many tensors, as `mlx.optimizers` would have.
    arrays = {
        f"{k}{end}": x * 1
        for k, x in parameters.items()
        for end in ("", ".m", ".v")
        if library != "ours"
    }
    mx.eval(parameters, optimizer.state, arrays)
    path = folder / f"run.{'cbor' if library == 'ours' else 'safetensors'}"

    def save_safetensors() -> None:
        mx.save_safetensors(partial_path := path.with_stem("partial"), arrays)
        with partial_path.open("rb") as file:
            os.fsync(file.fileno())
        partial_path.replace(path)

    def load_safetensors() -> None:
        arrays.update(mx.load(path))  # type: ignore[arg-type]
        mx.eval(arrays)

    def checksum() -> None:
        for array in arrays.values():
            zlib.crc32(np.asarray(array).data)

    actions: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "ours": (
            partial(optimizer.save, path, parameters),
            partial(optimizer.load, path, parameters),
        ),
        "safetensors": (save_safetensors, load_safetensors),
        "the checksum alone": (checksum, checksum),
    }
    save, load = actions[library]
    save()
    return Contender(
        save if action == "save" else load, lambda: np.array((arrays or parameters)["w0"]), 0
    )


def checkpoints(peers: set[str]) -> Iterator[Comparison]:
    """AdamW's parameters and both moments."""
    with tempfile.TemporaryDirectory() as folder:
        for name, shapes in RUNS.items():
            for action in ("save", "load"):
                contenders: dict[str, Callable[[], Contender]] = {
                    library: partial(_contender, shapes, Path(folder), action, library)
                    for library in ("ours", "safetensors", "the checksum alone")
                }
                yield Comparison("checkpoints", f"{action} {name}", contenders)
