"""Learns the FFT back from twiddles whose phases were perturbed, with each of three methods."""

import argparse
from pathlib import Path

import mlx.core as mx

import mlx_backend as optim
from mlx_backend import butterfly

# SGD's rate is divided by n below, since its steps grow with the loss and the others' do not.
RATES = {"sgd": 0.5, "adam": 0.03, "diag_precond": 0.002}


def perturbed(n: int, spread: float) -> mx.array:
    """The exact twiddles, each turned by a random angle."""
    exact = butterfly.exact_twiddles(n).reshape(-1, 2)
    angle = mx.arctan2(exact[:, 1], exact[:, 0]) + spread * mx.random.normal((len(exact),))
    return mx.stack([mx.cos(angle), mx.sin(angle)], axis=-1).reshape(-1)


def learn(method: str, n: int, steps: int, seed: int = 0) -> tuple[list[float], float]:
    """The loss on held-out signals before each step and after the last, and the worst ||w| − 1|."""
    mx.random.seed(seed)
    encoder, decoder, held_out = (
        perturbed(n, 0.1),
        perturbed(n, 0.1),
        mx.random.uniform(-1, 1, (32, n)),
    )
    optimizer = optim.TwiddleOptState(method, encoder.size, decoder.size, beta1=0.98, beta2=0.99)
    rate = butterfly.rate_for_size(RATES[method] / (n if method == "sgd" else 1), n)
    losses = [float(butterfly.loss(encoder, decoder, held_out))]
    for step in range(steps):
        gradients = butterfly.loss_gradient(encoder, decoder, mx.random.uniform(-1, 1, (32, n)))
        lr = rate * (1 - step / steps)
        encoder, decoder = optimizer.step_pair(encoder, decoder, *gradients, lr=lr)
        losses.append(float(butterfly.loss(encoder, decoder, held_out)))
    magnitudes = mx.linalg.norm(mx.concatenate([encoder, decoder]).reshape(-1, 2), axis=1)
    return losses, float(mx.abs(magnitudes - 1).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--size", type=int, default=16, choices=[2**i for i in range(2, 13)], metavar="N"
    )
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    curves = {}
    for method in RATES:
        curves[method], drift = learn(method, options.size, options.steps)
        print(
            f"{method:13} loss {curves[method][0]:.3g} to {curves[method][-1]:.3g}, "
            f"||w| − 1| ≤ {drift:.1e}"
        )
    if options.plot:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3.8), layout="constrained")
        axes = figure.subplots()
        for method, losses in curves.items():
            axes.semilogy(losses, label=method)
        axes.set(xlabel="step", ylabel="loss", title=f"Learning an FFT of size {options.size}")
        axes.legend()
        figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
