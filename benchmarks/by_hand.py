"""The rules that `mlx.optimizers` lacks, as a user would write them for it, at their defaults.

They are written to be fast: what is the same for all parameters is worked out once in each step.
"""

from typing import Any

import mlx.core as mx
import mlx.optimizers
from mlx.utils import tree_map

State = dict[str, mx.array]


class ByHand(mlx.optimizers.Optimizer):
    """An optimizer whose `MOMENTS` start at zero, and whose `prepare` runs before each step."""

    MOMENTS: tuple[str, ...] = ("m", "v")

    def __init__(self, learning_rate: float) -> None:
        super().__init__()
        self._maybe_schedule("learning_rate", learning_rate)

    def init_single(self, parameter: mx.array, state: State) -> None:
        state.update({name: mx.zeros_like(parameter) for name in self.MOMENTS})

    def prepare(self, lr: mx.array, t: mx.array) -> tuple[mx.array, ...]:
        return (lr,)

    def apply_gradients(self, gradients: Any, parameters: Any) -> Any:
        self.scalars = self.prepare(self.learning_rate, (self.step + 1).astype(mx.float32))
        return super().apply_gradients(gradients, parameters)


def averaged(state: State, name: str, value: mx.array, beta: float) -> mx.array:
    state[name] = beta * state[name] + (1 - beta) * value
    return state[name]


class NAdam(ByHand):
    def __init__(self, learning_rate: float) -> None:
        super().__init__(learning_rate)
        self.state["product"] = mx.array(1.0)

    def prepare(self, lr: mx.array, t: mx.array) -> tuple[mx.array, ...]:
        mu, mu_next = (0.9 * (1 - 0.5 * 0.96 ** (0.004 * own)) for own in (t, t + 1))
        product = self.state["product"] = self.state["product"] * mu
        return lr * mu_next / (1 - product * mu_next), lr * (1 - mu) / (1 - product), 1 - 0.999**t

    def apply_single(self, g: mx.array, x: mx.array, state: State) -> mx.array:
        of_m, of_g, c2 = self.scalars
        m, v = averaged(state, "m", g, 0.9), averaged(state, "v", g * g, 0.999)
        return x - (of_m * m + of_g * g) / (mx.sqrt(v / c2) + 1e-8)


