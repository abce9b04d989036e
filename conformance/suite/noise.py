"""Arithmetic that errs as a narrower type might, so that running a rule measures its own errors.

Every operation on a `Noisy` array adds ± one unit roundoff of its result, with a random sign. The
spread of many such runs is what rounding can do to that computation on those inputs, cancellation
included. This is Monte Carlo arithmetic (Parker, 1997). The rules need no change for it.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from refopt.arrays import Array

# Roundoffs per operation, where that is not 1. The larger ones leave room for a GPU's functions.
EXACT = "absolute negative positive maximum minimum sign conjugate copysign fmax fmin"
LOOSE = "power exp expm1 log log1p sin cos tanh sinh cosh arcsinh arctan2"
WEIGHTS = dict.fromkeys(EXACT.split(), 0) | dict.fromkeys(LOOSE.split(), 4)
WEIGHTS |= {"divide": 2, "reciprocal": 2, "sqrt": 2}
DECOMPOSITIONS = {np.linalg.svd, np.linalg.eigh, np.linalg.qr, np.fft.fft}
# NumPy computes these without a ufunc, so they would not err by themselves.
PRODUCTS = {np.dot, np.vdot, np.inner, np.outer, np.tensordot, np.einsum}
ARRANGEMENTS = {np.where, np.concatenate, np.stack}


class Format(NamedTuple):
    """A type's relative rounding error, and the magnitude below which a GPU flushes it to zero."""

    roundoff: float
    tiny: float


FLOAT32 = Format(2.0**-24, 2.0**-126)
# Four roundoffs, since the reference's own float64 result is no more exact than a target's.
FLOAT64 = Format(2.0**-51, 2.0**-1022)
FLOAT64_EXPONENT = 0x7FF << 52

_noise: ContextVar[tuple[Format, np.random.Generator]] = ContextVar("noise")
_narrow: ContextVar[np.dtype | None] = ContextVar("narrow", default=None)


@contextmanager
def erring_like(kind: Format, seed: int) -> Iterator[None]:
    """Within this block, `Noisy` and `Rounded` numbers err as this format does."""
    token = _noise.set((kind, np.random.default_rng(seed)))
    try:
        yield
    finally:
        _noise.reset(token)


@contextmanager
def rounding_results_to(dtype: np.dtype | None) -> Iterator[None]:
    """Within this block, each array that an operation returns is also rounded to this dtype.

    That is how libraries compute in 16 bits: in float32 inside an operation, sums included.
    Scalars are left alone, as they are hyperparameters and what is computed from them.
    """
    token = _narrow.set(dtype)
    try:
        yield
    finally:
        _narrow.reset(token)


def spacing(magnitude: Array, dtype: np.dtype) -> Array:
    """The distance between neighbouring numbers of this dtype, at this magnitude."""
    limits = ml_dtypes.finfo(dtype)
    bits = np.asarray(np.maximum(magnitude, float(limits.smallest_normal))).view(np.int64)
    return (bits & FLOAT64_EXPONENT).view(np.float64) * 2.0**-limits.nmant


def rounded(value: Array, gap: Callable[[Array], Array]) -> "Noisy":
    """The value as if rounded to the nearest level, where `gap` gives the levels' distance.

    The levels are shifted at random. So each error is uniform within half a gap, and yet equal
    values err alike, as they really do. Rounding keeps a zero, and never changes a sign.
    """
    plain = np.asarray(value, np.float64)
    magnitude, shift = abs(plain), _noise.get()[1].random()
    gaps = gap(magnitude)
    level = np.maximum(np.rint(magnitude / gaps + shift) - shift, 0)
    return np.asarray(np.sign(plain) * level * gaps).view(Noisy)


def rounded_to(value: Array, dtype: np.dtype, gaps: float = 1.0) -> "Noisy":
    """The value as if rounded to this dtype. With 2 gaps, either neighbour may be taken."""
    return rounded(value, lambda magnitude: gaps * spacing(magnitude, dtype))


def _disturbed(value: Any, size: Any) -> "Noisy":
    """The value ± one roundoff of `size`."""
    (roundoff, tiny), rng = _noise.get()
    draw = rng.random(np.shape(value))
    sign = np.copysign(roundoff, draw - 0.5)
    if np.iscomplexobj(value):
        sign = sign + 1j * np.copysign(roundoff, draw % 0.5 - 0.25)
    return np.where((abs(value) < tiny) & (draw < 0.5), 0, value + sign * size).view(Noisy)


