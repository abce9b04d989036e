"""AdamW: Adam's arithmetic, with other defaults."""

import refopt
from mlx_backend.rules.adam import Adam


class AdamW(Adam):
    """`refopt.AdamW` on MLX. `RuleOptimizer` has the shared arguments."""

    SPEC = refopt.AdamW
