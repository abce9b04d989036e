"""Riemannian Adam is Adam for points that must stay on a curved space.

The gradient becomes a tangent vector, the step follows the surface, and the momentum is carried
along to the new point. A curved space has no preferred coordinates, so each point has one second
moment, not one per coordinate.

Bécigneul and Ganea (2019), "Riemannian Adaptive Optimization Methods".
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from refopt.arrays import Array, FirstMoment, SecondMoment, floored, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rules.riemannian import RiemannianRule
from refopt.state import State
from refopt.validation import DecayRate, NonNegative


@dataclass(frozen=True, eq=False, kw_only=True)
class RiemannianAdamState(State):
    """`exp_avg` is m, tangent at x; `exp_avg_sq` is v and `max_exp_avg_sq` v_max, per point."""

    exp_avg: FirstMoment
    exp_avg_sq: SecondMoment
    max_exp_avg_sq: SecondMoment | None = None


@register
@dataclass(frozen=True)
class RiemannianAdam(RiemannianRule[RiemannianAdamState]):
    """Adam on a manifold. `RiemannianRule` has `manifold`, `weight_decay` and `stabilize`.

    Args:
        betas: How much of m and of v survives a step.
        eps: Keeps the divisor away from zero.
        amsgrad: Divide by the largest v so far.
        lr_decay: Lowers the rate with each step of the parameter.
        eps_hat: Add eps before v is corrected, which is to use eps / √c2.

    >>> from refopt import Sphere
    >>> rule, x = RiemannianAdam(0.75, eps=0, manifold=Sphere()), np.array([1.0, 0.0])
    >>> rule.step(x, np.array([9.0, 2.0]), rule.init(x))[0]  # (1, −0.75) / 1.25
    array([ 0.8, -0.6])
    """

    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    _: KW_ONLY
    amsgrad: bool = False
    lr_decay: NonNegative = 0.0
    eps_hat: bool = False

    POINTWISE = True

    def init(self, x: Array) -> RiemannianAdamState:
        """All averages start at zero."""
        m, v = zeros(x.shape), zeros(self.manifold.moment_shape(x.shape))
        return RiemannianAdamState(
            exp_avg=m, exp_avg_sq=v, max_exp_avg_sq=v if self.amsgrad else None
        )

    def step(
        self, x: Array, g: Array, state: RiemannianAdamState
    ) -> tuple[Array, RiemannianAdamState]:
        """One step. ⟨·,·⟩ is the manifold's inner product at x.

        lr = learning_rate / (1 + (t − 1) · lr_decay)
        r = riemannian_gradient(x, g + weight_decay · decay_gradient(x))
        m ← beta1 · m + (1 − beta1) · r             c1 = 1 − beta1^t
        v ← beta2 · v + (1 − beta2) · ⟨r, r⟩        c2 = 1 − beta2^t
        w = v                       amsgrad: w = v_max ← max(v_max, v)
        u = −lr · (m / c1) / (√(w / c2) + eps)
        y = retract(x, u)
        m ← transport(x, y, m), then x ← y
        """
        t, manifold, (beta1, beta2) = state.step + 1, self.manifold, self.betas
        m, v, v_max = state.exp_avg, state.exp_avg_sq, state.max_exp_avg_sq
        lr = self.learning_rate / (1 + (t - 1) * self.lr_decay)
        r = self.tangent_gradient(x, g)
        m = beta1 * m + (1 - beta1) * r
        w = v = beta2 * v + (1 - beta2) * manifold.squared_lengths(x, r)
        if v_max is not None:
            w = v_max = np.maximum(v_max, v)
        c1, c2 = 1 - beta1**t, 1 - beta2**t
        eps = self.eps / np.sqrt(c2) if self.eps_hat else self.eps
        u = -lr * (m / c1) / floored(np.sqrt(w / c2) + eps)
        y = manifold.retract(x, u)
        m = manifold.transport(x, y, m)
        if self.stabilize and t % self.stabilize == 0:
            y, m = manifold.stabilize(y, m)
        return y, RiemannianAdamState(t, exp_avg=m, exp_avg_sq=v, max_exp_avg_sq=v_max)

    DIALECTS: ClassVar[Dialects] = {
        "geoopt": {"plain_decay": True},
        "manopt-rs": {"plain_decay": True, "eps_hat": True},
    }
