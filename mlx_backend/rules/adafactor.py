"""Adafactor, with its factors formed so that none leaves the range of float32."""

import math
from functools import reduce
from operator import mul
from typing import Literal, Unpack

import mlx.core as mx

import refopt
from mlx_backend.contract.moments import Moments
from mlx_backend.contract.numbers import Numbers
from mlx_backend.contract.update import Coefficients, Scalars, Update, finite_part, implements
from mlx_backend.kernels.norms import clip_factor, root
from mlx_backend.kernels.sums import BLOCK, total
from mlx_backend.kernels.workarounds import fusion_barrier, kernel_input
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Pair, Shared, declared
from mlx_backend.rules.coefficients import average, shrinking
from mlx_backend.rules.divisors import floored, floored_root


@implements(refopt.Adafactor)
class AdafactorUpdate(Update):
    @staticmethod
    def coefficients(
        rule: refopt.Adafactor, numbers: Numbers, lr: mx.array, t: mx.array
    ) -> Scalars:
        rate, (eps1, eps2) = lr, numbers.eps
        if rule.relative_step:
            cap = numbers.fixed_relative_step if rule.fixed_relative_step else lr
            rate = mx.minimum(1e-6 * t if rule.warmup_init else cap, mx.rsqrt(t))
        # Fused with other operations, Metal would take a faster and less exact power.
        rest = fusion_barrier(t**numbers.decay_rate)
        decay = numbers.weight_decay
        return {
            **average("beta1", numbers.beta_1),
            "beta2": 1 - rest,
            "beta2_rest": rest,
            "added": 0.0 if rule.eps_as_floor else eps1,
            "floor": eps1 if rule.eps_as_floor else 0.0,
            "eps2": eps2,
            "threshold": numbers.clip_threshold,
            "rate": rate,
            "decay": decay,
            "keep": shrinking((1 if rule.decay_scale == "one" else lr) * decay),
            "measured": 1 - lr * decay if rule.rms_after_decay else 1.0,
        }

    @staticmethod
    def update(
        rule: refopt.Adafactor, coef: Coefficients, x: mx.array, g: mx.array, state: Moments
    ) -> mx.array:
        def root_mean(square: mx.array) -> mx.array:
            return root(_mean(square, tuple(range(-len(state.shape), 0))))

        def averaged(name: str, square: mx.array) -> mx.array:
            return state.put(
                name, coef.beta2 * state[name] + coef.beta2_rest * (square + coef.added)
            )

        if axes := rule.factored_axes(state.shape):
            r = averaged("row_var", _mean(mx.square(g), axes[1:]))
            c = averaged("col_var", _mean(mx.square(g), axes[:1]))
            # Roots first: with a zero gradient, r · c is 1e-60 and so no float32.
            of_rows = floored_root(mx.maximum(_mean(r, axes[:1]), coef.floor)) / floored_root(r)
            factors = [fusion_barrier(of_rows), fusion_barrier(1 / floored_root(c))]
        else:
            factors = [1 / floored_root(averaged("variance", mx.square(g)))]
        if rule.eps_as_floor:
            ceiling = fusion_barrier(1 / floored(coef.floor.astype(g.dtype)))
            factors = [mx.minimum(reduce(mul, factors), ceiling)]
        u = reduce(mul, factors, g)  # g first: for a zero row and column, their product overflows
        alpha = coef.rate
        if rule.scale_parameter:
            size = mx.abs(coef.measured) * root_mean(finite_part(mx.square(x)))
            alpha = alpha * mx.maximum(coef.eps2, size)
        d = u * fusion_barrier(alpha * clip_factor(coef.threshold, root_mean(mx.square(u))))
        if rule.beta_1 is not None:
            d = state.put("exp_avg", coef.beta1 * state["exp_avg"] + coef.beta1_rest * d)
        if rule.decay_scale == "alpha":
            return fusion_barrier(shrinking(alpha * coef.decay)) * x - d
        return coef.keep * x - d


class Adafactor(RuleOptimizer):
    """`refopt.Adafactor` on MLX."""

    SPEC = refopt.Adafactor

    @declared
    def __init__(
        self,
        learning_rate: Number | None = 0.01,
        eps: Pair = (1e-30, 0.001),
        clip_threshold: Number = 1.0,
        decay_rate: Number = -0.8,
        beta_1: Number | None = None,
        weight_decay: Number = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        *,
        fixed_relative_step: Number | None = None,
        eps_as_floor: bool = False,
        decay_scale: Literal["lr", "alpha", "one"] = "lr",
        rms_after_decay: bool = False,
        min_dim_to_factor: int | None = None,
        **shared: Unpack[Shared],
    ) -> None: ...


def _mean(a: mx.array, axes: tuple[int, ...]) -> mx.array:
    count = math.prod(a.shape[axis] for axis in axes)
    # `mx.mean` would print 1 / count into the next kernel, and so compile one for each shape.
    return total(a, axes, longest=BLOCK) * kernel_input(1 / count)
