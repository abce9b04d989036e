"""Embeds a hierarchy in hyperbolic space, so that each node lies near its ancestors.

Nickel and Kiela (2017), "Poincaré Embeddings for Learning Hierarchical Representations", and
(2018), "Learning Continuous Hierarchies in the Lorentz Model of Hyperbolic Geometry".
docs/hierarchies.md explains the method and where it differs from theirs.
"""

import argparse
import math
import sys
import time
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from rich.progress import track

import mlx_backend as optim
from examples import hierarchies
from examples.hierarchy_batches import Batcher, neighbourhoods
from refopt.arrays import Array

MAMMALS = Path(__file__).parent / "data" / "mammals.tsv"
BALL, LORENTZ = optim.PoincareBall(), optim.Lorentz()


def loss(
    nearness: mx.array, is_negative: mx.array, ancestors: mx.array, is_pair: mx.array
) -> mx.array:
    """For each pair, the cross-entropy of picking the ancestor from among the node's negatives."""
    negatives = mx.logsumexp(mx.where(is_negative, nearness, -1e9), axis=1, keepdims=True)
    losses = mx.logaddexp(0, negatives - mx.take_along_axis(nearness, ancestors, axis=1))
    return (losses * is_pair).sum()


def train(hierarchy: hierarchies.Hierarchy, options: argparse.Namespace) -> Array:
    """One point of the ball per node. Each step touches only the rows in its batch."""
    rng, nodes = np.random.default_rng(options.seed), len(hierarchy.names)
    on_lorentz = options.manifold == "lorentz"
    manifold = LORENTZ if on_lorentz else BALL
    start = mx.array(rng.uniform(-1e-3, 1e-3, (nodes, options.dim)))
    model = nn.Module()
    model.points = BALL.to_lorentz(start) if on_lorentz else start
    optimizer = optim.RiemannianAdam(options.rate, manifold=manifold)

    def in_ball() -> Array:
        return np.array(LORENTZ.to_ball(model.points) if on_lorentz else model.points)

    def batch_loss(points: mx.array, temperature: mx.array, *matrices: mx.array) -> mx.array:
        size = len(matrices[0])
        distances = manifold.pairwise_distance(points[:size], points[size:])
        return loss(-distances / temperature, *matrices)

    # A compiled function can return arrays, but not the RowGradient that holds them.
    @partial(mx.compile, inputs=model.state)
    def gradient_of_rows(rows: mx.array, *arguments: mx.array) -> mx.array:
        _, gradients = optim.value_and_row_grad(model, "points", batch_loss)(rows, *arguments)
        return gradients["points"].values

    batcher = Batcher(hierarchy.pairs, nodes, options.negatives, rng)
    steps = min(math.ceil(len(hierarchy.pairs) / options.batch), nodes)
    for epoch in track(range(options.epochs), "Training"):
        progress = (epoch + 0.5) / options.epochs
        # A slow start lays out the directions while the points are still near the centre.
        optimizer.learning_rate = options.rate * np.interp(progress, [0, 1 / 3, 1], [0, 1, 0])
        # A low temperature ranks best, but from the start it can hold the points at the centre.
        temperature = mx.array(options.temperature / 3**progress)
        # A node's nearest negatives decide its rank, and a random batch seldom holds them.
        # In few dimensions, though, batches of neighbours also hold the points at the centre.
        if epoch % 3 == 2 and options.dim >= 5:
            groups = neighbourhoods(in_ball(), steps, rng)
        else:
            groups = np.array_split(rng.permutation(nodes), steps)
        for group in groups:
            rows, *matrices = map(mx.array, batcher.batch(group))
            gradient = optim.RowGradient(rows, gradient_of_rows(rows, temperature, *matrices))
            optimizer.update(model, {"points": gradient})
            mx.async_eval(model.state, optimizer.state)
    return in_ball()


