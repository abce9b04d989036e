"""The twiddle factors of an FFT are complex numbers on the unit circle.

Only their angles are free, so this rule reduces the gradient to one number per twiddle and turns
each by an angle. The magnitude then stays 1 without any penalty.

Dao et al. (2019), "Learning Fast Algorithms for Linear Transforms Using Butterfly
Factorizations", describes such networks.
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal

import numpy as np

from refopt.arrays import Array, FirstMoment, SecondMoment, Shape, floored, norm, zeros
from refopt.configuration import Dialects
from refopt.registry import register
from refopt.rule import Rule
from refopt.state import State
from refopt.validation import DecayRate, NonNegative, Positive

Method = Literal["sgd", "adam", "diag_precond", "gauss_newton"]


@dataclass(frozen=True, eq=False, kw_only=True)
class TwiddleState(State):
    """`exp_avg` is m, for Adam; `exp_avg_sq` is v, also for diag_precond. One entry per angle."""

    exp_avg: FirstMoment | None = None
    exp_avg_sq: SecondMoment | None = None


@register
@dataclass(frozen=True)
class Twiddle(Rule[TwiddleState]):
    """Descent on the unit circle. The parameter's elements are (re, im) pairs, in order.

    Args:
        method: How the angle gradient a becomes the turn d.
        betas: How much of m and of v survives a step.
        eps: Keeps the divisor away from zero.
        grad_clip: The largest norm of the whole of a, or of g for Cartesian SGD. 0 is no limit.
        on_angles: With "sgd", turn by lr · a. Otherwise it steps x ← x − lr · g in the plane.
        project: After such a Cartesian step, return to the circle.
        damping: The least curvature that "gauss_newton" assumes.

    >>> rule, x = Twiddle(np.pi / 2, eps=0), np.array([1.0, 0.0])
    >>> rule.step(x, np.array([5.0, 2.0]), rule.init(x))[0].round(9)  # a = 2, d = 1
    array([ 0., -1.])
    """

    method: Method = "adam"
    _: KW_ONLY
    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    grad_clip: NonNegative = 0.0
    on_angles: bool = False
    project: bool = True
    damping: Positive = 1e-3

    TINY = 1e-12  # a twiddle smaller than this has no direction

    @property
    def is_constrained(self) -> bool:
        """Twiddles lie on the circle, unless Cartesian SGD is told not to return there."""
        return self.project or self.on_angles or self.method != "sgd"

    def projected(self, x: Array) -> Array:
        """Each pair, scaled to length 1."""
        w = x.reshape(-1, 2)
        return (w / np.maximum(norm(w), self.TINY)).reshape(x.shape) if self.is_constrained else x

    def check_parameter(self, shape: Shape, dtype: str) -> None:
        """Raise unless the parameter holds pairs that can stay on the circle."""
        if not shape or shape[-1] % 2:
            raise ValueError(f"twiddles are (re, im) pairs along the last axis, got shape {shape}")
        if dtype in ("bfloat16", "float16"):
            raise TypeError(f"{dtype} is too coarse for points on the circle: use float32")

    def init(self, x: Array) -> TwiddleState:
        """The averages start at zero."""
        return TwiddleState(
            exp_avg=zeros([x.size // 2]) if self.method == "adam" else None,
            exp_avg_sq=zeros([x.size // 2]) if self.method in ("adam", "diag_precond") else None,
        )

    def step(self, x: Array, g: Array, state: TwiddleState) -> tuple[Array, TwiddleState]:
        """One step on the twiddles w, with the gradient G = ∂L/∂re + i · ∂L/∂im.

        u = w / |w|
        a = clip(Im(G · conj(u)))
        m ← beta1 · m + (1 − beta1) · a         c1 = 1 − beta1^t
        v ← beta2 · v + (1 − beta2) · a²        c2 = 1 − beta2^t
        d = (m / c1) / (√(v / c2) + eps)        adam
        d = a / (√v + eps)                      diag_precond
        d = a / (a² + damping)                  gauss_newton
        d = a                                   sgd on angles
        w ← u · exp(−i · lr · d)
        """
        t, lr, (beta1, beta2) = state.step + 1, self.learning_rate, self.betas
        w, g, m, v = x.reshape(-1, 2), g.reshape(-1, 2), state.exp_avg, state.exp_avg_sq
        if self.method == "sgd" and not self.on_angles:
            w = w - lr * self.clip(g)
            w = w / np.maximum(norm(w), self.TINY) if self.project else w
            return w.reshape(x.shape), TwiddleState(t)
        u_re, u_im = (w / np.maximum(norm(w), self.TINY)).T
        d = a = self.clip(g[:, 1] * u_re - g[:, 0] * u_im)
        if v is not None:
            v = beta2 * v + (1 - beta2) * a * a
            d = a / floored(np.sqrt(v) + self.eps)
        if m is not None and v is not None:
            m = beta1 * m + (1 - beta1) * a
            d = m / (1 - beta1**t) / floored(np.sqrt(v / (1 - beta2**t)) + self.eps)
        if self.method == "gauss_newton":
            d = a / floored(a * a + self.damping)
        cos, sin = np.cos(lr * d), np.sin(lr * d)
        w = np.stack([u_re * cos + u_im * sin, u_im * cos - u_re * sin], axis=-1)
        return w.reshape(x.shape), TwiddleState(t, exp_avg=m, exp_avg_sq=v)

    def clip(self, z: Array) -> Array:
        """z, shortened to the norm `grad_clip` if it is longer."""
        if not self.grad_clip:
            return z
        return z * (self.grad_clip / np.maximum(np.sqrt(np.sum(z * z)), self.grad_clip))

    DIALECTS: ClassVar[Dialects] = {"rlx-fft": {"on_angles": True}}
