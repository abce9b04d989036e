import os

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import mlx.core as mx
import pytest
from hypothesis import HealthCheck, settings

# The tests are about float32, and some GPUs multiply matrices with 11 bits unless told not to.
os.environ.setdefault("MLX_ENABLE_TF32", "0")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(0)


@pytest.fixture
def unfused():
    """On Linux each fused kernel takes g++ half a second. The slow tests run these graphs fused."""
    mx.disable_compile()
    yield
    mx.enable_compile()
