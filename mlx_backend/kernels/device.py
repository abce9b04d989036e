"""The one place that asks which device this is, and which kernels it runs."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_backend.kernels.launchers import compiler
from mlx_backend.kernels.launchers.cpu import Cpu
from mlx_backend.kernels.launchers.gpu import Cuda, Metal
from mlx_backend.kernels.launchers.launcher import Launcher
from mlx_backend.kernels.launchers.simulator import MetalSimulator
from mlx_backend.kernels.workarounds import try_async_eval

Place = mx.Device | mx.DeviceType | mx.Stream | mx.ThreadLocalStream

CPU, CUDA, METAL, SIMULATOR = Cpu(), Cuda(), Metal(), MetalSimulator()


class Device(NamedTuple):
    """What the backend needs to know of where it runs. The defaults are a GPU's.

    Attributes:
        launcher: What runs generated kernels, or None if everything runs as MLX's graph.
        is_cpu: Whether threads pay, and a copy costs more than a dispatch does.
        strict: Whether a kernel that fails its self-check raises, and does not merely warn.
    """

    launcher: Launcher | None
    is_cpu: bool = False
    strict: bool = False

    def launcher_for(self, arrays: list[mx.array]) -> Launcher | None:
        """The launcher, unless it needs values and these arrays are being traced."""
        launcher = self.launcher
        return launcher if launcher and (launcher.traceable or try_async_eval(arrays)) else None

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`mx.compile`, unless that would hide the function's work from a simulation or a count."""
        is_real = self.launcher is not SIMULATOR and not (
            self.launcher and self.launcher.only_counts
        )
        return mx.compile(function) if is_real else function


_acting_as: ContextVar[Device | None] = ContextVar("acting_as", default=None)


def current() -> Device:
    """The device that MLX's operations go to here."""
    if acting := _acting_as.get():
        return acting
    choice, is_cpu = os.environ.get("REFOPT_KERNELS", "").lower(), mx.default_device() == mx.cpu
    if choice not in ("", "graph"):
        raise ValueError(f'REFOPT_KERNELS must be "graph" or empty, got {choice!r}')
    if choice or (is_cpu and not compiler.fingerprint()):
        return Device(None, is_cpu)
    if is_cpu:
        return Device(CPU, is_cpu)
    return Device(METAL if mx.metal.is_available() else CUDA)


@contextmanager
def acting_as(device: Device) -> Iterator[None]:
    """A block in which the backend builds what this device would get, wherever it runs."""
    token = _acting_as.set(device)
    try:
        yield
    finally:
        _acting_as.reset(token)


def entered(place: Place | None) -> AbstractContextManager[Any]:
    """A block whose operations go to this place, or without one to MLX's default."""
    return nullcontext() if place is None else mx.stream(place)
