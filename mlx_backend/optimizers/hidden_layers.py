"""The usual recipe for Muon and NorMuon: they step the hidden matrices, and AdamW the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx
import mlx.nn

import refopt
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.groups import Group
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.outer_layers import Layer, is_vector, is_within, outer_layers

ADAMW_SETTINGS: dict[str, Any] = {"betas": (0.9, 0.95), "weight_decay": 0.0}
ADAMW_SHARE = 0.015  # of the rate: 3e-4 beside Muon's usual 0.02


@dataclass(frozen=True)
class OuterOrVector:
    """A group's predicate. It also picks what is added to these layers later, such as LoRA."""

    layers: tuple[str, ...]

    def __call__(self, path: str, parameter: mx.array) -> bool:
        return is_vector(path, parameter) or is_within(path, self.layers)


class HiddenLayersOptimizer(RuleOptimizer):
    """An optimizer whose rule is meant for the matrices of hidden layers."""

    @classmethod
    def for_model(
        cls,
        model: mlx.nn.Module,
        learning_rate: Number = 0.02,
        *,
        adamw: Mapping[str, Any] | None = None,
        output: Layer | Sequence[Layer] | None = None,
        groups: Sequence[refopt.Group] = (),
        **settings: Any,
    ) -> Self:
        """An optimizer that gives embeddings, the output layer and vectors to AdamW.

        AdamW is its last group. `rule_names` shows which parameter went where.

        Args:
            adamw: That group's settings. By default, betas=(0.9, 0.95), weight_decay=0 and
                lr_scale=0.015. With scale="adamw" or a rate of its own, lr_scale is 1.
            output: The output layer or its path, or a list of those, which may be empty. By
                default it is told from the modules, and ValueError says if it cannot be.
            groups: Groups of your own, which come first.
            settings: The other arguments of the optimizer.
        """
        adamw = dict(adamw or {})
        is_own_rate = "learning_rate" in adamw or settings.get("scale") == "adamw"
        adamw = ADAMW_SETTINGS | {"lr_scale": 1.0 if is_own_rate else ADAMW_SHARE} | adamw
        rest = Group(OuterOrVector(outer_layers(model, output)), refopt.AdamW, **adamw)
        return cls(learning_rate, groups=[*groups, rest], **settings)
