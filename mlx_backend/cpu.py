"""What a CPU needs and a GPU does not: threads, and care for MLX's allocator and for g++.

None of it changes a result.
"""

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from mlx_backend.arithmetic import Coefficients
from mlx_backend.scalars import Literals, sharing_literals

Place = mx.Device | mx.DeviceType | mx.Stream | mx.ThreadLocalStream

WORTH_THREADS = 1 << 18  # elements in a step
LARGE = 1 << 15  # elements in a pack
LONGEST_CHAIN = 32  # packs; `mx.compile` walks a graph by recursion
LONGEST_LANE = 256  # packs; compiling takes the square of the kernels that share a scalar
LOOKAHEAD = 80  # graph nodes; MLX allocates for a few more than this before it waits
ELEMENTS_PER_NODE = 1 << 14  # the lookahead then covers less than MLX keeps of freed memory


class Lane:
    """Packs that step one after another on one stream, and share their scalars."""

    def __init__(self, stream: Any, first: bool, among: int) -> None:
        self.stream, self.first, self.among = stream, first, among
        self.results: list[mx.array] = []
        self._literals: Literals = {}

    @contextmanager
    def entered(self) -> Iterator[None]:
        """A block whose work goes to this lane."""
        with mx.stream(self.stream), sharing_literals(self._literals):
            yield

    def own(self, value: mx.array) -> mx.array:
        """A scalar for this lane. Streams that shared one would wait for each other."""
        return value if self.first else (value * mx.array([1], value.dtype)).reshape(())

    def paced(self, k: Coefficients, size: int, copies: int, vectorizable: bool) -> Coefficients:
        """The coefficients for a pack, held back until the last of `results` is nearly there.

        A kernel with several outputs reuses none of its inputs. If MLX runs ahead and allocates
        for many such kernels, the memory is new and each page faults. Idle nodes use up its
        lookahead, so that a kernel gets the buffers that an earlier one has just freed.
        """
        wait = []
        if len(self.results) % LONGEST_CHAIN:
            wait = [mx.stop_gradient(self.results[-1])]
            for _ in range(min(size // ELEMENTS_PER_NODE, LOOKAHEAD // self.among) - copies):
                wait = [mx.depends(mx.array(0), wait)]
        # g++ vectorizes a loop only if it need not check many pairs of floats for aliasing.
        dtype = mx.float64 if vectorizable else mx.float32
        values = mx.depends([value.astype(dtype) for value in vars(k).values()], wait)
        return Coefficients(
            **{n: v.astype(mx.float32) for n, v in zip(vars(k), values, strict=True)}
        )


def is_large_on_cpu(x: mx.array, large: int | None = None) -> bool:
    """Whether the time of a kernel on this array is worth more graph nodes."""
    return mx.default_device() == mx.cpu and x.size >= (large or LARGE)


def lanes_for(place: Place, elements: int) -> Iterator[Lane]:
    """A lane for each pack of a step. A CPU stream is one thread, so there they take turns."""
    on_cpu = isinstance(place, mx.Device | mx.DeviceType) and place == mx.cpu
    streams = _streams() if on_cpu and elements >= WORTH_THREADS else [place]
    for turn in itertools.count():
        lanes = [Lane(stream, turn == i == 0, len(streams)) for i, stream in enumerate(streams)]
        yield from lanes * LONGEST_LANE


@functools.cache
def _streams() -> list[Any]:
    # Memory bandwidth is used up long before a large machine's cores are.
    others = min(os.cpu_count() or 1, 8) - 1
    return [mx.cpu, *(mx.new_thread_local_stream(mx.cpu) for _ in range(others))]
