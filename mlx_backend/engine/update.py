"""What the backend needs of a rule: its scalars for one step, and the step itself."""

from types import SimpleNamespace
from typing import Any, ClassVar

import mlx.core as mx

import refopt
from mlx_backend.kernels.scalars import Scalar, scalar
from mlx_backend.state.fields import Moments

Coefficients = SimpleNamespace


class Arithmetic:
    """A rule's arithmetic, written once for every packing, dtype and device.

    `rule` is always the reference's frozen configuration, an instance of `SPEC`.
    `VECTORIZABLE` says that g++ can vectorize the step: it has one moment, and no square root.
    On a CPU, its large kernels then get their coefficients by way of float64.
    """

    SPEC: ClassVar[type[refopt.Rule[Any]]]
    VECTORIZABLE: ClassVar[bool] = False
    BY_SPEC: ClassVar[dict[type, type["Arithmetic"]]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "SPEC" in vars(cls):
            cls.BY_SPEC[cls.SPEC] = cls

    @staticmethod
    def coefficients(rule: Any, lr: mx.array, t: mx.array) -> dict[str, Scalar]:
        """Everything that is the same for all elements in step t, by name. One is "rate"."""
        raise NotImplementedError

    @staticmethod
    def advance(rule: Any, k: Coefficients, x: mx.array, g: mx.array, state: Moments) -> mx.array:
        """The new parameter. `k` has the coefficients, and new moments go to `state.put`."""
        raise NotImplementedError


def arithmetic_of(rule: refopt.Rule[Any]) -> type[Arithmetic]:
    """The backend's counterpart of a rule of the reference."""
    return Arithmetic.BY_SPEC[type(rule)]


def coefficients_of(rule: refopt.Rule[Any], lr: mx.array, step: mx.array) -> Coefficients:
    """The rule's coefficients for the step with this number, as inputs for its kernel."""
    named = arithmetic_of(rule).coefficients(rule, lr, scalar(step.astype(mx.float32)))
    return Coefficients(**{name: scalar(value) for name, value in named.items()})
