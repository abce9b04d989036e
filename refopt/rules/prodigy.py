"""Prodigy is Adam that finds its own step size d.

The best step size is in proportion to the distance from the start to a solution. While gradients
keep pointing away from the start, that distance must be longer than the way so far, and d grows.
It starts tiny, never falls, and is one number for all parameters. The rate multiplies it.

Mishchenko and Defazio (2024), "Prodigy: An Expeditiously Adaptive Parameter-Free Learner".
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, ClassVar

import numpy as np

from refopt.arrays import Array, FirstMoment, SecondMoment, TreeValue, Weights, floored, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.rules.weight_decay import decay
from refopt.state import State
from refopt.stepping import Totals
from refopt.validation import DecayRate, NonNegative, Positive, Range


@dataclass(frozen=True, eq=False, kw_only=True)
class ProdigyState(State):
    """`exp_avg` is m; `exp_avg_sq` is v; `grad_sum` is s; `origin` is x0.

    m and v are the paper's divided by d0 and by d0², so that v underflows no sooner than Adam's.
    All parameters share five numbers: `d` for the next step, `last_d` of the latest step, `first_d`
    (which is d0), `d_max`, and `d_numerator` (which is r).
    """

    exp_avg: FirstMoment
    exp_avg_sq: SecondMoment
    grad_sum: FirstMoment
    origin: Weights
    d: TreeValue
    last_d: TreeValue
    first_d: TreeValue
    d_max: TreeValue
    d_numerator: TreeValue


@register
@dataclass(frozen=True)
class Prodigy(Rule[ProdigyState]):
    """Adam with an estimate of the distance to a solution.

    Args:
        betas: How much of m and of v survives a step.
        eps: Keeps the divisor away from zero.
        weight_decay: The strength of weight decay.
        beta3: How much of r and of s survives a step. None stands for √beta2.
        d0: The first d. With less than 1e-12, v could overflow in float32.
        d_coef: Multiplies the estimate of d. Tune this in place of the rate.
        growth_rate: The factor by which d may grow in one step, once it has left d0.
        bias_correction: Multiply the rate by √(1 − beta2^t) / (1 − beta1^t).
        safeguard_warmup: Leave the rate out of s, so that a warm-up does not inflate d.
        decoupled_decay: Shrink the parameter instead of adding to the gradient.

    >>> rule, x = Prodigy(), np.array([0.0])
    >>> state = rule.init(x)
    >>> for _ in range(300):
    ...     x, state = rule.step(x, x - 50, state)  # the minimum is 50 away, and d starts at 1e-6
    >>> x.round(2), bool(1 < state.d < 50)
    (array([50.]), True)
    """

    learning_rate: NonNegative = 1.0
    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    _: KW_ONLY
    beta3: DecayRate | None = None
    d0: Annotated[float, Range(1e-12)] = 1e-6
    d_coef: Positive = 1.0
    growth_rate: Annotated[float, Range(1)] | None = None
    bias_correction: bool = False
    safeguard_warmup: bool = False
    decoupled_decay: bool = True

    POINTWISE = True

    def init(self, x: Array) -> ProdigyState:
        """x0 is the parameter, every d starts as d0, and all else at zero."""
        zero, d0 = zeros(x.shape), np.asarray(self.d0)
        shared = {"d": d0, "last_d": d0, "first_d": d0, "d_max": d0, "d_numerator": zeros(())}
        return ProdigyState(0, exp_avg=zero, exp_avg_sq=zero, grad_sum=zero, origin=x, **shared)

    def measure(self, x: Array, g: Array, state: ProdigyState) -> dict[str, Array]:
        """The terms of the two sums in the equations of `step`."""
        w, lr = state.d / state.first_d, self._rate(state)
        g = decay(x, g, lr, self.weight_decay, self.decoupled_decay)[1]
        progress = w * state.d * lr * g * (state.origin - x)
        return {"progress": progress, "size": abs(self._grad_sum(g, state.d, state))}

    def combine(self, totals: Totals, state: ProdigyState) -> ProdigyState:
        """The next d, by the equations of `step`."""
        d, d_max = state.d, state.d_max
        r = self._beta3() * state.d_numerator + totals["progress"]
        if totals["size"] > 0:
            d_max = np.maximum(d_max, self.d_coef * r / totals["size"])
            is_free = self.growth_rate is None or d == state.first_d
            d = d_max if is_free else np.minimum(d_max, d * self.growth_rate)
        return replace(state, d=d, last_d=state.d, d_max=d_max, d_numerator=r)

    def step(self, x: Array, g: Array, state: ProdigyState) -> tuple[Array, ProdigyState]:
        """One step. Σ goes over all elements of all parameters that have a gradient.

        w = d / d0
        s ← beta3 · s + w · d · lr · g
        r ← beta3 · r + Σ w · d · lr · g · (x0 − x)
        d_max ← max(d_max, d_coef · r / Σ |s|)
        next_d = min(d_max, growth_rate · d), or d if Σ |s| = 0
        m ← beta1 · m + (1 − beta1) · w · g
        v ← beta2 · v + (1 − beta2) · (w · g)²
        x ← (1 − d · lr · weight_decay) · x − d · lr · m / (√v + eps · next_d / d0)
        d ← next_d
        """
        (beta1, beta2), d, next_d = self.betas, state.last_d, state.d
        w, lr = d / state.first_d, self._rate(state)
        x, g = decay(x, g, d * lr, self.weight_decay, self.decoupled_decay)
        s = self._grad_sum(g, d, state)
        m = beta1 * state.exp_avg + (1 - beta1) * w * g
        v = beta2 * state.exp_avg_sq + (1 - beta2) * (w * g) * (w * g)
        x = x - d * lr * m / floored(np.sqrt(v) + self.eps * next_d / state.first_d)
        return x, replace(state, step=state.step + 1, exp_avg=m, exp_avg_sq=v, grad_sum=s)

    def _rate(self, state: ProdigyState) -> float:
        t, (beta1, beta2) = state.step + 1, self.betas
        correction = (1 - beta2**t) ** 0.5 / (1 - beta1**t) if self.bias_correction else 1
        return self.learning_rate * correction

    def _beta3(self) -> float:
        return self.betas[1] ** 0.5 if self.beta3 is None else self.beta3

    def _grad_sum(self, g: Array, d: Array, state: ProdigyState) -> Array:
        # Even with the safeguard, a group that is frozen by a rate of 0 must not hold d down.
        lr = 1 if self.safeguard_warmup and self.learning_rate else self._rate(state)
        return self._beta3() * state.grad_sum + d / state.first_d * d * lr * g

    DIALECTS: ClassVar[Dialects] = {"optax": {"bias_correction": True, "shared_step": True}}
