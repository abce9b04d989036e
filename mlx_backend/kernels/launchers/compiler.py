"""Compiles C++ with the compiler that MLX uses, and keeps the results on disk."""

import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from pathlib import Path

import platformdirs

from mlx_backend.kernels.launchers.launcher import KernelError

# No flag here lets the compiler change a result. Without errno, a square root can be vectorized.
COMMAND = ["g++", "-xc++", "-std=c++17", "-O3", "-fno-math-errno", "-fno-trapping-math", "-w"]
COMMAND += ["-ffp-contract=off", "-fopenmp-simd", "-fwrapv", "-fno-exceptions", "-pthread"]
COMMAND += ["-march=native" if platform.machine() == "x86_64" else "-mcpu=native"]


@functools.cache
def fingerprint() -> str | None:
    """The compiler's version and this processor's features, or None without a compiler."""
    try:
        done = subprocess.run(
            [*COMMAND, "-E", "-dM", "-"], input="", text=True, capture_output=True
        )
    except OSError:
        return None
    return None if done.returncode else done.stdout


@functools.cache
def library(source: str) -> ctypes.CDLL:
    """The source, compiled and loaded. Raises KernelError if it does not compile."""
    key = hashlib.sha256(repr([source, COMMAND, fingerprint()]).encode()).hexdigest()[:32]
    cache = _private_cache()
    if cache and (cache / f"{key}.so").exists():
        return ctypes.CDLL(str(cache / f"{key}.so"))
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        built = Path(folder) / f"{key}.so"
        command = [*COMMAND, "-shared", "-fPIC", "-", "-o", str(built)]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        if done.returncode:
            raise KernelError(f"g++ failed:\n{done.stderr[:2000]}")
        if not cache:
            return ctypes.CDLL(str(built))
        with built.open("rb") as file:
            os.fsync(file.fileno())  # or a power cut could leave half a library under its name
        return ctypes.CDLL(str(built.replace(cache / built.name)))


def _private_cache() -> Path | None:
    """What is in this folder gets run, so it is used only if nobody else can write to it."""
    folder = platformdirs.user_cache_path("refopt", appauthor=False) / "kernels"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        both = folder.stat(), folder.parent.stat()
    except OSError:
        return None
    own = all(status.st_uid == os.getuid() for status in both)
    private = own and not both[0].st_mode & 0o022 and not both[1].st_mode & 0o002
    return folder if private and os.access(folder, os.W_OK) else None
