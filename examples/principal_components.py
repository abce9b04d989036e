"""Finds principal components by descent on the Stiefel manifold, and compares them with the SVD."""

import argparse

import mlx.core as mx
import numpy as np

import mlx_backend as optim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps, components = parser.parse_args().steps, 4

    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((32, 32)))[0]
    data = rng.standard_normal((2000, 32)) * 0.8 ** np.arange(32) @ rotation
    data -= data.mean(axis=0)
    covariance = mx.array(data.T @ data / len(data))

    # Unequal weights make the columns the components themselves, and not just any basis of them.
    weights = mx.arange(components, 0, -1)
    gradient = mx.grad(lambda x: -(weights * x * (covariance @ x)).sum())
    stiefel = optim.Stiefel()
    x = stiefel.random((32, components), key=mx.random.key(0))
    optimizer = optim.RiemannianAdam(optim.cosine_decay(0.1, steps), manifold=stiefel)
    for _ in range(steps):
        x = optimizer.apply_gradients(gradient(x), x)
        mx.eval(x, optimizer.state)

    found, exact = (
        np.array(x, np.float64),
        np.linalg.svd(data, full_matrices=False)[2][:components].T,
    )
    for i, (ours, theirs) in enumerate(zip(found.T, exact.T, strict=True), 1):
        gap = min(np.linalg.norm(ours - theirs), np.linalg.norm(ours + theirs))
        print(
            f"component {i}: variance {np.var(data @ ours):.5f}, "
            f"by SVD {np.var(data @ theirs):.5f}, distance {gap:.1e}"
        )
    print(f"largest entry of XᵀX − I: {abs(found.T @ found - np.eye(components)).max():.1e}")


if __name__ == "__main__":
    main()
