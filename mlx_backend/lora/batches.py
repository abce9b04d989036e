"""mlx-lm's batches in mlx-lm's order, from any place in that order.

It shuffles each pass over the data with NumPy's global generator, which a validation draws from
too. A place is therefore that generator's state both now and when the pass began.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.tuner.trainer import iterate_batches

from mlx_backend.lora.datasets import Examples
from mlx_backend.lora.settings import Settings

Batch = tuple[mx.array, mx.array]  # the tokens, and where each row's targets begin and end


class Place(NamedTuple):
    """Where a run is in its data."""

    generator_at_pass: Any
    batches_of_pass: int
    generator_now: Any

    @classmethod
    def at_start(cls) -> "Place":
        """The place before the first batch."""
        return cls(np.random.get_state(), 0, np.random.get_state())


class Batches:
    """An endless series of training batches."""

    def __init__(self, examples: Examples, settings: Settings, place: Place) -> None:
        self._examples, self._settings = examples, settings
        np.random.set_state(place.generator_at_pass)
        self._pass = self._new_pass()
        examples.is_skipping = True
        self._taken = sum(1 for _ in itertools.islice(self._pass, place.batches_of_pass))
        examples.is_skipping = False
        np.random.set_state(place.generator_now)

    def __next__(self) -> Batch:
        if (batch := next(self._pass, None)) is None:
            self._pass, self._taken = self._new_pass(), 0
            batch = next(self._pass)
        self._taken += 1
        return batch

    def place(self) -> Place:
        """The place after the latest batch."""
        return Place(self._generator_at_pass, self._taken, np.random.get_state())

    def _new_pass(self) -> Iterator[Batch]:
        self._generator_at_pass, settings = np.random.get_state(), self._settings
        sizes = settings.batch_size, settings.max_seq_length
        return iterate_batches(self._examples, *sizes, comm_group=mx.distributed.init())
