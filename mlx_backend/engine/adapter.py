"""Between the leaves of a tree and the parameters that step, where those are not the same.

A shared parameter steps once, with the sum of its gradients. A complex one steps as pairs of reals.
"""

from collections import defaultdict
from typing import Any, NamedTuple, Self

import mlx.core as mx

from mlx_backend.engine.checks import check_gradient
from mlx_backend.engine.trees import GivenRows
from mlx_backend.kernels.pairs_of_reals import as_complex, as_pairs
from refopt.trees import naming


def is_complex(x: Any) -> bool:
    """Whether this is a complex array."""
    return isinstance(x, mx.array) and x.dtype == mx.complex64


class Adapter(NamedTuple):
    """For each parameter that steps, by path, its positions among the leaves."""

    positions: dict[str, list[int]]
    complex_paths: frozenset[str]

    @classmethod
    def of(cls, paths: list[str], xs: list[Any], holders: dict[str, str]) -> Self | None:
        """The adapter for these leaves, or None if each steps as it is."""
        if not holders and not any(map(is_complex, xs)):
            return None
        positions = defaultdict(list)
        for position, path in enumerate(paths):
            positions[holders.get(path, path)].append(position)
        paired = frozenset(path for path, own in positions.items() if is_complex(xs[own[0]]))
        return cls(dict(positions), paired) if paired or list(positions) != paths else None

    def still_fits(self, xs: list[Any]) -> bool:
        """Whether the leaves that were one parameter still are."""
        return all(xs[i] is xs[own[0]] for own in self.positions.values() for i in own[1:])

    def parameters(self, xs: list[Any]) -> list[Any]:
        """The arrays that step."""
        return [
            as_pairs(xs[own[0]]) if path in self.complex_paths else xs[own[0]]
            for path, own in self.positions.items()
        ]

    def gradients(self, xs: list[Any], gs: list[Any]) -> list[Any]:
        """Their gradients."""
        joined = []
        for path, own in self.positions.items():
            x, parts = xs[own[0]], [gs[i] for i in own]
            parts = [g for g in parts if not _has_no_rows(g)] or parts[:1]
            if path in self.complex_paths:
                x, parts = as_pairs(x), list(map(_paired, parts))
            if len(parts) > 1:
                with naming(path):
                    _check_parts(x, parts)
            joined.append(sum(parts[1:], parts[0]))
        return joined

    def leaves(self, new: list[mx.array]) -> list[mx.array]:
        """The new parameters, in the leaves' order."""
        by_position: dict[int, mx.array] = {}
        for (path, own), x in zip(self.positions.items(), new, strict=True):
            by_position |= dict.fromkeys(own, as_complex(x) if path in self.complex_paths else x)
        return [by_position[position] for position in range(len(by_position))]


def _has_no_rows(g: Any) -> bool:
    return isinstance(g, GivenRows) and all(getattr(part, "size", None) == 0 for part in g)


def _paired(g: Any) -> Any:
    if isinstance(g, GivenRows):
        return g._replace(values=_paired(g.values))
    return as_pairs(g.astype(mx.complex64)) if isinstance(g, mx.array) else g


def _check_parts(x: mx.array, parts: list[Any]) -> None:
    for g in parts:
        if isinstance(g, GivenRows):
            raise ValueError("it is shared, so give its RowGradient under one path and no other")
        check_gradient(x, g)
