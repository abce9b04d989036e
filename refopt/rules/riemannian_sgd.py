"""Riemannian SGD is gradient descent for points that must stay on a curved space.

The gradient becomes a tangent vector, and the step follows the surface. The velocity is tangent
too, so it has to be carried along to each new point.

Bonnabel (2013), "Stochastic Gradient Descent on Riemannian Manifolds".
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from refopt.arrays import Array, FirstMoment, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rules.riemannian import RiemannianRule
from refopt.state import State
from refopt.validation import DecayRate, NonNegative


@dataclass(frozen=True, eq=False)
class RiemannianSGDState(State):
    """`velocity` is b, tangent at x. It exists once there has been momentum."""

    velocity: FirstMoment | None = None


@register
@dataclass(frozen=True)
class RiemannianSGD(RiemannianRule[RiemannianSGDState]):
    """SGD on a manifold. `RiemannianRule` has `manifold`, `weight_decay` and `stabilize`.

    Args:
        momentum: How much of the velocity survives a step. At 0, d = r and b is only transported.
        dampening: The share of each gradient that is kept out of the velocity.
        nesterov: Look one step ahead.

    >>> import numpy as np
    >>> from refopt import Sphere
    >>> rule, x = RiemannianSGD(0.25, manifold=Sphere()), np.array([1.0, 0.0])
    >>> rule.step(x, np.array([9.0, 3.0]), rule.init(x))[0]  # (1, −0.75) / 1.25
    array([ 0.8, -0.6])
    """

    momentum: NonNegative = 0.0
    _: KW_ONLY
    dampening: DecayRate = 0.0
    nesterov: bool = False

    POINTWISE = True
    OPTIONAL_ARRAYS = ("velocity",)

    def init(self, x: Array) -> RiemannianSGDState:
        """The velocity starts at zero."""
        return RiemannianSGDState(0, zeros(x.shape) if self.momentum else None)

    def step(
        self, x: Array, g: Array, state: RiemannianSGDState
    ) -> tuple[Array, RiemannianSGDState]:
        """One step.

        r = riemannian_gradient(x, g + weight_decay · decay_gradient(x))
        b ← momentum · b + (1 − dampening) · r      not dampened at t = 1
        d = b                                       Nesterov: d = r + momentum · b
        y = retract(x, −lr · d)
        b ← transport(x, y, b), then x ← y
        """
        t, b, lr, manifold = state.step + 1, state.velocity, self.learning_rate, self.manifold
        d = r = self.tangent_gradient(x, g)
        if b is not None and self.momentum:
            b = self.momentum * b + ((1 - self.dampening) * r if t > 1 else r)
            d = r + self.momentum * b if self.nesterov else b
        y = manifold.retract(x, -lr * d)
        if b is not None:
            b = manifold.transport(x, y, b)
        if self.stabilize and t % self.stabilize == 0:
            y, b = (manifold.project(y), None) if b is None else manifold.stabilize(y, b)
        return y, RiemannianSGDState(t, b)

    DIALECTS: ClassVar[Dialects] = {
        "geoopt": {"plain_decay": True},
        "manopt-rs": {"plain_decay": True},
    }