class RAdam(ByHand):
    def prepare(self, lr: mx.array, t: mx.array) -> tuple[mx.array, ...]:
        c2, limit = -mx.expm1(t * mx.log1p(mx.array(-0.001))), 1999
        rho = limit - 2 * t * (1 - c2) / c2
        r = mx.sqrt(c2 * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        return rho > 5, lr / (1 - 0.9**t) * mx.where(rho > 5, r, 1)

    def apply_single(self, g: mx.array, x: mx.array, state: State) -> mx.array:
        rectifies, rate = self.scalars
        m, v = averaged(state, "m", g, 0.9), averaged(state, "v", g * g, 0.999)
        return x - rate * m / mx.where(rectifies, mx.sqrt(v) + 1e-8, 1)


class Rprop(ByHand):
    def init_single(self, parameter: mx.array, state: State) -> None:
        state.update(
            last=mx.zeros_like(parameter), size=mx.full(parameter.shape, self.learning_rate)
        )

    def apply_single(self, g: mx.array, x: mx.array, state: State) -> mx.array:
        agreement = g * state["last"]
        factor = mx.where(agreement < 0, 0.5, mx.where(agreement > 0, 1.2, 1))
        state["size"] = mx.clip(state["size"] * factor, 1e-6, 50)
        state["last"] = mx.where(agreement < 0, 0, g)
        return x - state["size"] * mx.sign(state["last"])


class ASGD(ByHand):
    MOMENTS = ("mean",)

    def prepare(self, lr: mx.array, t: mx.array) -> tuple[mx.array, ...]:
        eta = lr / (1 + 1e-4 * lr * (t - 1)) ** 0.75
        return eta, 1 - 1e-4 * eta, 1 / mx.maximum(t - 1 - 1e6, 1)

    def apply_single(self, g: mx.array, x: mx.array, state: State) -> mx.array:
        eta, keep, mu = self.scalars
        x = keep * x - eta * g
        state["mean"] = state["mean"] + mu * (x - state["mean"])
        return x


class AdaBelief(ByHand):
    def prepare(self, lr: mx.array, t: mx.array) -> tuple[mx.array, ...]:
        return lr / (1 - 0.9**t), 1 - 0.999**t

    def apply_single(self, g: mx.array, x: mx.array, state: State) -> mx.array:
        rate, c2 = self.scalars
        m = averaged(state, "m", g, 0.9)
        v = state["v"] = 0.999 * state["v"] + 0.001 * mx.square(g - m) + 1e-16
        return x - rate * m / (mx.sqrt(v / c2) + 1e-16)


class Adan(ByHand):
    MOMENTS = ("m", "v", "n", "last")

    def prepare(self, lr: mx.array, t: mx.array) -> tuple[mx.array, ...]:
        return (t > 1) * 1.0, lr / (1 - 0.98**t), 0.92 * lr / (1 - 0.92**t), 1 - 0.99**t

    def apply_single(self, g: mx.array, x: mx.array, state: State) -> mx.array:
        has_last, of_m, of_v, c3 = self.scalars
        change, state["last"] = has_last * (g - state["last"]), g
        m, v = averaged(state, "m", g, 0.98), averaged(state, "v", change, 0.92)
        n = averaged(state, "n", mx.square(g + 0.92 * change), 0.99)
        return x - (of_m * m + of_v * v) / (mx.sqrt(n / c3) + 1e-8)


class AdEMAMix(ByHand):
    MOMENTS = ("m", "v", "slow")

    def prepare(self, lr: mx.array, t: mx.array) -> tuple[mx.array, ...]:
        return lr / (1 - 0.9**t), 5 * lr, 1 - 0.999**t

    def apply_single(self, g: mx.array, x: mx.array, state: State) -> mx.array:
        of_m, of_slow, c2 = self.scalars
        m, slow = averaged(state, "m", g, 0.9), averaged(state, "slow", g, 0.9999)
        v = averaged(state, "v", g * g, 0.999)
        return x - (of_m * m + of_slow * slow) / (mx.sqrt(v / c2) + 1e-8)


class ScheduleFreeAdamW(ByHand):
    def init_single(self, parameter: mx.array, state: State) -> None:
        state.update(z=parameter * 1, v=mx.zeros_like(parameter))

    def prepare(self, lr: mx.array, t: mx.array) -> tuple[mx.array, ...]:
        return lr, 1 / t, 1 - 0.9 * (1 - 1 / t), 1 - 0.999**t

    def apply_single(self, g: mx.array, y: mx.array, state: State) -> mx.array:
        lr, c, share, c2 = self.scalars
        move, z = lr * g / (mx.sqrt(averaged(state, "v", g * g, 0.999) / c2) + 1e-8), state["z"]
        state["z"] = z - move
        return y + c * (z - y) - share * move


class Prodigy(ByHand):
    """Its sums come before any update, so it cannot be written as an `apply_single` alone."""

    def __init__(self, learning_rate: float) -> None:
        super().__init__(learning_rate)
        self.state.update(d=mx.array(1e-6), progress=mx.array(0.0))

    def init_single(self, parameter: mx.array, state: State) -> None:
        state.update({name: mx.zeros_like(parameter) for name in "mvs"}, origin=parameter * 1)

    def apply_gradients(self, gradients: Any, parameters: Any) -> Any:
        own, beta3 = self.state, 0.999**0.5
        self.last_d, gain = own["d"], own["d"] / 1e-6 * own["d"] * self.learning_rate
        sums = []

        def measure(g: mx.array, x: mx.array, state: State) -> None:
            state["s"] = beta3 * state["s"] + gain * g
            sums.append(mx.stack([(g * (state["origin"] - x)).sum(), state["s"].abs().sum()]))

        tree_map(measure, gradients, parameters, own)
        progress, size = mx.stack(sums).sum(0)
        own["progress"] = beta3 * own["progress"] + gain * progress
        own["d"] = mx.maximum(own["d"], own["progress"] / size)
        return super().apply_gradients(gradients, parameters)

    def apply_single(self, g: mx.array, x: mx.array, state: State) -> mx.array:
        g = self.last_d * g
        m, v = averaged(state, "m", g, 0.9), averaged(state, "v", g * g, 0.999)
        return x - self.last_d * self.learning_rate * m / (mx.sqrt(v) + 1e-8 * self.state["d"])


BY_HAND = {kind.__name__: kind for kind in ByHand.__subclasses__()}
