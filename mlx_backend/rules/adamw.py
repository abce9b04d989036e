"""AdamW: Adam's arithmetic, with other defaults."""

from typing import Unpack

import refopt
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.signatures import Pair, Shared, declared
from mlx_backend.rules.adam import Adam


class AdamW(Adam):
    """`refopt.AdamW` on MLX."""

    SPEC = refopt.AdamW

    @declared
    def __init__(
        self,
        learning_rate: Number = 0.001,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.01,
        bias_correction: bool = True,
        *,
        amsgrad: bool = False,
        lr_decay: Number = 0.0,
        decoupled_decay: bool = True,
        eps_hat: bool = False,
        max_after_correction: bool = False,
        eps_as_floor: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...
