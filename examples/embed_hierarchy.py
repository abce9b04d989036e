"""Embeds a hierarchy in the Poincaré ball, so that each node lies near its ancestors.

Nickel and Kiela (2017), "Poincaré Embeddings for Learning Hierarchical Representations".
"""

import argparse
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from rich.progress import track

import mlx_backend as optim
from examples import hierarchies
from refopt.arrays import Array

MAMMALS = Path(__file__).parent / "data" / "mammals.tsv"
BALL = optim.PoincareBall()


def loss(points: mx.array, related: mx.array) -> mx.array:
    """Column 0 is a node, column 1 an ancestor, and the rest strangers unless `related`."""
    nearness = mx.where(related, -1e9, -BALL.distance(points[:, :1], points[:, 1:]))
    return (mx.logsumexp(nearness, axis=1) - nearness[:, 0]).mean()


def train(hierarchy: hierarchies.Hierarchy, options: argparse.Namespace) -> Array:
    """One point per node. Each step touches only the rows in its batch."""
    rng, pairs, nodes = np.random.default_rng(options.seed), hierarchy.pairs, len(hierarchy.names)
    model = nn.Module()
    model.points = mx.array(rng.uniform(-1e-3, 1e-3, (nodes, options.dim)))
    optimizer = optim.RiemannianAdam(options.rate, manifold=BALL)
    gradients = optim.value_and_row_grad(model, "points", mx.compile(loss))
    known = pairs[:, 0].astype(np.int64) * nodes + pairs[:, 1]
    degree = np.bincount(pairs[:, 1], minlength=nodes) ** 0.75
    popular = rng.choice(nodes, 100 * nodes, p=degree / degree.sum())
    for epoch in track(range(options.epochs), "Training"):
        # A slow start against strangers with many descendants lays out the angles first.
        burn_in = epoch < options.epochs / 20
        optimizer.learning_rate = options.rate * (0.1 if burn_in else 1 - epoch / options.epochs)
        for batch in np.array_split(rng.permutation(pairs), -(-len(pairs) // options.batch)):
            strangers = rng.integers(len(popular), size=(len(batch), options.negatives))
            rows = np.hstack([batch, popular[strangers] if burn_in else strangers % nodes])
            keys = rows[:, :1] * nodes + rows[:, 1:]
            related = known.take(np.searchsorted(known, keys), mode="clip") == keys
            related |= rows[:, 1:] == rows[:, :1]
            related[:, 0] = False
            optimizer.update(model, gradients(mx.array(rows), mx.array(related))[1])
            mx.async_eval(model.state, optimizer.state)
    return np.array(model.points)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        default=MAMMALS,
        help="rows of child and parent, or WordNet's data.noun",
    )
    parser.add_argument("--root", help="embed only this node and its descendants")
    for name, default in {
        "dim": 5,
        "epochs": 400,
        "batch": 256,
        "negatives": 20,
        "rate": 0.03,
        "seed": 0,
    }.items():
        parser.add_argument(
            f"--{name}", type=type(default), default=default, help="default: %(default)s"
        )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="with --dim 2, draw the disk")
    options = parser.parse_args()
    if min(options.dim, options.epochs, options.batch, options.negatives, options.rate) <= 0:
        parser.error("--dim, --epochs, --batch, --negatives and --rate must be positive")
    if options.plot and (options.dim != 2 or not options.plot.parent.is_dir()):
        parser.error("--plot needs --dim 2, and a file in a folder that exists")
    try:
        hierarchy = hierarchies.read(options.file, options.root)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    print(f"{len(hierarchy.names):,} nodes, {len(hierarchy.pairs):,} pairs")
    start = time.perf_counter()
    points = train(hierarchy, options)
    seconds = time.perf_counter() - start
    precision, rank = evaluate(points, hierarchy.pairs)
    print(f"MAP {precision:.3f}, mean rank {rank:.2f}\ntrained in {seconds:.0f} s")
    if options.plot:
        draw(points, hierarchy, options.plot)


if __name__ == "__main__":
    main()
