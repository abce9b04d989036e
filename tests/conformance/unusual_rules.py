"""Small rules that between them have every kind of state. The tests register them for a while."""

from dataclasses import dataclass, replace

import numpy as np

from refopt.arrays import Exact, FirstMoment, TreeValue, Weights, zeros
from refopt.rule import Rule
from refopt.state import State
from refopt.validation import DecayRate


@dataclass(frozen=True, eq=False, kw_only=True)
class TrustingState(State):
    velocity: FirstMoment


@dataclass(frozen=True)
class Trusting(Rule[TrustingState]):
    """It has a norm over the parameter."""

    momentum: DecayRate = 0.9

    def init(self, x):
        return TrustingState(velocity=zeros(x.shape))

    def step(self, x, g, state):
        v = self.momentum * state.velocity + g * np.linalg.norm(x) / (np.linalg.norm(g) + 1)
        return x - self.learning_rate * v, TrustingState(state.step + 1, velocity=v)


@dataclass(frozen=True, eq=False, kw_only=True)
class AveragingState(State):
    mean: Weights
    first_rate: Exact


@dataclass(frozen=True)
class Averaging(Rule[AveragingState]):
    """It has a scalar that starts from the rate, and a point to evaluate."""

    POINTWISE = True

    def init(self, x):
        return AveragingState(mean=x, first_rate=np.asanyarray(self.learning_rate))

    def step(self, x, g, state):
        x = x - state.first_rate * (g + (x - state.mean) / 2)
        return x, replace(state, step=state.step + 1, mean=(state.mean + x) / 2)

    def point_to_evaluate(self, x, state):
        return state.mean


@dataclass(frozen=True, eq=False, kw_only=True)
class PoolingState(State):
    size: TreeValue


@dataclass(frozen=True)
class Pooling(Rule[PoolingState]):
    """It has a sum over the tree."""

    memory: DecayRate = 0.9

    POINTWISE = True

    def init(self, x):
        return PoolingState(size=zeros(()))

    def measure(self, x, g, state):
        return {"size": abs(g), "count": np.ones_like(g)}

    def combine(self, totals, state):
        return replace(state, size=self.memory * state.size + totals["size"] / totals["count"])

    def step(self, x, g, state):
        return x - self.learning_rate * g / (state.size + 1), replace(state, step=state.step + 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class MixingState(State):
    gram: Exact


@dataclass(frozen=True)
class Mixing(Rule[MixingState]):
    """It has a matrix that does not run along the parameter's axes."""

    def init(self, x):
        return MixingState(gram=zeros((len(np.atleast_1d(x)),) * 2))

    def step(self, x, g, state):
        g = g.reshape(len(state.gram), -1)
        gram = state.gram / 2 + g @ g.T
        move = (gram @ g / (1 + np.sum(abs(gram))) + g).reshape(x.shape)
        return x - self.learning_rate * move, MixingState(state.step + 1, gram=gram)
