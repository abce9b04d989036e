"""The weights of ScheduleFreeAdamW's average stay right in float32 through a long run."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim

STEPS, WARMUP = 100_000, 1000


def test_the_share_of_the_latest_point_after_100_000_steps():
    """Each step of the warm-up rounds n a few times. After it, n is rounded once per doubling."""
    optimizer, x, g = (
        optim.ScheduleFreeAdamW(3e-3, warmup_steps=WARMUP),
        {"w": mx.ones(1)},
        {"w": mx.ones(1)},
    )
    for _ in range(STEPS):
        x = optimizer.apply_gradients(g, x)
        mx.eval(x, optimizer.state)
    weights = np.minimum(np.arange(1, STEPS + 1) / WARMUP, 1) ** 2
    error = 2.0**-24 * (8 * WARMUP * weights[:WARMUP].sum() + 2 * STEPS)
    found = optimizer.state["w"]["points_averaged"].item()
    assert found == pytest.approx(weights.sum(), abs=error)
