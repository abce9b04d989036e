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


def workloads(seed: int) -> dict[str, list[Shape]]:
    """Two real models, and shapes drawn from the seed. A new seed gives ones that are untuned."""
    rng = np.random.default_rng(seed)

    def shapes(count: int, low: Shape, high: Shape) -> list[Shape]:
        return [tuple(rng.integers(low, high).tolist()) for _ in range(count)]

    return {
        "large": shapes(14, (700, 700), (1500, 1500)),
        "small": shapes(400, (4, 300), (17, 1500)),
        "tiny": shapes(500, (16,), (600,)),
        "ten": [own for shape in shapes(5, (32, 32), (96, 96)) for own in (shape, shape[:1])],
        "matrices": shapes(2, (24, 24), (80, 80)) * 100,
        "5000": shapes(5000, (16,), (600,)),
        "lora": _lora(),
        "gpt2": _gpt2(),
    }
