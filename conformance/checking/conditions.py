"""Finds the narrowest thing that the wrong tensors share and the right ones lack."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from conformance.checking.tensors import Tensor
from conformance.checking.traits import BOUND, COUNTS, FLOORS, Traits, pooled, traits_in
from conformance.protocol.case import Case
from conformance.protocol.judge import Result
from refopt.arrays import Array

# Like the costs of conditions, these are in right cases that must be ruled out to earn them.
FURTHER = 0.8  # for each condition after the first, which one stray pass must not earn
ANOTHER_CAUSE = 1.0
MOST_CONDITIONS = 3
MOST_CANDIDATES = 20


@dataclass(frozen=True, eq=False)
class Condition:
    """A clause about a tensor.

    Attributes:
        covers: For each failed case, whether it is true of all its wrong tensors.
        holds: For each right tensor, whether it is true of that too.
        bound: If it is one: its value, and each right tensor's.
    """

    text: str
    cost: float
    covers: Array
    holds: Array
    bound: tuple[float, Array] | None = None


@dataclass(frozen=True)
class Circumstances:
    """When a fault shows.

    Attributes:
        clauses: All are true of every wrong tensor.
        alternatives: Other single clauses that tell wrong from right as well.
        exceptions: The cases that passed although the clauses are true of them.
        price: How poor an account this is: the costs of the clauses, and the right tensors left.
    """

    clauses: list[str]
    alternatives: list[str]
    exceptions: set[str]
    price: float


class Locator:
    """Compares tensors by their traits, which it works out once for each case.

    Args:
        pools: Give each tensor the traits of all in its case. An exception does not say which
            tensor caused it.
    """

    def __init__(self, pools: bool = False) -> None:
        self.pools = pools
        self._known: dict[Case, list[Traits]] = {}

    def traits(self, tensor: Tensor) -> Traits:
        case = tensor.result.case
        if case not in self._known:
            each = list(traits_in(case))
            self._known[case] = [pooled(each)] * len(each) if self.pools else each
        return self._known[case][tensor.position]

    def circumstances(
        self, wrong: Sequence[Tensor], right: Sequence[Tensor], refuted: Collection[str] = ()
    ) -> Circumstances:
        """The few clauses that rule out most right tensors. `refuted` ones are no cause."""
        weights = _weights(right)

        def left_by(chosen: Sequence[Condition]) -> Array:
            return np.all([np.ones(len(right), bool), *(own.holds for own in chosen)], axis=0)

        def price(chosen: Sequence[Condition]) -> float:
            costs = sum(own.cost for own in chosen) + FURTHER * len(chosen[1:])
            return round(weights @ left_by(chosen) + costs, 6)

        found = [own for own in self._conditions([wrong], right) if own.text not in refuted]
        found.sort(key=lambda own: price([own]))
        distinct = {own.holds.tobytes(): own for own in reversed(found)}
        useful = [own for own in found if distinct[own.holds.tobytes()] is own][:MOST_CANDIDATES]
        choices = (itertools.combinations(useful, n) for n in range(MOST_CONDITIONS + 1))
        best = min(itertools.chain(*choices), key=price)
        rivals = [own for own in found if own not in best and price([own]) <= price(best) + 0.11]
        left = itertools.compress(right, left_by(best))
        return Circumstances(
            [_worded(own, left_by([other for other in best if other is not own])) for own in best],
            [own.text for own in rivals[:2] if len(best) == 1],
            {tensor.result.case.id for tensor in left if tensor.result.status == "passed"},
            price(best),
        )

    def one_cause(self, wrong: Sequence[Tensor], right: Sequence[Tensor]) -> list[Result]:
        """The failed cases, or only those of one cause if two account for them better."""
        results = list(dict.fromkeys(tensor.result for tensor in wrong))
        by_case = [[tensor for tensor in wrong if tensor.result is own] for own in results]
        found = list(self._conditions(by_case, right))
        covers = np.array([own.covers for own in found], np.float32)
        holds = np.array([own.holds for own in found], np.float32)
        costs = np.array([own.cost for own in found])
        # Every pair of conditions at once. On the diagonal, each is alone.
        prices = costs[:, None] + (costs + FURTHER) * (1 - np.eye(len(found)))
        prices += (holds * _weights(right)) @ holds.T + ANOTHER_CAUSE
        first, second = np.unravel_index(np.argmax(covers @ covers.T / prices), prices.shape)
        part = list(itertools.compress(results, found[first].covers & found[second].covers))
        if not (others := [tensor for tensor in wrong if tensor.result not in part]):
            return results
        # At worst, each of the other cases has a cause of its own.
        rest = min(self.circumstances(others, right).price, 2.0 * (len(results) - len(part)))
        apart = prices[first, second] + rest
        return part if apart < self.circumstances(wrong, right).price else results

    def _conditions(
        self, sets: Sequence[Sequence[Tensor]], right: Sequence[Tensor]
    ) -> Iterator[Condition]:
        """Each clause that is true of all the wrong tensors in one of these sets."""
        ours = [[self.traits(tensor) for tensor in own] for own in sets]
        theirs = [self.traits(tensor) for tensor in right]
        shared = [
            {f: c for f, c in own[0].facts.items() if all(f in t.facts for t in own)}
            for own in ours
        ]
        for clause, cost in dict(fact for facts in shared for fact in facts.items()).items():
            covers = np.array([clause in facts for facts in shared])
            yield Condition(
                clause, cost, covers, np.array([clause in t.facts for t in theirs], bool)
            )
        for words, (_, cost) in dict(n for own in ours for n in own[0].numbers.items()).items():
            values, others = [_values(own, words) for own in ours], _values(theirs, words)
            lows, highs = (np.array([pick(own) for own in values]) for pick in (np.min, np.max))
            for low in () if words.startswith(FLOORS) else np.unique(lows[~np.isnan(lows)]):
                text = f"{words} is at least {number(low)}"
                yield Condition(text, cost, lows >= low, others >= low, (low, others))
            for high in () if words.startswith(COUNTS) else np.unique(highs[~np.isnan(highs)]):
                text = f"{words} is at most {number(high)}"
                yield Condition(text, cost + 0.1, highs <= high, others <= high, (high, others))
        if not self.pools:
            yield from _every_nth(sets, right)


def _values(tensors: Sequence[Traits], words: str) -> Array:
    return np.array([traits.numbers.get(words, [np.nan])[0] for traits in tensors], float)


def _weights(right: Sequence[Tensor]) -> Array:
    """A case of hundreds of tensors counts for more than a case of one, though not in full."""
    crowd = Counter(tensor.result for tensor in right)
    return np.array([crowd[tensor.result] ** -0.5 for tensor in right], np.float32)


def _every_nth(sets: Sequence[Sequence[Tensor]], right: Sequence[Tensor]) -> Iterator[Condition]:
    """A fault at the edge of each batch of tensors."""
    places = sorted({tensor.position for tensor in max(sets, key=len)})
    period = math.gcd(*np.diff(places).tolist())

    def holds(tensors: Sequence[Tensor]) -> Array:
        return np.array([(tensor.position - places[0]) % period == 0 for tensor in tensors], bool)

    if len(places) > 2 and period > 1:
        first = places[0] % period
        text = f"the tensor's position is one of {first}, {first + period}, … ({period} apart)"
        yield Condition(text, BOUND, np.array([holds(own).all() for own in sets]), holds(right))


def _worded(condition: Condition, relevant: Array) -> str:
    """A bound comes with the nearest value on its other side, since the true one lies between."""
    if condition.bound is not None:
        bound, values = condition.bound
        beyond = values[relevant & ~condition.holds & ~np.isnan(values)]
        if beyond.size:
            return f"{condition.text} (right at {number(beyond[abs(beyond - bound).argmin()])})"
    return condition.text


def number(value: float) -> str:
    """A count with its thousands marked, or any other number in short."""
    return f"{int(value):,}" if float(value).is_integer() and abs(value) < 1e9 else f"{value:.8g}"
