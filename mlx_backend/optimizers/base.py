"""The base class of the backend's optimizers: the interface of `mlx.optimizers`, and more."""

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import mlx.core as mx
import mlx.nn
import mlx.optimizers

import refopt
from mlx_backend.engine import turns
from mlx_backend.engine.stepper import Stepper
from mlx_backend.engine.ties import holders_in
from mlx_backend.engine.trees import shaped_like
from mlx_backend.kernels import device
from mlx_backend.optimizers.accumulating import Accumulates
from mlx_backend.optimizers.attributes import refuse_idle_attribute
from mlx_backend.optimizers.evaluating import Evaluates
from mlx_backend.optimizers.groups import GroupSettings
from mlx_backend.optimizers.hyperparameters import Hyperparameters, Number
from mlx_backend.optimizers.saving import SavesRun
from mlx_backend.optimizers.settings import CLIPPING, kind_in, with_plain_zeros
from mlx_backend.optimizers.state_source import StateSource
from mlx_backend.optimizers.whole_update import update_wholly
from mlx_backend.state import accumulated
from mlx_backend.state.for_mlx import state_for_mlx
from mlx_backend.state.loss_scale import LossScale, LossScaling
from mlx_backend.state.sharding import Sharding
from mlx_backend.state.undo import Undo, UndoneOnError
from refopt import trees
from refopt.trees import Tree

NEVER_CALLED = ("init_single", "apply_single", "advance", "coefficients")
SCALING_MUST_SKIP = "loss_scaling finds its scale by skipping steps, so skip_nonfinite must stay on"
OPTIMIZERS: dict[type, type["RuleOptimizer"]] = {}