def evaluate(points: Array, pairs: Array) -> tuple[float, float]:
    """Mean average precision and mean rank of each node's ancestors among all other nodes."""
    points = points.astype(np.float64)
    squares = np.sum(points**2, axis=1)
    # Seen from one node u, distance grows with ‖u − v‖² / (1 − ‖v‖²), which is one product.
    seen = np.column_stack([-2 * points, np.ones(len(points)), squares]) / (1 - squares)[:, None]
    seer = np.column_stack([points, squares, np.ones(len(points))])
    nodes, starts = np.unique(pairs[:, 0], return_index=True)
    precisions, ranks = [], []
    for node, ancestors in zip(
        track(nodes, "Ranking"), np.split(pairs[:, 1], starts[1:]), strict=True
    ):
        remoteness = seen @ seer[node]
        own = np.sort(remoteness[ancestors])
        remoteness[ancestors] = remoteness[node] = np.inf
        nearer = np.searchsorted(np.sort(remoteness[remoteness <= own[-1]]), own, side="right")
        found = np.arange(1, len(own) + 1)
        precisions.append(np.mean(found / (found + nearer)))
        ranks.append(nearer + 1)
    return float(np.mean(precisions)), float(np.mean(np.concatenate(ranks)))


def draw(points: Array, hierarchy: hierarchies.Hierarchy, path: Path) -> None:
    """The disk, with the edges and the names of the nodes that have most descendants."""
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure
    from matplotlib.patches import Circle

    figure = Figure(figsize=(7, 7), layout="constrained")
    axes = figure.subplots()
    axes.add_patch(Circle((0, 0), 1, fill=False, color="0.3"))
    axes.add_collection(
        LineCollection(list(points[hierarchy.edges]), colors="#0072b2", linewidths=0.3)
    )
    axes.plot(*points.T, ".", color="black", markersize=2)
    labelled: list[Array] = []
    for node in np.argsort(-np.bincount(hierarchy.pairs[:, 1]))[:60]:
        if all(np.max(abs(points[node] - other) / [0.3, 0.07]) > 1 for other in labelled):
            name = hierarchy.names[node].rstrip("0123456789").rstrip(".") or hierarchy.names[node]
            box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
            axes.text(
                points[node, 0],
                points[node, 1],
                name,
                ha="center",
                fontsize=9,
                bbox=box,
                parse_math=False,
            )
            labelled.append(points[node])
    axes.set(xlim=(-1.15, 1.15), ylim=(-1.1, 1.1), aspect="equal")
    axes.set_axis_off()
    figure.savefig(path, dpi=100)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        default=MAMMALS,
        help="rows of child and parent, or WordNet's data.noun",
    )
    parser.add_argument("--root", help="embed only this node and its descendants")
    parser.add_argument(
        "--manifold", choices=["ball", "lorentz"], default="ball", help="default: %(default)s"
    )
    positive = {
        "dim": (5, "dimensions of the space"),
        "epochs": (400, "passes over the pairs"),
        "batch": (256, "pairs in a step, on average"),
        "negatives": (20, "random nodes added to a batch's candidates"),
        "rate": (0.07, "the learning rate at its peak"),
    }
    for name, (default, meaning) in positive.items():
        parser.add_argument(
            f"--{name}", type=type(default), default=default, help=f"{meaning}; default: {default}"
        )
    parser.add_argument(
        "--temperature",
        type=float,
        help="divides the distances in the loss, at the start; default: 2.5 / min(dim, 10)",
    )
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="with --dim 2, draw the disk")
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="write the names and the ball's points as .npz"
    )
    options = parser.parse_args()
    for name in [*positive, "temperature"]:
        if (value := vars(options)[name]) is not None and not 0 < value < math.inf:
            parser.error(f"--{name} must be positive and finite")
    options.temperature = options.temperature or 2.5 / min(options.dim, 10)
    if options.seed < 0:
        parser.error("--seed must not be negative")
    if options.save and (options.save.suffix != ".npz" or not options.save.parent.is_dir()):
        parser.error("--save needs a file that ends in .npz, in a folder that exists")
    if options.plot and (options.dim != 2 or not options.plot.parent.is_dir()):
        parser.error("--plot needs --dim 2, and a file in a folder that exists")
    return options


def main() -> None:
    options = parse_options()
    try:
        hierarchy = hierarchies.read(options.file, options.root)
    except (OSError, ValueError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    print(f"{len(hierarchy.names):,} nodes, {len(hierarchy.pairs):,} pairs")
    start = time.perf_counter()
    points = train(hierarchy, options)
    seconds = time.perf_counter() - start
    if options.save:
        np.savez(options.save, names=hierarchy.names, points=points)
    precision, rank = evaluate(points, hierarchy.pairs)
    print(f"MAP {precision:.3f}, mean rank {rank:.2f}\ntrained in {seconds:.0f} s")
    if options.plot:
        draw(points, hierarchy, options.plot)


if __name__ == "__main__":
    main()
