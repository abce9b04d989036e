"""Each optimizer declares its arguments in an `__init__` that `help()` and editors show."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, TypeVar, cast

import refopt
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.state.loss_scale import LossScaling

Init = TypeVar("Init", bound=Callable[..., None])
Pair = Sequence[Number]


class Shared(TypedDict, total=False):
    """The arguments that every optimizer takes. `RuleOptimizer` explains them."""

    groups: Sequence[refopt.Group]
    max_grad_norm: Number | None
    max_tensor_norm: Number | None
    max_grad_value: Number | None
    skip_nonfinite: bool | None
    clip_eps: Number
    loss_scaling: bool | LossScaling
    state_dtype: Literal["float32", "bfloat16", "int8"] | None
    rounding: Literal["residual", "stochastic"]
    shared_step: bool
    maximize: bool
    cautious: Literal[False, True, "rescaled"]
    cautious_decay: bool
    lookahead: tuple[Number, Number] | None
    ema: Number | None
    dialect: str | None
    shard_state: bool
    distributed_group: Any


def declared(init: Init) -> Init:
    """Make an `__init__` without a body hand the arguments that it is given to `_configure`.

    Those that are left out are not handed on, since a dialect may have other defaults for them.
    """
    signature = inspect.signature(init)

    @functools.wraps(init)
    def configure(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)  # it raises Python's own errors for arguments that do not fit
        given = signature.bind(self, *args, **kwargs).arguments
        shared = given.pop("shared", {})
        if unknown := sorted(shared.keys() - Shared.__annotations__.keys()):
            name = type(self).__name__
            raise TypeError(f"{name}() got an unexpected keyword argument {unknown[0]!r}")
        del given["self"]
        self._configure(**given, **shared)

    return cast(Init, configure)
