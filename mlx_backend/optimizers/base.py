"""The base class of the backend's optimizers: `mlx.optimizers`' interface, and more."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import mlx.core as mx
import mlx.nn
import mlx.optimizers

import refopt
from mlx_backend.engine.checks import examine
from mlx_backend.engine.cpu import Place
from mlx_backend.engine.stepper import OutdatedPlanError, Plan, ShardedPlan
from mlx_backend.engine.trees import Pairs, shaped_like
from mlx_backend.engine.update import Arithmetic
from mlx_backend.manifolds import spec_of
from mlx_backend.optimizers.checkpoints import Checkpointing
from mlx_backend.state.packing import Member
from mlx_backend.state.sharding import Sharding
from mlx_backend.state.store import Ledger
from refopt import trees
from refopt.trees import Tree, naming
from refopt.validation import NonNegative, conform

Schedule = Callable[[mx.array], Any]
Rate = float | mx.array | Schedule

CLIPPING = frozenset(refopt.Clipping.__dataclass_fields__)
MAX_PLANS = 32


class RuleOptimizer(Arithmetic, Checkpointing, mlx.optimizers.Optimizer):
    """An optimizer that applies one of refopt's rules, compiled.

    Args:
        learning_rate: A number, or a schedule that maps `step` to one.
        args: Hyperparameters, in the order of `mlx.optimizers`.
        groups: Parameters that get another rule, rate or hyperparameters. See `Group`.
        shard_state: Have each rank of `mx.distributed` hold and update only its share.
        distributed_group: The ranks for that, or those of `fully_shard`. By default, all.
        dialect: See `like`.
        settings: Any field of the rule in `refopt`, or of `refopt.Clipping`, such as
            `max_grad_norm`. All can be read and set as attributes later. A Riemannian rule's
            `manifold` may also be a dict from path patterns to manifolds.
    """

    def __init__(
        self,
        learning_rate: Rate | None = None,
        *args: Any,
        groups: Sequence[refopt.Group] = (),
        shard_state: bool = False,
        distributed_group: Any = None,
        dialect: str | None = None,
        **settings: Any,
    ) -> None:
        limits = {name: settings.pop(name) for name in CLIPPING & settings.keys()}
        manifolds = (
            settings.pop("manifold") if isinstance(settings.get("manifold"), Mapping) else {}
        )
        self._schedule = learning_rate if callable(learning_rate) else None
        rate = self._schedule(mx.array(0, mx.uint64)) if self._schedule else learning_rate
        if rate is None:
            rate = (self.SPEC.like(dialect) if dialect else self.SPEC).learning_rate
        args = (rate.item() if isinstance(rate, mx.array) else rate, *args)
        settings = {name: spec_of(value) for name, value in settings.items()}
        rule = (
            self.SPEC.like(dialect, *args, **settings) if dialect else self.SPEC(*args, **settings)
        )
        self._ledger = Ledger(
            refopt.Optimizer(
                rule,
                groups=tuple(groups),
                manifolds=tuple((pattern, spec_of(m)) for pattern, m in manifolds.items()),
                clipping=refopt.Clipping(**limits).in_dialect(rule.dialect),
            )
        )
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._place: Place | None = None
        self._patterns_checked = False
        self._sharding = Sharding(shard_state, distributed_group)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if {"init_single", "apply_single"} & vars(cls).keys():
            raise TypeError(
                f"{cls.__name__}: this optimizer steps all parameters at once and never calls "
                "init_single or apply_single. Override apply_gradients, or subclass Optimizer"
            )

    @classmethod
    def like(cls, dialect: str, /, *args: Any, **settings: Any) -> Self:
        """The optimizer with a library's switches and defaults. What you pass overrides them."""
        return cls(*args, dialect=dialect, **settings)

    def init(self, parameters: Tree) -> None:
        """Make state for these parameters, as the ones that will step. Existing state is kept.

        It is optional, except after freezing or unfreezing under a step that you compiled.
        """
        leaves = trees.flatten(trainable(parameters))
        members = self._examine(leaves, dict.fromkeys(leaves), parameters)[0]
        # Any other tree may lack frozen parameters, so its patterns wait for the first step.
        if isinstance(parameters, mlx.nn.Module):
            self._check_patterns(parameters)
        self._ledger.admit(members)
        self._ledger.invalidate()

    def update(self, model: mlx.nn.Module, gradients: Tree) -> None:
        """Step the model's parameters."""
        methods = [getattr(m, "__func__", m) for m in (self.apply_gradients, model.update)]
        if methods != [RuleOptimizer.apply_gradients, mlx.nn.Module.update]:
            model.update(self.apply_gradients(gradients, model))
            return
        # The same with one walk over the tree, and not three.
        pairs = Pairs(gradients, model)
        pairs.assign(self._stepped(pairs, gradients, model))

    def apply_gradients(self, gradients: Tree, parameters: Tree) -> Tree:
        """The new parameters, in a tree like `gradients`. `parameters` may hold more."""
        new = self._stepped(Pairs(gradients, parameters), gradients, parameters)
        return shaped_like(gradients, iter(new))

    def _stepped(self, pairs: Pairs, gradients: Tree, parameters: Tree) -> list[mx.array]:
        structure, gs, xs = pairs.structure, pairs.gs, pairs.xs
        rate = _as_rate(self._schedule(self.step)) if self._schedule else self.learning_rate
        plan = self._plans.get(structure)
        if plan and plan.generation == self._ledger.generation:
            with contextlib.suppress(OutdatedPlanError):
                return plan.run(xs, gs, rate)
        paths = list(trees.flatten(gradients))
        leaves = {path: x for path, x in zip(paths, xs, strict=True) if x is not None}
        trees.check_gradients_have_parameters(paths, leaves)
        members, xs = self._examine(leaves, dict(zip(paths, gs, strict=True)), parameters)
        self._check_patterns(parameters)
        with self._ledger.transaction():
            self._ledger.admit(members)
            kind = ShardedPlan if self._sharding.cuts else Plan
            plan = kind(self._ledger, paths, self._place, self._sharding)
            new = plan.run(xs, gs, rate)
        current = [item for item in self._plans.items() if item[1].generation == plan.generation]
        self._plans = dict(current[-MAX_PLANS:]) | {structure: plan}
        return new

    def _check_patterns(self, parameters: Tree) -> None:
        if not self._patterns_checked:
            paths = trees.flatten(parameters)
            self.settings.check_patterns([*paths, *self._sharding.wrapped.values()])
            self._patterns_checked = True

    def _examine(
        self, leaves: dict[str, Any], gradients: dict[str, Any], parameters: Tree
    ) -> tuple[list[Member], list[mx.array]]:
        """Check the parameters that will step. Returns this rank's members, and all values."""
        sharding = self._sharding
        sharding.inspect(parameters)
        known = self._ledger.members | (sharding.wholes if sharding.cuts else {})
        members, xs = [], []
        for path, x in leaves.items():
            with naming(path):
                member, x = examine(self.settings, known.get(path), path, x, gradients[path])
            members.append(member)
            xs.append(x)
        return sharding.own_members(self.settings, members), xs

    def to_device(self, place: Place) -> Self:
        """Run the step on this device or stream from now on. No value changes.

        MLX arrays belong to no device, so the state follows the step.
        """
        if not isinstance(place, Place):
            raise TypeError(f"expected an MLX device or stream, got {place!r}")
        with mx.stream(place):  # raises if the machine has no such device
            self._place = place
        self._ledger.invalidate()
        return self

    @property
    def settings(self) -> refopt.Optimizer:
        """The rule, groups and clipping, as the reference's optimizer."""
        return self._ledger.settings

    @property
    def groups(self) -> tuple[refopt.Group, ...]:
        """The groups. They are fixed on construction."""
        return self.settings.groups

    def transaction(self) -> contextlib.AbstractContextManager[None]:
        """A block whose steps and assignments of state are undone if it raises."""
        return self._ledger.transaction()

    @property
    def state(self) -> dict[str, Any]:
        """Every array of the optimizer. Assigning also accepts the state of `mlx.optimizers`."""
        return self._ledger.state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._assign_state(state)

    @property
    def learning_rate(self) -> mx.array:
        """The rate of the latest step, or the one set since. Setting it replaces a schedule."""
        return self._ledger.state["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, learning_rate: Rate) -> None:
        schedule = learning_rate if callable(learning_rate) else None
        rate = schedule(self.step) if schedule else learning_rate
        if not isinstance(rate, mx.array):
            conform("learning_rate", rate, NonNegative)
        self._ledger.state["learning_rate"] = _as_rate(rate)
        if schedule is not self._schedule:
            self._schedule = schedule
            self._ledger.invalidate()

    @property
    def grad_norm(self) -> mx.array:
        """The norm of the latest gradients before clipping."""
        if not self.settings.clipping.measures:
            raise ValueError("grad_norm is measured only with clipping or skip_nonfinite=True")
        return self._ledger.state["grad_norm"]

    @property
    def skipped_steps(self) -> mx.array:
        """How many steps were skipped because a gradient was not finite."""
        return self._ledger.state["skipped_steps"]

    @property
    def skipped_rows(self) -> mx.array:
        """How many rows out of range were ignored inside compiled steps."""
        return self._ledger.state["skipped_rows"]

    def __getattr__(self, name: str) -> Any:
        if name in CLIPPING:
            return getattr(self.settings.clipping, name)
        if name in self.SPEC.__dataclass_fields__:
            return getattr(self.settings.rule, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        part = "clipping" if name in CLIPPING else "rule"
        is_setting = name in CLIPPING or name in self.SPEC.__dataclass_fields__
        if not is_setting or name == "learning_rate":
            super().__setattr__(name, value)
            return
        if "_ledger" not in vars(self):
            return  # a subclass has set it before `__init__`, which sets it anew, as MLX's does
        if name == "manifold" and self._ledger.members:
            raise ValueError("the manifold cannot change once there is state on it")
        changed: Any = dataclasses.replace(getattr(self.settings, part), **{name: spec_of(value)})
        if changed != getattr(self.settings, part):
            settings = dataclasses.replace(self.settings, **{part: changed})
            self._ledger.rebuild(settings, self._ledger.entries())

    def __getstate__(self) -> dict[str, Any]:
        # A copy compiles its own steps: those here would advance this optimizer's state.
        return vars(self) | {"_plans": {}}


def _as_rate(rate: Any) -> mx.array:
    if isinstance(rate, mx.array):
        return rate.astype(mx.float32).reshape(())
    return mx.array(float(rate))


def trainable(parameters: Tree) -> Tree:
    """The trainable parameters of a Module. Any other tree is returned as it is."""
    return (
        parameters.trainable_parameters() if isinstance(parameters, mlx.nn.Module) else parameters
    )
