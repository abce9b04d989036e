"""Before a kernel is first used, it is compared with its own function on a few rows."""

import functools
import math
import platform
import warnings
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_backend.kernels import device
from mlx_backend.kernels.generator.expressions import UnsupportedError
from mlx_backend.kernels.generator.kernel import Kernel
from mlx_backend.kernels.generator.program import traced
from mlx_backend.kernels.launchers.launcher import (
    SHORTEST_IN_DEVICE_MEMORY,
    TAG,
    KernelError,
    Launch,
    Launcher,
)
from refopt.arrays import Shape

# A last bit that differs can flip a rounding to 8 or 16 bits. That is rare, and a fault is not.
ATTEMPTS = 3
# As shares of an output's largest value. An int16 may hold the last bits of a float32.
TOLERANCE, INT16_TOLERANCE = 1e-4, 2e-3
SMALLEST_SCALE = 0.1  # the examples are near 1, so an output far below that is rounding noise


class KernelWarning(RuntimeWarning):
    """A generated kernel cannot be used on this device, so MLX's graph does its work."""


def checked_launch(launcher: Launcher, kernel: Kernel, shapes: Sequence[Shape]) -> Launch | None:
    """The kernel for members of these shapes, or None if the caller must use its graph."""
    on_rows, fault = _tracing(kernel)
    capacity = launcher.capacity(kernel) if on_rows else None
    on_rows = on_rows and (capacity is None or capacity >= len(shapes))
    if on_rows and not launcher.only_counts:
        # Metal compiles a kernel anew for members that are in its other address space.
        short = bool(launcher.buffers) and math.prod(shapes[0]) < SHORTEST_IN_DEVICE_MEMORY
        fault = _fault(launcher, kernel, launcher.slots(kernel, len(shapes)), short)
    if fault:
        if device.current().strict:
            raise KernelError(fault)
        warn_once(fault)
        return None
    return _launch(launcher, kernel, tuple(shapes)) if on_rows else None


@functools.lru_cache(maxsize=256)
def _launch(launcher: Launcher, kernel: Kernel, shapes: tuple[Shape, ...]) -> Launch:
    return launcher.launch(kernel, shapes)


@functools.lru_cache(maxsize=512)
def _tracing(kernel: Kernel) -> tuple[bool, str | None]:
    """Whether the function is one on rows, and what went wrong if that could not be found out."""
    try:
        return bool(traced(kernel)), None
    except UnsupportedError:
        return False, None
    except (LookupError, TypeError, ValueError) as error:  # a later MLX may describe traces anew
        return False, f"the kernel {kernel.name} could not be generated: {error!r}"


@functools.cache
def warn_once(fault: str) -> None:
    """Say that the graph takes over, and why."""
    warnings.warn(
        f"{fault}\nMLX's graph does its work, which gives the right result more slowly. With "
        "REFOPT_KERNELS=graph, the state is also laid out for that and takes less memory. Please "
        f"report this message, with MLX {mx.__version__}, {platform.platform()} and "  # type: ignore[attr-defined]
        f"{mx.device_info().get('device_name')}.",
        KernelWarning,
        stacklevel=2,
    )


@functools.lru_cache(maxsize=1024)
def _fault(launcher: Launcher, kernel: Kernel, slots: int | None, short: bool) -> str | None:
    """What is wrong with the kernel, if anything."""
    rng = np.random.default_rng(0)
    try:
        launch = launcher.launch(kernel, _example_shapes(kernel, slots or 2, short))
        for _ in range(ATTEMPTS):
            if not (wrong := _wrong_outputs(launch, rng)):
                return None
        cause = f"it disagrees with MLX's graph in {', '.join(wrong)}"
    except (RuntimeError, OSError) as error:
        cause = str(error)
    return f"the generated {launcher.name} kernel {kernel.name} failed its self-check: {cause}"


def _example_shapes(kernel: Kernel, members: int, short: bool) -> list[Shape]:
    """The first member has several rows. Each slot gets a member, so that all are tried."""
    width = kernel.width
    if short:
        return [(1, width) if kernel.whole_rows else (SHORTEST_IN_DEVICE_MEMORY - 1,)] * members
    if kernel.whole_rows:
        fewest = -(-SHORTEST_IN_DEVICE_MEMORY // width)
        return [(fewest + 2, width), *[(fewest, width)] * (members - 1)]
    return [(width + 35,), *((SHORTEST_IN_DEVICE_MEMORY + i,) for i in range(members - 1))]


def _wrong_outputs(launch: Launch, rng: np.random.Generator) -> list[str]:
    inputs = launch.kernel.example(rng, list(launch.shapes))
    table = launch.tagged(range(len(launch.shapes)))
    expected, wrong = launch.kernel.as_graph(launch.shapes, inputs, table[:, TAG]), []
    for name, output in launch(inputs, table).items():
        pieces = output if isinstance(output, list) else [output]
        got = np.concatenate([np.ravel(piece.astype(mx.float32)) for piece in pieces])
        wanted = np.array(expected[name].astype(mx.float32))
        share = INT16_TOLERANCE if expected[name].dtype == mx.int16 else TOLERANCE
        scale = abs(wanted[np.isfinite(wanted)]).max(initial=SMALLEST_SCALE)
        if not np.allclose(got, wanted, rtol=0, atol=share * scale, equal_nan=True):
            wrong.append(name)
    return wrong
