"""What the backend needs of a rule: its scalars for one step, and the step itself."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers

Coefficients = SimpleNamespace
Scalars = dict[str, mx.array | float]


class Update:
    """A rule's arithmetic, written once for every packing, dtype and device.

    It is written for one parameter: a sum over x is that parameter's sum. Only `coefficients`
    and `update` are required. The other methods are the counterparts of the reference's.

    `rule` has the rule's switches. In place of each number it has only whether there is one, so
    that no value can end up in a kernel's source. The values are in `numbers`, as arrays.

    Attributes:
        SWITCHES: The numbers that leave work out if they have only ever been a plain 0. In `rule`
            they are then false. Otherwise the arithmetic runs, and must be right for 0 too.
        FIXED: The numbers that no step reads, and that therefore cannot follow a schedule.
    """

    SWITCHES: ClassVar[tuple[str, ...]] = ()
    FIXED: ClassVar[tuple[str, ...]] = ()

    @staticmethod
    def coefficients(rule: Any, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        """Everything that is the same for all elements of a parameter in its step t, by name."""
        raise NotImplementedError

    @staticmethod
    def update(rule: Any, coef: Coefficients, x: mx.array, g: mx.array, state: Moments) -> mx.array:
        """The new parameter. New moments go to `state.put`.

        An infinite element of x must stay infinite and spoil nothing else. So x itself may only be
        scaled by a `shrinking` factor and added to, and other terms need `finite_part`.
        """
        raise NotImplementedError

    @staticmethod
    def start(rule: Any, coef: Coefficients, x: mx.array) -> dict[str, mx.array]:
        """The first values of the Exact arrays that start from the parameter or from the rate."""
        return {}

    @staticmethod
    def measure(
        rule: Any, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> dict[str, mx.array]:
        """Terms of the shape of x, to be summed over all parameters. `coef` has the old values."""
        raise NotImplementedError

    @staticmethod
    def combine(rule: Any, numbers: Numbers, totals: dict[str, mx.array]) -> dict[str, mx.array]:
        """The new TreeValues. The old ones are in `numbers.tree`."""
        raise NotImplementedError

    @staticmethod
    def point_to_evaluate(rule: Any, coef: Coefficients, x: mx.array, state: Moments) -> mx.array:
        """The rule's result so far, if that is not the parameter that it trains."""
        return x

    @staticmethod
    def projected(rule: Any, coef: Coefficients, x: mx.array) -> mx.array:
        """A valid value of the parameter near x."""
        return x

    @staticmethod
    def only_shrinks(rule: Any) -> bool:
        """Whether weight decay acts only as `coef.keep * x`. Then no cautious step runs twice."""
        return False


def finite_part(term: mx.array) -> mx.array:
    """A term made from the parameter, with 0 for infinite elements, as an attention mask has."""
    return mx.where(mx.abs(term) < mx.inf, term, 0)


U = TypeVar("U", bound=type[Update])

_UPDATES: dict[type, type[Update]] = {}


def implements(*rules: type[refopt.Rule[Any]]) -> Callable[[U], U]:
    """Declare an `Update` to be the backend's counterpart of these rules of the reference."""

    def register(update: U) -> U:
        if taken := [rule.__name__ for rule in rules if rule in _UPDATES]:
            raise ValueError(f"the backend implements {taken[0]} already")
        _UPDATES.update(dict.fromkeys(rules, update))
        return update

    return register


def update_of(rule: type[refopt.Rule[Any]]) -> type[Update]:
    """The backend's counterpart of a rule of the reference."""
    if rule not in _UPDATES:
        raise TypeError(f"the backend does not implement {rule.__name__}")
    return _UPDATES[rule]


def forget(rule: type[refopt.Rule[Any]]) -> None:
    """Undo `implements`."""
    _UPDATES.pop(rule, None)
