"""Everything that is written as it is because of how MLX 0.32.5 behaves.

`tests/mlx_backend/kernels/test_workarounds.py` fails once MLX no longer needs one of them.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx


def fusion_barrier(a: mx.array) -> mx.array:
    """The same array, computed once and not again inside each kernel that reads it.

    `mx.compile` fuses the operations behind a small array into the kernel that broadcasts it,
    which then redoes them for every element. It fuses nothing across a view.
    """
    return a.reshape(1, *a.shape).reshape(a.shape)


def kernel_input(value: mx.array | float) -> mx.array:
    """A number that `mx.compile` does not print into a kernel, so another needs no new kernel."""
    return fusion_barrier(value if isinstance(value, mx.array) else mx.array(float(value)))


def unmerged_zero() -> mx.array:
    """A zero that keeps what is computed from it apart from any equal computation.

    `mx.compile` merges equal operations, and crashes if they are decompositions.
    """
    return mx.array([0.0]).reshape(())


def minus_product(c: mx.array, a: mx.array, b: mx.array) -> mx.array:
    """C − AB as one operation. In forward mode, `mx.addmm` ignores its `alpha`."""
    return mx.addmm(c, a, -b)


def slices(a: mx.array, count: int, axis: int) -> list[mx.array]:
    """About equal parts. `mx.split` is fewer nodes, but `mx.compile` crashes on two equal ones."""
    before, length = (slice(None),) * (axis % a.ndim), a.shape[axis]
    return [a[*before, length * i // count : length * (i + 1) // count] for i in range(count)]


def cut(array: mx.array, lengths: Sequence[int]) -> list[mx.array]:
    """Views of these lengths. MLX splits into ten as one graph node, but into more as one each."""
    if len(lengths) == 1:
        return [array]
    each = -(-len(lengths) // 10)
    each = 1 if each == 1 else max(each, 10)
    parts = [lengths[i : i + each] for i in range(0, len(lengths), each)]
    pieces = mx.split(array, list(itertools.accumulate(map(sum, parts[:-1]))))
    return [view for piece, part in zip(pieces, parts, strict=True) for view in cut(piece, part)]


@contextlib.contextmanager
def suppressing_lack_of_vmap() -> Iterator[None]:
    """A block that is left quietly if it maps an operation that MLX cannot map, such as QR."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        if "vmap" not in str(error).lower():
            raise


def try_eval(arrays: Any) -> bool:
    """Evaluate the arrays and say so, unless they are being traced and have no values."""
    try:
        mx.eval(arrays)
    except ValueError as error:
        if "function transformations" not in str(error):
            raise
        return False
    return True


def has_value(arrays: Any) -> bool:
    """`try_eval`, also for arrays that a compiled function has left behind uncaptured."""
    try:
        return try_eval(arrays)
    except RuntimeError as error:
        if "without a primitive" not in str(error):
            raise
        return False


def try_async_eval(arrays: list[mx.array]) -> bool:
    """Start to evaluate the arrays and say so, unless a transformation is following them.

    MLX has no call that says whether it is tracing, and `mx.eval` succeeds under `mx.grad`.
    """
    try:
        mx.async_eval(mx.depends(mx.array(0), arrays))
    except ValueError as error:
        if "transformation" not in str(error):
            raise
        return False
    return True


def refuse_traced(name: str, value: Any) -> None:
    """Raise if a setting that is read once is being traced. `mx.grad` would silently give 0."""
    if isinstance(value, mx.array) and not try_async_eval([value]):
        raise TypeError(f"{name} is read once, so it cannot be differentiated, mapped or compiled")


class _ThreadEnd:
    """Python deletes a thread's locals in that thread, before `join` returns."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __del__(self) -> None:
        if threading.get_ident() == self._thread:  # after a fork or at exit, it is another
            mx.clear_streams()


_own = threading.local()


def clean_up_when_thread_ends() -> None:
    """Have a worker thread end with `mx.clear_streams`, as MLX asks of one that compiles.

    Otherwise MLX frees the thread's compiled graphs after `join` has returned, and that aborts
    the process if Python is shutting down by then.
    """
    if not hasattr(_own, "end"):
        _own.end = None if threading.current_thread() is threading.main_thread() else _ThreadEnd()
