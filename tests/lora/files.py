"""Looks into a run's folder."""

from pathlib import Path

import mlx.core as mx
import numpy as np


def adapters(folder="adapters", name="adapters.safetensors"):
    return {k: np.array(a.astype(mx.float32)) for k, a in mx.load(f"{folder}/{name}").items()}


def contents(folder="adapters"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def numbered(folder="adapters"):
    return sorted(path.name.lstrip("0").partition(".")[0] for path in Path(folder).glob("0*"))
