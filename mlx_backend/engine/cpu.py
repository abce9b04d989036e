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

from mlx_backend.engine.update import Coefficients
from mlx_backend.kernels.scalars import Literals, sharing_literals
from mlx_backend.kernels.workarounds import apart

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

    def paced(self, k: Coefficients, x: mx.array, copies: int, wide: bool) -> Coefficients:
        """The coefficients for x, held back until the last of `results` is nearly there.

        A kernel with several outputs reuses none of its inputs. If MLX runs ahead and allocates
        for many such kernels, the memory is new and each page faults. Idle views use up its
        lookahead, so that a kernel gets the buffers that an earlier one has just freed.

        With `wide`, the kernel reads them as float64. g++ vectorizes a loop only if it has few
        pairs of pointers to check for aliasing, and those of two types need no check.
        """
        chained = len(self.results) % LONGEST_CHAIN
        source = mx.stop_gradient(self.results[-1] if chained else x)
        tick = source[(0,) * source.ndim].view(getattr(mx, f"int{8 * source.itemsize}"))
        idle = min(x.size // ELEMENTS_PER_NODE, LOOKAHEAD // self.among) - copies
        for _ in range(idle // 2 if chained else 0):
            tick = apart(tick)
        # This costs the kernel nothing, and unlike `mx.depends` it has a vmap and a jvp.
        always = tick == tick
        held = {n: v.astype(mx.float64) for n, v in vars(k).items()} if wide else {"rate": k.rate}
        held = {name: mx.where(always, v, v).astype(mx.float32) for name, v in held.items()}
        return Coefficients(**vars(k) | held)


def is_large_on_cpu(x: mx.array, share: float = 1) -> bool:
    """Whether a kernel on x is worth more graph nodes. A slow one needs only a share of LARGE."""
    return mx.default_device() == mx.cpu and x.size >= share * LARGE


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