class RuleOptimizer(SavesRun, Evaluates, Accumulates, mlx.optimizers.Optimizer):
    """An optimizer that applies one of refopt's rules. Use a subclass, such as `AdamW`.

    Each hyperparameter that is a float may also be an array, or a schedule that maps `step` to
    one. All settings can be read and set as attributes later. A Riemannian rule's `manifold` may
    also be a dict from path patterns to manifolds.

    Args:
        groups: Parameters that get another rule, rate or hyperparameters. See `Group`.
        max_grad_norm: The largest norm of all gradients together.
        max_tensor_norm: The largest norm of each gradient.
        max_grad_value: The largest magnitude of each element of a gradient.
        skip_nonfinite: Skip a step whose gradients are not finite. A limit turns this on.
        clip_eps: Added to a norm before dividing by it.
        loss_scaling: True or a `LossScaling`, for a float16 model. See `scale_loss`.
        state_dtype: "bfloat16" or "int8" stores the moments in that.
        rounding: "stochastic" rounds a 16-bit parameter at random and keeps no further bits.
        shared_step: Take t from the optimizer's one counter instead of each parameter's own.
        maximize: Climb the gradient instead of descending it.
        cautious: Move no element uphill. "rescaled" also lengthens the other elements' moves.
        cautious_decay: Apply no weight decay to an element that is moving away from zero.
        lookahead: (k, alpha). After every k steps, keep only the share alpha of their way.
        ema: The decay of a moving average of the parameters, for `evaluation_parameters`.
        dialect: A library whose switches and defaults apply. See `like`.
        shard_state: Have each rank of `mx.distributed` hold and update only its share.
        distributed_group: The ranks for that, or those of `fully_shard`. By default, all.
    """

    SPEC: ClassVar[type[refopt.Rule[Any]]]
    WRITES_RULE: ClassVar[bool] = False  # whether the class's own methods are the arithmetic

    def __init__(self, *args: Any, **settings: Any) -> None:
        raise TypeError(f"{type(self).__name__} has no rule: use a subclass, such as AdamW")

    def _configure(
        self,
        groups: Sequence[refopt.Group] = (),
        shard_state: bool = False,
        distributed_group: Any = None,
        dialect: str | None = None,
        loss_scaling: bool | LossScaling = False,
        **given: Any,
    ) -> None:
        if not isinstance(loss_scaling, bool | LossScaling):
            raise TypeError(f"loss_scaling must be a bool or a LossScaling, got {loss_scaling!r}")
        if loss_scaling:
            if given.get("skip_nonfinite") is False:
                raise ValueError(SCALING_MUST_SKIP)
            given["skip_nonfinite"] = True
        if any("dialect" in group.settings for group in groups):
            raise TypeError("a Group takes its dialect as `like`")
        self._hyperparameters = Hyperparameters(self.SPEC, given, groups, dialect)
        self._store = self._hyperparameters.store
        self._stepper = Stepper(self._store, Sharding(shard_state, distributed_group))
        if loss_scaling:
            scaling = LossScaling() if loss_scaling is True else loss_scaling
            self._stepper.loss_scale = LossScale(self._store, scaling)
        self._trainable: frozenset[str] = frozenset()
        self._source = StateSource(self._hyperparameters, self._stepper, chosen=given)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if idle := [name for name in NEVER_CALLED if name in vars(cls) and not cls.WRITES_RULE]:
            raise TypeError(
                f"{cls.__name__}: this optimizer steps all parameters at once and never calls "
                f"{idle[0]}. Override apply_gradients, or subclass Rule for a rule of your own"
            )
        if "SPEC" in vars(cls) and not cls.WRITES_RULE:
            OPTIMIZERS.setdefault(cls.SPEC, cls)
            own, shared = (_arguments_of(owner) for owner in (cls.SPEC, RuleOptimizer))
            cls.__doc__ = f"{inspect.getdoc(cls)}\n\nArgs:\n{own}\n{shared}"

    @classmethod
    def like(cls, dialect: str, /, *args: Any, **settings: Any) -> Self:
        """The optimizer with a library's switches and defaults. What you pass overrides them."""
        return cls(*args, dialect=dialect, **settings)

    def init(self, parameters: Tree) -> None:
        """Make state for these parameters. Existing state is kept.

        It is optional, except after freezing or unfreezing under a step that you compiled.
        """
        tree, store = trainable(parameters), self._store
        with self._on_device():
            self._stepper.admit(tree, parameters)
        paths, previous = frozenset(trees.flatten(tree)), self._trainable
        self._trainable = paths
        self._stepper.accumulator.fit_to(paths)
        if tree is parameters and paths == previous and paths >= store.members.keys():
            store.force_retrace()  # this may be `model.parameters()`, which hides what is frozen
        else:
            store.trace_for(paths)

    def update(self, model: mlx.nn.Module, gradients: Tree) -> None:
        """Step the model's parameters."""
        methods = [getattr(m, "__func__", m) for m in (self.apply_gradients, model.update)]
        if methods == [RuleOptimizer.apply_gradients, mlx.nn.Module.update]:
            self._step(gradients, model, assign=True)
        else:
            update_wholly(self, model, gradients)

    def apply_gradients(self, gradients: Tree, parameters: Tree) -> Tree:
        """The new parameters, in a tree like `gradients`. `parameters` may hold more."""
        return shaped_like(gradients, iter(self._step(gradients, parameters, assign=False)))

    def _step(self, gradients: Tree, parameters: Tree, assign: bool) -> list[mx.array]:
        with self._on_device():
            return self._stepper.step(gradients, parameters, self._hyperparameters.rates(), assign)

    def scale_loss(self, loss: mx.array) -> mx.array:
        """The loss with its value unchanged, and its gradient multiplied by `loss_scale`.

        Return it from your loss function. Without `loss_scaling`, it is the loss itself.
        """
        return self._stepper.loss_scale.scaled(loss) if self._stepper.loss_scale else loss

    @property
    def loss_scale(self) -> mx.array:
        """What the next step divides its gradients by. Without `loss_scaling`, it is 1."""
        if not (scale := self._stepper.loss_scale):
            return mx.array(1.0)
        return scale.entry()["scale"] * 1  # a copy, which `*=` may change

    @loss_scale.setter
    def loss_scale(self, value: float | mx.array) -> None:
        if not (scale := self._stepper.loss_scale):
            raise AttributeError("only an optimizer that was made with loss_scaling has a scale")
        if (entry := accumulated.held(self._store)) and not accumulated.is_spent(entry):
            raise ValueError("the accumulated gradients have the old scale: set it after the step")
        scale.set(value)

    def plan_step(self) -> None:
        """Call this before each call of a step that you compiled, if the rule has periodic work.

        Without it, such a step is just as right, but does the work of SOAP or Shampoo every time.
        """
        with self._on_device():
            turns.plan(self._store)

    def _steppers(self) -> list[Stepper]:
        return [self._stepper]

    def to_device(self, place: device.Place) -> Self:
        """Run the step on this device or stream from now on. No value changes.

        MLX arrays belong to no device, so the state follows the step.
        """
        if not isinstance(place, device.Place):
            raise TypeError(f"expected an MLX device or stream, got {place!r}")
        with mx.stream(place):  # raises if the machine has no such device
            self._stepper.place = place
        self._store.force_retrace()
        return self

    @property
    def kernels(self) -> str | None:
        """What the latest step ran: generated kernels for "metal", "cuda" or "cpu", or "graph".

        It is None before the first step. A step that you compiled sets it when it is traced.
        """
        return self._stepper.kernels

    @property
    def settings(self) -> refopt.Optimizer:
        """The rule, groups and clipping, as the reference's optimizer."""
        return with_plain_zeros(self._store.settings)

    @property
    def groups(self) -> tuple[GroupSettings, ...]:
        """The groups, whose settings can be read and set as attributes."""
        numbers = range(len(self._store.settings.groups))
        return tuple(GroupSettings(self._hyperparameters, number, self._set) for number in numbers)

    def rule_names(self, parameters: Tree) -> dict[str, str]:
        """For the path of each trainable parameter, the name of the rule that steps it."""
        settings, known = self._store.settings, self._store.parameters
        leaves, names = trees.flatten(trainable(parameters)), {}
        holders = holders_in(settings, parameters, self._store.holders)
        for path, x in leaves.items():
            holder = holders.get(path, path)
            group = known[holder].group if holder in known else settings.group_of(holder, x)
            names[path] = kind_in(settings, group).__name__
        return names

    def transaction(self) -> UndoneOnError:
        """A block whose steps and changes of state or settings are undone if it raises.

        The model is not the optimizer's, so its parameters stay as the block has left them.
        """
        return UndoneOnError(self._undoing())

    def _undoing(self) -> Undo:
        undo, hyperparameters = self._stepper.snapshot(), self._hyperparameters
        varying, put_back = dict(hyperparameters.varying), self._source.snapshot()

        def undo_all() -> None:
            schedules, hyperparameters.varying = hyperparameters.schedules, varying
            undo()
            put_back()
            if hyperparameters.schedules != schedules:
                self._store.force_retrace()

        return undo_all

    @property
    def state(self) -> dict[str, Any]:
        """The counters and each parameter's moments, to read and write as in `mlx.optimizers`."""
        return self._source.branch("")

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._source.assign(state)

    @property
    def step(self) -> mx.array:
        """How many steps were taken."""
        return self._store.state["step"]

    @property
    def learning_rate(self) -> mx.array:
        """The rate of the latest step, or the one set since. Setting it replaces a schedule."""
        return self._store.state["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, learning_rate: Number) -> None:
        self._hyperparameters.set(None, "learning_rate", learning_rate)

    @property
    def grad_norm(self) -> mx.array:
        """The norm of the latest gradients before clipping."""
        if not self._store.settings.clipping.measures:
            raise ValueError("grad_norm is measured only with clipping or skip_nonfinite=True")
        return self._store.state["grad_norm"]

    @property
    def skipped_steps(self) -> mx.array:
        """How many steps were skipped because a gradient was not finite."""
        return self._store.state["skipped_steps"]

    @property
    def skipped_rows(self) -> mx.array:
        """How many rows out of range were ignored inside compiled steps."""
        return self._store.state["skipped_rows"]

    def _is_setting(self, name: str) -> bool:
        return name in CLIPPING or name in self.SPEC.__dataclass_fields__

    def __getattr__(self, name: str) -> Any:
        if name == "SPEC" or not self._is_setting(name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return self._hyperparameters.get(None, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learning_rate" or not self._is_setting(name):
            if "SPEC" in vars(type(self)):  # the methods of a user's subclass may read any name
                refuse_idle_attribute(self, name, self.SPEC.__dataclass_fields__)
            super().__setattr__(name, value)
        elif "_stepper" in vars(self):  # before that, `__init__` will set it anew, as MLX's does
            self._set(None, name, value)

    def _set(self, group: int | None, name: str, value: Any) -> None:
        if name == "dialect":
            raise AttributeError("a dialect is chosen when the optimizer is made: use `like`")
        if name == "skip_nonfinite" and not value and self._stepper.loss_scale:
            raise ValueError(SCALING_MUST_SKIP)
        with self._on_device():
            self._hyperparameters.set(group, name, value)
        self._source.chosen.add(name)

    def mlx_state(self) -> dict[str, Any]:
        """A copy of `state` for `mlx.optimizers`: no extras, and moments in the model's dtypes."""
        with self._on_device():
            return state_for_mlx(self._store, self._stepper.sharding)


def optimizer_of(rule: type[refopt.Rule[Any]]) -> type[RuleOptimizer]:
    """The optimizer that runs a rule of the reference."""
    if rule not in OPTIMIZERS:
        raise TypeError(f"the backend does not implement {rule.__name__}")
    return OPTIMIZERS[rule]


def trainable(parameters: Tree) -> Tree:
    """The trainable parameters of a Module. Any other tree is returned as it is."""
    return (
        parameters.trainable_parameters() if isinstance(parameters, mlx.nn.Module) else parameters
    )


def _arguments_of(kind: type) -> str:
    """The "Args" of a class's docstring, and of those of its bases that are particular rules."""
    owners = [c for c in kind.__mro__ if c is kind or refopt.Rule in c.__mro__[1:]]
    sections = (inspect.cleandoc(c.__doc__ or "").partition("Args:\n")[2] for c in owners)
    return "\n".join(filter(None, (section.partition("\n\n")[0] for section in sections)))