def _plain(value: Any) -> Any:
    if isinstance(value, Rounded):
        exact = _noise.get()[0] is FLOAT64 or float(np.float32(value)) == value
        value = float(value) if exact else _disturbed(float(value), abs(value))
    if isinstance(value, list):
        return [_plain(entry) for entry in value]
    return value.view(np.ndarray) if isinstance(value, Noisy) else value


class Noisy(np.ndarray):
    """A float64 array whose operations err."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        operands, out = [_plain(entry) for entry in inputs], options.pop("out", None)
        result = getattr(ufunc, method)(*operands, **options)
        if method == "at":
            operands[0][...] = _disturbed(operands[0], abs(operands[0]) + abs(operands[2]).max())
            return None
        if np.asarray(result).dtype.kind not in "fc":
            return result
        narrow = _narrow.get()
        if narrow is not None and np.ndim(result) and WEIGHTS.get(ufunc.__name__, 1):
            result = rounded_to(result, narrow)  # beside this, float32's errors are nothing
        else:
            result = _disturbed(result, _error_size(ufunc, method, operands, options, result))
        if out is not None:
            out[0][...] = result
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in ARRANGEMENTS:
            return function(*map(_plain, args), **kwargs).view(Noisy)
        if function in PRODUCTS:
            return _product(function, [_plain(entry) for entry in args], kwargs)
        if function is np.linalg.norm:
            norm = function(*map(_plain, args), **kwargs)
            return _disturbed(norm, np.sqrt(args[0].size / max(np.size(norm), 1)) * norm)
        if function not in DECOMPOSITIONS:
            return super().__array_function__(function, types, args, kwargs)
        # These are backward stable: nearly the exact result for a nearby input.
        a = _plain(args[0])
        result = function(_plain(_disturbed(a, np.sqrt(a.shape[-1]) * _largest(a))), **kwargs)
        if not isinstance(result, tuple):
            return _disturbed(result, _largest(result))
        return tuple(_disturbed(part, np.sqrt(a.shape[-1]) * abs(part)) for part in result)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(super().__getitem__(index)).view(Noisy)


def _error_size(ufunc: np.ufunc, method: str, operands: Any, options: Any, result: Any) -> Any:
    """The magnitude of which an operation's error is one roundoff."""
    # A sum of n terms, in any order, errs by about √n roundoffs of Σ|term|
    # (Higham and Mary, 2019).
    if ufunc is np.matmul:
        return np.sqrt(operands[0].shape[-1]) * (abs(operands[0]) @ abs(operands[1]))
    if ufunc is np.add and method == "reduce":
        terms = operands[0].size / max(np.size(result), 1)
        return np.sqrt(max(terms - 1, 0)) * np.add.reduce(abs(operands[0]), **options)
    return WEIGHTS.get(ufunc.__name__, 1) * abs(result)


def _product(function: Callable[..., Any], args: list[Any], kwargs: Any) -> Noisy:
    def of(change: Callable[[Array], Array]) -> Array:
        return function(*(change(a) if isinstance(a, np.ndarray) else a for a in args), **kwargs)

    return _disturbed(of(np.asarray), np.sqrt(of(np.ones_like)) * of(np.abs))


def _largest(a: Array) -> Array:
    return abs(a).max(axis=tuple(range(-min(a.ndim, 2), 0)), keepdims=True)


def _operation(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[..., Any]:
    def method(self: "Rounded", other: Any) -> Any:
        own = np.asarray(_plain(self)).view(Noisy)
        return function(other, own) if reflected else function(own, other)

    return method


class Rounded(float):
    """A hyperparameter. If float32 cannot hold it, each use of it may be rounded differently.

    Libraries do that: one rounds β and subtracts it from 1, and another rounds 1 − β.
    """

    __add__ = __radd__ = _operation(operator.add, False)
    __mul__ = __rmul__ = _operation(operator.mul, False)
    __sub__, __rsub__ = _operation(operator.sub, False), _operation(operator.sub, True)
    __pow__, __rpow__ = _operation(np.power, False), _operation(np.power, True)
    __truediv__ = _operation(operator.truediv, False)
    __rtruediv__ = _operation(operator.truediv, True)
