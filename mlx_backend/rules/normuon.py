"""NorMuon. Beyond Muon's work, it reads the orthogonalized matrix once, for its rows' squares."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, implements
from mlx_backend.kernels.norms import root
from mlx_backend.kernels.sums import BLOCK, total
from mlx_backend.kernels.workarounds import fusion_barrier, kernel_input
from mlx_backend.optimizers.hidden_layers import HiddenLayersOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Shared, declared
from mlx_backend.rules.coefficients import average
from mlx_backend.rules.divisors import floored_root
from mlx_backend.rules.muon import MuonUpdate, direction, orthogonalized, scaled_rate


@implements(refopt.NorMuon)
class NorMuonUpdate(MuonUpdate):
    @staticmethod
    def coefficients(rule: Any, numbers: Numbers, lr: mx.array, t: mx.array) -> Scalars:
        own = average("beta2", numbers.beta2) | {"row_eps": numbers.row_eps}
        return MuonUpdate.coefficients(rule, numbers, lr, t) | own

    @staticmethod
    def update(rule: Any, coef: Coefficients, x: mx.array, g: mx.array, state: Moments) -> mx.array:
        d = direction(coef, x, g, state)
        if x.ndim < 2:
            return coef.keep * x - coef.rate * d
        o = orthogonalized(rule, coef, d)
        count, rows, columns = o.shape

        def by_row(parts: mx.array) -> mx.array:
            parts = parts.reshape(count, rows, -1)
            return total(parts) if parts.shape[2] > 1 else parts

        squares = total(mx.square(o).reshape(x.shape), longest=BLOCK)
        weight = coef.beta2_rest / kernel_input(x.shape[-1])
        v = state.put("row_var", coef.beta2 * state["row_var"] + weight * squares)
        divisor = floored_root(by_row(v) / kernel_input(columns // x.shape[-1])) + coef.row_eps
        squares = by_row(squares)
        size = root(total(squares / divisor / divisor, (-2,)))
        orthogonal = kernel_input(math.sqrt(min(rows, columns)))
        wanted = root(total(squares, (-2,))) if rule.keep_norm else orthogonal
        size = size + coef.row_eps
        gain = scaled_rate(rule, coef, rows, columns) * wanted / mx.where(size == 0, 1, size)
        return coef.keep * x - (fusion_barrier(gain / divisor) * o).reshape(x.shape)


class NorMuon(HiddenLayersOptimizer):
    """`refopt.NorMuon` on MLX."""

    SPEC = refopt.NorMuon

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.02,
        momentum: Number = 0.95,
        weight_decay: Number = 0.0,
        nesterov: bool = True,
        ns_steps: int = 5,
        *,
        ns_coefficients: Sequence[Number] = (3.4445, -4.775, 2.0315),
        polar_express: bool = False,
        ns_dtype: Literal["bfloat16"] | None = None,
        batch_axes: int | None = None,
        eps: Number = 1e-7,
        scale: Literal["rows", "columns", "adamw", "none"] = "rows",
        decoupled_decay: bool = True,
        average_gradients: bool = True,
        bias_correction: bool = False,
        eps_as_floor: bool = False,
        beta2: Number = 0.95,
        row_eps: Number = 1e-10,
        keep_norm: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...
