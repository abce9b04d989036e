"""Rules as a user would write them, each beside a twin in NumPy. They use all of the contract."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

import mlx_backend as optim
import refopt


@dataclass(frozen=True, eq=False, kw_only=True)
class TrustState(refopt.State):
    velocity: refopt.FirstMoment


@dataclass(frozen=True)
class Trust(refopt.Rule[TrustState]):
    """It has a norm of each tensor."""

    momentum: refopt.DecayRate = 0.5
    weight_decay: refopt.NonNegative = 0.0

    def init(self, x):
        return TrustState(velocity=refopt.zeros(x.shape))

    def step(self, x, g, state):
        g = g + self.weight_decay * x
        b = self.momentum * state.velocity + np.sqrt(np.sum(x * x) / np.sum(g * g)) * g
        return x - self.learning_rate * b, TrustState(state.step + 1, velocity=b)


class TrustOnMlx(optim.Rule):
    SPEC = Trust

    def apply_single(self, gradient, parameter, state):
        gradient += self.weight_decay * parameter
        state["velocity"] *= self.momentum
        state["velocity"] += mx.linalg.norm(parameter) / mx.linalg.norm(gradient) * gradient
        return parameter - self.learning_rate * state["velocity"]


@dataclass(frozen=True, eq=False, kw_only=True)
class AnchorState(refopt.State):
    home: refopt.Weights
    reach: refopt.Exact
    rates: refopt.Exact
    square: refopt.SecondMoment


@dataclass(frozen=True)
class Anchor(refopt.Rule[AnchorState]):
    """It is elementwise, has a scalar, and starts from the parameter, the rate and a constant."""

    beta: refopt.DecayRate = 0.5
    weight_decay: refopt.NonNegative = 0.0

    POINTWISE = True

    def init(self, x):
        reach, square = self.learning_rate * abs(x), np.full(x.shape, 0.25)
        return AnchorState(home=x, reach=reach, rates=1.0, square=square)

    def step(self, x, g, state):
        t, rates = state.step + 1, state.rates + self.learning_rate
        square = self.beta * state.square + g * g
        move = state.reach * g / np.sqrt(square) / rates + self.beta**t * (x - state.home)
        x = (1 - self.learning_rate * self.weight_decay) * x - move
        return x, replace(state, step=t, rates=rates, square=square)

    def point_to_evaluate(self, x, state):
        return (x + state.home) / 2


class AnchorOnMlx(optim.Rule):
    SPEC = Anchor

    def init_single(self, parameter, state):
        state["reach"] = self.learning_rate * mx.abs(parameter)

    def apply_single(self, g, x, state):
        state["rates"] += self.learning_rate
        state["square"] = self.beta * state["square"] + g * g
        move = state["reach"] * g / mx.sqrt(state["square"]) / state["rates"]
        move += self.beta**self.step * (x - state["home"])
        return (1 - self.learning_rate * self.weight_decay) * x - move

    def point_to_evaluate(self, x, state):
        return (x + state["home"]) / 2


@dataclass(frozen=True, eq=False, kw_only=True)
class NormedState(refopt.State):
    size: refopt.TreeValue


@dataclass(frozen=True)
class Normed(refopt.Rule[NormedState]):
    """It sums over the whole tree."""

    beta: refopt.DecayRate = 0.5
    weight_decay: refopt.NonNegative = 0.0

    POINTWISE = True

    def init(self, x):
        return NormedState(size=2.0)

    def measure(self, x, g, state):
        return {"squares": (g * g + x * x) / state.size}

    def combine(self, totals, state):
        return replace(state, size=self.beta * state.size + np.sqrt(totals["squares"]))

    def step(self, x, g, state):
        g = g + self.weight_decay * x
        return x - self.learning_rate * g / state.size, replace(state, step=state.step + 1)


class NormedOnMlx(optim.Rule):
    SPEC = Normed

    def measure(self, g, x, state):
        return {"squares": (g * g + x * x) / state["size"]}

    def combine(self, totals, state):
        state["size"] = self.beta * state["size"] + mx.sqrt(totals["squares"])

    def apply_single(self, g, x, state):
        return x - self.learning_rate * (g + self.weight_decay * x) / state["size"]


@dataclass(frozen=True, eq=False, kw_only=True)
class SeldomState(refopt.State):
    mixing: refopt.Exact


@dataclass(frozen=True)
class Seldom(refopt.Rule[SeldomState]):
    """It has periodic work, with an operation that MLX cannot map, and a matrix in its state."""

    period: int = 3
    weight_decay: refopt.NonNegative = 0.0

    def init(self, x):
        return SeldomState(mixing=np.eye(2))

    def step(self, x, g, state):
        t, mixing = state.step + 1, state.mixing
        if t % self.period == 1:
            mixing = abs(np.linalg.qr(mixing + np.mean(g))[1])
        x = (1 - self.learning_rate * self.weight_decay) * x
        return x - self.learning_rate * mixing.sum() * g, SeldomState(t, mixing=mixing)


class SeldomOnMlx(optim.Rule):
    SPEC = Seldom

    def apply_single(self, g, x, state):
        def refreshed():
            return {"mixing": mx.abs(mx.linalg.qr(state["mixing"] + g.mean(), stream=mx.cpu)[1])}

        state.every(self.period, refreshed)
        x = (1 - self.learning_rate * self.weight_decay) * x
        return x - self.learning_rate * state["mixing"].sum() * g


RULES = [TrustOnMlx, AnchorOnMlx, NormedOnMlx, SeldomOnMlx]


@contextlib.contextmanager
def registered(*rules):
    with contextlib.ExitStack() as stack:
        for rule in rules:
            stack.callback(optim.unregister, optim.register(rule).SPEC.__name__)
        yield
