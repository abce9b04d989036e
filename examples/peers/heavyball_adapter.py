"""HeavyBall's SGD, RMSprop and AdamW. Its Muon has other coefficients in each iteration."""

from pathlib import Path
from typing import Any

import heavyball

from conformance.targets.pytorch import TorchTarget

# It would compile its step for every shape. Remove this line to check the compiled code.
heavyball.utils.compile_mode = None


def rmsprop(params: Any, lr: float, alpha: float, eps: float, weight_decay: float) -> Any:
    return heavyball.RMSprop(params, lr, (0.0, alpha), eps, weight_decay)


classes = {"SGD": heavyball.SGD, "RMSprop": rmsprop, "AdamW": heavyball.AdamW}
target = TorchTarget(
    classes,
    name="HeavyBall",
    declarations=Path(__file__).with_name("heavyball.toml"),
    without={rule: ["float64"] for rule in classes},  # its state is float32
)
