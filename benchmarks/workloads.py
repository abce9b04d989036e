"""The shapes of parameter trees."""

import numpy as np

from refopt.arrays import Shape


def _lora() -> list[Shape]:
    """Rank-8 LoRA on all 30 layers of SmolLM2-135M."""
    layers = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)]
    return [shape for into, out in layers * 30 for shape in ((into, 8), (8, out))]


def _gpt2() -> list[Shape]:
    """GPT-2 small: 124 million parameters."""
    matrices = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]
    block: list[Shape] = [*matrices, *(shape[:1] for shape in matrices), *[(768,)] * 4]
    return [(1024, 768), (50257, 768), *block * 12, (768,), (768,)]


def drawn(seed: int) -> dict[str, list[Shape]]:
    """Workloads of random shapes, which nothing was tuned on."""
    rng = np.random.default_rng(seed)

    def shapes(count: int, low: Shape, high: Shape) -> list[Shape]:
        return [tuple(rng.integers(low, high).tolist()) for _ in range(count)]

    return {
        "random-large": shapes(14, (700, 700), (1500, 1500)),
        "random-small": shapes(400, (4, 300), (17, 1500)),
        "random-tiny": shapes(500, (16,), (600,)),
    }


WORKLOADS: dict[str, list[Shape]] = {
    "large": [(1024, 1024)] * 16,
    "small": [(8, 1024)] * 448,
    "tiny": [(256,)] * 600,
    "lora": _lora(),
    "ten": [(64, 64), (64,)] * 5,
    "gpt2": _gpt2(),
    "matrices": [(32, 64), (64, 32)] * 100,
    "5000": [(256,)] * 5000,
}
