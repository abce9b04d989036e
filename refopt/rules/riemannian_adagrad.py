"""Riemannian Adagrad is Adagrad for points that must stay on a curved space.

Each point sums the squared lengths of its gradients and divides its step by the root. It keeps
no tangent vector, so nothing needs transporting.

Bécigneul and Ganea (2019), "Riemannian Adaptive Optimization Methods".
"""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from refopt.arrays import Array, SecondMoment, floored, zeros
from refopt.registry import register
from refopt.rules.riemannian import RiemannianRule
from refopt.state import State
from refopt.validation import NonNegative


@dataclass(frozen=True, eq=False, kw_only=True)
class RiemannianAdagradState(State):
    """`sum` is s, one number per point."""

    sum: SecondMoment


@register
@dataclass(frozen=True)
class RiemannianAdagrad(RiemannianRule[RiemannianAdagradState]):
    """Adagrad on a manifold. `RiemannianRule` has `manifold`, `weight_decay` and `stabilize`.

    Args:
        eps: Keeps the divisor away from zero.
        lr_decay: Lowers the rate with each step of the parameter.

    >>> from refopt import Sphere
    >>> rule, x = RiemannianAdagrad(0.75, manifold=Sphere()), np.array([1.0, 0.0])
    >>> rule.step(x, np.array([9.0, 2.0]), rule.init(x))[0]  # (1, −0.75) / 1.25
    array([ 0.8, -0.6])
    """

    learning_rate: NonNegative = 1e-2
    eps: NonNegative = 1e-10
    _: KW_ONLY
    lr_decay: NonNegative = 0.0

    POINTWISE = True

    def init(self, x: Array) -> RiemannianAdagradState:
        """The sum starts at zero."""
        return RiemannianAdagradState(sum=zeros(self.manifold.moment_shape(x.shape)))

    def step(
        self, x: Array, g: Array, state: RiemannianAdagradState
    ) -> tuple[Array, RiemannianAdagradState]:
        """One step. ⟨·,·⟩ is the manifold's inner product at x.

        lr = learning_rate / (1 + (t − 1) · lr_decay)
        r = riemannian_gradient(x, g + weight_decay · decay_gradient(x))
        s ← s + ⟨r, r⟩
        x ← retract(x, −lr · r / (√s + eps))
        """
        t, manifold = state.step + 1, self.manifold
        lr = self.learning_rate / (1 + (t - 1) * self.lr_decay)
        r = self.tangent_gradient(x, g)
        s = state.sum + manifold.squared_lengths(x, r)
        x = manifold.retract(x, -lr * r / floored(np.sqrt(s) + self.eps))
        if self.stabilize and t % self.stabilize == 0:
            x = manifold.project(x)
        return x, RiemannianAdagradState(t, sum=s)
