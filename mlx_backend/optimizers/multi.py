"""Several optimizers as one, as in `mlx.optimizers`."""

import itertools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np

import refopt
from mlx_backend.engine.stepper import Stepper
from mlx_backend.engine.ties import shared_paths
from mlx_backend.engine.trees import shaped_like
from mlx_backend.kernels.workarounds import has_value
from mlx_backend.optimizers.accumulating import Accumulates
from mlx_backend.optimizers.attributes import refuse_idle_attribute
from mlx_backend.optimizers.base import RuleOptimizer, trainable
from mlx_backend.optimizers.evaluating import Evaluates
from mlx_backend.optimizers.hyperparameters import Number
from mlx_backend.optimizers.multi_source import MultiSource
from mlx_backend.optimizers.saving import SavesRuns
from mlx_backend.optimizers.settings import RATE
from mlx_backend.optimizers.whole_update import undoing_all, update_wholly
from mlx_backend.state.undo import Undo, UndoneOnError
from refopt import trees
from refopt.groups import Predicate
from refopt.trees import Tree


class MultiOptimizer(SavesRuns, Evaluates, Accumulates, mlx.optimizers.Optimizer):
    """Gives each parameter to the first optimizer whose filter takes it. The last has no filter.

    Each optimizer clips and skips on its own. For one norm over all, use one with `groups`.

    Args:
        filters: Functions of a parameter's path and its gradient.
    """

    def __init__(self, optimizers: Sequence[Any], filters: Sequence[Predicate] = ()) -> None:
        if len(filters) != len(optimizers) - 1:
            raise ValueError(f"{len(optimizers)} optimizers need {len(optimizers) - 1} filters")
        self._source = MultiSource()
        self.optimizers, self.filters = optimizers, filters

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "optimizers":
            if len(set(map(id, value))) < len(value):
                raise ValueError("an optimizer is given twice, and would count each step twice")
            if any(isinstance(own, RuleOptimizer) and own._stepper.loss_scale for own in value):
                raise ValueError(
                    "one loss cannot have a scale for each part: with loss_scaling, use one "
                    "optimizer with `groups`"
                )
            vars(self)[name] = tuple(value)
            self._source.show(self.optimizers)
            self._ratios: list[float] | None = None
            self._read_ratios()
        elif name == "filters":
            vars(self)[name] = tuple(value)
            self._source.force_retrace()
        else:
            if type(self) is MultiOptimizer:
                refuse_idle_attribute(self, name, ())
            super().__setattr__(name, value)

    def _parts(self, tree: Tree, parameters: Tree) -> list[Tree]:
        """For each optimizer, the tree with empty dicts in place of the others' leaves."""
        leaves = trees.flatten(tree)
        if sparse := [path for path, g in leaves.items() if isinstance(g, refopt.RowGradient)]:
            tables = trees.flatten(parameters)
            trees.check_gradients_have_parameters(sparse, tables)
            leaves |= {path: tables[path] for path in sparse}
        names = {path: paths for paths in shared_paths(parameters) for path in paths}
        numbers = range(len(self.filters) + 1)

        def first_to_take(paths: list[str], leaf: Any) -> int:
            taking = (i for i, takes in enumerate(self.filters) for p in paths if takes(p, leaf))
            return next(taking, numbers[-1])

        chosen = {p: first_to_take(names.get(p, [p]), leaf) for p, leaf in leaves.items()}
        for path in sparse:
            if (kind := type(self.optimizers[chosen[path]])).__module__.startswith("mlx."):
                raise TypeError(
                    f"parameter {path!r} has a RowGradient, which {kind.__name__} of "
                    "mlx.optimizers cannot take. Give it to an optimizer of mlx_backend"
                )
        return [trees.with_leaves(tree, {p: {} for p in leaves if chosen[p] != n}) for n in numbers]

    def init(self, parameters: Tree) -> None:
        """Make state for these parameters."""
        for optimizer, part in zip(
            self.optimizers, self._parts(trainable(parameters), parameters), strict=True
        ):
            optimizer.init(part)

    def update(self, model: mlx.nn.Module, gradients: Tree) -> None:
        """Step the model's parameters."""
        update_wholly(self, model, gradients)

    def apply_gradients(self, gradients: Tree, parameters: Tree) -> Tree:
        """The new parameters. If one optimizer refuses its part, none has stepped."""
        new: dict[str, mx.array] = {}
        with UndoneOnError(self._undoing()):
            parts = self._parts(gradients, parameters)
            self._refuse_moved(parts)
            for optimizer, part in zip(self.optimizers, parts, strict=True):
                new |= trees.flatten(optimizer.apply_gradients(part, parameters))
        return shaped_like(gradients, map(new.__getitem__, trees.flatten(gradients)))

    def plan_step(self) -> None:
        """See `RuleOptimizer.plan_step`."""
        for optimizer in self.optimizers:
            if isinstance(optimizer, RuleOptimizer | MultiOptimizer):
                optimizer.plan_step()

    def _steppers(self) -> list[Stepper]:
        return [s for own in self.optimizers if isinstance(own, Evaluates) for s in own._steppers()]

    def _refuse_moved(self, parts: list[Tree]) -> None:
        """Raise if a restored state is with another optimizer than its parameter now is."""
        stores = [o._store if isinstance(o, RuleOptimizer) else None for o in self.optimizers]
        for number, store in enumerate(stores):
            if store and (restored := store.members.keys() - store.outline.seen):
                others = (trees.flatten(part) for i, part in enumerate(parts) if i != number)
                if moved := [path for paths in others for path in paths if path in restored]:
                    raise refopt.RecordError(
                        f"optimizer {number} has the state of {moved[0]!r}, which the filters now "
                        "give to another. To let it start afresh, delete that state"
                    )

    def _undoing(self) -> Undo:
        undo, put_back = undoing_all(self.optimizers), self._source.snapshot()

        def undo_all() -> None:
            undo()
            put_back()
            self._source.force_retrace()  # a part of MLX's may have changed its form in a trace

        return undo_all

    @property
    def state(self) -> dict[str, Any]:
        """The optimizers' states, under "states"."""
        return self._source.root()

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._source.assign(state)

    @property
    def kernels(self) -> str | None:
        """What the latest step ran: the generated kernels of any part, or else "graph"."""
        ran = [getattr(optimizer, "kernels", None) for optimizer in self.optimizers]
        return next((name for name in ran if name not in (None, "graph")), None) or next(
            filter(None, ran), None
        )

    @property
    def step(self) -> mx.array:
        """The first optimizer's step count."""
        return self.optimizers[0].step

    @property
    def learning_rate(self) -> mx.array:
        """The first optimizer's rate. Setting it keeps the ratios of the rates."""
        # A copy, or `learning_rate *= 0.5` would change the first rate before the ratios are read.
        return self.optimizers[0].learning_rate * 1

    @learning_rate.setter
    def learning_rate(self, rate: Number) -> None:
        if not self._read_ratios():
            raise ValueError(
                "the first rate is 0, so the rates have no ratios to keep. Set each optimizer's own"
            )
        for optimizer in self.optimizers:
            if not hasattr(optimizer, "_undoing") and (callable(rate) or _schedule_of(optimizer)):
                raise TypeError("an optimizer of mlx.optimizers cannot change its schedule")
        ratios = self._ratios or [1.0] * len(self.optimizers)
        with UndoneOnError(self._undoing()):
            for optimizer, ratio in zip(self.optimizers, ratios, strict=True):
                optimizer.learning_rate = (
                    (lambda step, r=ratio: rate(step) * r) if callable(rate) else rate * ratio
                )

    def _read_ratios(self) -> bool:
        """Whether there are ratios. While the first rate is 0, earlier or later ones hold."""
        rates = [getattr(optimizer, "learning_rate", 0) for optimizer in self.optimizers]
        if not has_value(rates):
            return self._ratios is not None
        if not rates[0] and any(map(_schedule_of, self.optimizers)):
            rates = self._rates_ahead() or rates
        if rates[0]:
            ratios = [float(rate) / float(rates[0]) for rate in rates]
            if not (self._ratios and np.allclose(ratios, self._ratios, rtol=1e-6, atol=0)):
                self._ratios = ratios  # and not when they have only been rounded
        return self._ratios is not None or not any(rates)

    def _rates_ahead(self) -> list[Any] | None:
        """The rates early in a warm-up from 0, if their ratios stay the same through it."""
        pairs = [(_schedule_of(o), getattr(o, "learning_rate", 0)) for o in self.optimizers]
        steps = (self.step + ahead for ahead in (4**power for power in range(12)))
        ahead = ([float(f(step) if f else rate) for f, rate in pairs] for step in steps)
        found = list(itertools.islice((rates for rates in ahead if rates[0]), 2))
        ratios = [np.divide(rates, rates[0]) for rates in found]
        return found[0] if found and np.allclose(ratios[0], ratios[-1], rtol=1e-3, atol=0) else None


def _schedule_of(optimizer: Any) -> Any:
    if isinstance(optimizer, RuleOptimizer):
        return optimizer._hyperparameters.schedules.get(RATE)
    return getattr(optimizer, "_schedulers", {}).get("learning_rate")
