"""Classifies handwritten digits in hyperbolic space, and learns the curvature of that space.

An ordinary network maps each image to a point. Each digit has a hyperplane, and its score is the
point's signed distance from that (Ganea, Bécigneul and Hofmann, 2018, "Hyperbolic Neural
Networks"). The data are the 1,797 images of Alpaydin and Kaynak's "Optical Recognition of
Handwritten Digits" (UCI Machine Learning Repository, CC BY 4.0) that come with scikit-learn.
"""

import argparse

import mlx.core as mx
import mlx.nn as nn
from sklearn.datasets import load_digits

import mlx_backend as optim

MODELS = {"ball": optim.PoincareBall, "lorentz": optim.Lorentz}
BATCH, HELD_OUT = 64, 389


class Classifier(nn.Module):
    def __init__(self, model: str, dim: int) -> None:
        super().__init__()
        width = dim + (model == "lorentz")  # a point of Lorentz has one more coordinate
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, width))
        self.space = optim.LearnedCurvature(MODELS[model]())
        self.anchors = self.space.origin((10, width))  # a point on each digit's hyperplane
        self.normals = mx.random.normal((10, width))

    def __call__(self, images: mx.array) -> mx.array:
        points = self.space.exp0(self.encoder(images))[:, None]
        # The normals are kept at the origin, where they are ordinary parameters.
        origin = self.space.origin(self.anchors.shape)
        at_origin = self.space.project_tangent(origin, self.normals)
        normals = self.space.transport(origin, self.anchors, at_origin)
        distances = self.space.hyperplane_distance(points, self.anchors, normals, signed=True)
        return distances * mx.linalg.norm(at_origin, axis=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="ball")
    parser.add_argument("--dim", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=60, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--fixed", action="store_true", help="keep the curvature at -1")
    options = parser.parse_args()
    if min(options.dim, options.epochs) <= 0 or options.seed < 0:
        parser.error("--dim and --epochs must be positive, and --seed must not be negative")

    mx.random.seed(options.seed)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = mx.array(pixels / 16, mx.float32), mx.array(digits)
    held_out, training = mx.split(mx.random.permutation(len(labels)), [HELD_OUT])

    model = Classifier(options.model, options.dim)
    if options.fixed:
        model.space.freeze()
    rate = optim.cosine_decay(0.01, options.epochs * len(training) // BATCH)
    optimizer = optim.RiemannianAdam(rate, manifold={"anchors": model.space})
    optimizer.init(model)
    state = [model.state, optimizer.state]

    def loss(rows: mx.array) -> mx.array:
        return nn.losses.cross_entropy(model(images[rows]), labels[rows], reduction="mean")

    def step(rows: mx.array) -> None:
        optimizer.update(model, nn.value_and_grad(model, loss)(rows)[1])

    step = mx.compile(step, inputs=state, outputs=state)
    for epoch in range(1, options.epochs + 1):
        for rows in mx.random.permutation(training).reshape(-1, BATCH):
            step(rows)
            mx.eval(state)
        if epoch % 10 == 0 or epoch == options.epochs:
            right = mx.equal(model(images[held_out]).argmax(-1), labels[held_out])
            print(
                f"epoch {epoch}: loss {loss(training).item():.4f}, "
                f"held-out accuracy {right.mean().item():.3f}, "
                f"curvature {-model.space.curvature.item():.3f}"
            )


if __name__ == "__main__":
    main()
