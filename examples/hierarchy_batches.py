"""Deals the nodes of a hierarchy into batches, each with one list of candidates for all of them."""

from typing import NamedTuple

import numpy as np

from refopt.arrays import Array

# A compiled function is traced again for each new shape, so the candidates are padded to this.
PADDING = 16


class Batch(NamedTuple):
    """Row i of each matrix belongs to the batch's node i."""

    rows: Array  # the nodes, and then the candidates
    is_negative: Array  # for each candidate: is it neither the node nor one of its ancestors?
    ancestors: Array  # places among the candidates, padded to one length
    is_pair: Array  # false in that padding


class Batcher:
    """The candidates of a batch are its nodes, their ancestors, and `negatives` random nodes."""

    def __init__(self, pairs: Array, nodes: int, negatives: int, rng: np.random.Generator) -> None:
        self.nodes, self.negatives, self.rng = nodes, negatives, rng
        self.ancestors = np.ascontiguousarray(pairs[:, 1])
        self.counts = np.bincount(pairs[:, 0], minlength=nodes)
        self.starts = np.cumsum(self.counts) - self.counts
        self.slots = np.arange(self.counts.max())

    def batch(self, nodes: Array) -> Batch:
        column = nodes[:, None]
        is_pair = self.slots < self.counts[column]
        listed = self.ancestors.take(self.starts[column] + self.slots, mode="clip")
        related = np.hstack([column, np.where(is_pair, listed, column)])
        candidates = np.union1d(related, self.rng.integers(self.nodes, size=self.negatives))
        places = np.searchsorted(candidates, related)
        padding = np.resize(candidates, -len(candidates) % PADDING)
        is_negative = np.zeros((len(nodes), len(candidates) + len(padding)), bool)
        is_negative[:, : len(candidates)] = True
        np.put_along_axis(is_negative, places, False, axis=1)
        rows = np.concatenate([nodes, candidates, padding])
        return Batch(rows, is_negative, places[:, 1:], is_pair)


def neighbourhoods(points: Array, count: int, rng: np.random.Generator) -> list[Array]:
    """`count` groups of nodes, of nearly equal size, that lie in similar directions."""
    directions = points / np.linalg.norm(points, axis=1, keepdims=True)

    def split(nodes: Array, count: int) -> list[Array]:
        if count == 1:
            return [nodes]
        nodes = nodes[np.argsort(directions[nodes] @ rng.normal(size=points.shape[1]))]
        half = count // 2
        cut = len(nodes) * half // count
        return split(nodes[:cut], half) + split(nodes[cut:], count - half)

    groups = split(np.arange(len(points)), count)
    return [groups[i] for i in rng.permutation(count)]
