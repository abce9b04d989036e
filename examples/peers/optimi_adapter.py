"""optimi's optimizers, without their Triton kernels."""

from pathlib import Path

import optimi

from conformance.targets.pytorch import TorchTarget

target = TorchTarget(
    {"SGD": optimi.SGD, "Adam": optimi.Adam, "AdamW": optimi.AdamW, "Lion": optimi.Lion},
    name="optimi",
    declarations=Path(__file__).with_name("optimi.toml"),
    without={"SGD": ["dampening"]},  # its argument of that name is a switch, not a number
)
