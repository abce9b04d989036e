"""What a CPU needs and a GPU does not: threads for the graph, and memory to update in place.

None of it changes a result.
"""

import functools
from collections.abc import Iterable
from typing import Any

import mlx.core as mx

from mlx_backend.contract.fields import Fields
from mlx_backend.engine.routes import Stop
from mlx_backend.engine.trees import Pairs
from mlx_backend.kernels.device import Place
from mlx_backend.kernels.launchers.cpu import cores, private

WORTH_STREAMS = 1 << 18  # elements in a step
WORTH_CLAIMING = 1 << 16  # elements in a pack; a smaller one is copied sooner than it is claimed


def threads_for(place: Place | None) -> int:
    """How many threads a step may use. A stream is one thread, and whoever names one means it."""
    return 1 if isinstance(place, mx.Stream | mx.ThreadLocalStream) else cores()


def streams_for(stops: list[Stop], place: Place | None) -> dict[Stop, Any]:
    """The graphs of these packs take turns among a few streams. None is the present one."""
    if sum(stop.pack.size for stop in stops) < WORTH_STREAMS:
        return {}
    streams = [None, *_more_streams(threads_for(place) - 1)]
    return {stop: streams[stop.number % len(streams)] for stop in stops}


@functools.cache
def _more_streams(count: int) -> list[mx.ThreadLocalStream]:
    return [mx.new_thread_local_stream(mx.cpu) for _ in range(count)]


def claim_memory(
    stops: Iterable[Stop], packs: dict[str, Fields], pairs: Pairs | None
) -> dict[Stop, bool]:
    """Exchange the large arrays of these packs for equal ones that a kernel may overwrite.

    An array that only the optimizer or the model held keeps its memory, so a step allocates
    nothing for it. One that the user holds too is copied, and the user's stays as it is.

    Returns the packs whose fields were exchanged, and for each whether its parameter was too.
    """
    claimed = {}
    arrays: list[mx.array] = []
    for stop in stops:
        if stop.pack.size >= WORTH_CLAIMING:
            fields = packs[stop.name] = {k: private(a) for k, a in packs[stop.name].items()}
            arrays += fields.values()
            claimed[stop] = pairs is not None and len(stop.positions) == 1
            if pairs and claimed[stop]:
                arrays.append(private(pairs.xs[stop.positions[0]]))
                pairs.replace(stop.positions[0], arrays[-1])
    if arrays:
        mx.synchronize()  # work that is still running holds the arrays that it reads
        mx.eval(arrays)
    return claimed
