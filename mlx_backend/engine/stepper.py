"""Takes a step for a tree of gradients: finds or makes its route, and has the packs stepped."""

import copy
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn

import refopt
from mlx_backend.contract.reach import reach_of
from mlx_backend.engine import batch_axes
from mlx_backend.engine.accumulation import Accumulator
from mlx_backend.engine.adapter import Adapter
from mlx_backend.engine.checks import examine, is_as_known, refuse_idle_groups
from mlx_backend.engine.curvatures import Curvature, curvatures_of
from mlx_backend.engine.one_step import OneStep, Rates
from mlx_backend.engine.routes import Route
from mlx_backend.engine.skips import SkipWatch
from mlx_backend.engine.ties import holders_in
from mlx_backend.engine.trees import Pairs
from mlx_backend.kernels import device
from mlx_backend.state import editing, tree_values
from mlx_backend.state.loss_scale import LossScale
from mlx_backend.state.packing import ParameterInfo
from mlx_backend.state.sharding import Sharding
from mlx_backend.state.store import StateStore
from mlx_backend.state.undo import Undo, UndoneOnError
from refopt import trees
from refopt.stepping import check_complex
from refopt.trees import Tree, naming

MOST_ROUTES = 32


class Known(NamedTuple):
    """A tree of gradients that has been checked: its paths, shapes and dtypes, and its route."""

    paths: list[str]
    given: frozenset[str]  # with every path of a shared parameter
    signature: Any
    adapter: Adapter | None
    route: Route
    curvatures: dict[str, Curvature]

    def fits(self, pairs: Pairs) -> bool:
        """Whether leaves in a tree of the same structure need no new check."""
        is_alike = self.signature == pairs.signature()
        return is_alike and (not self.adapter or self.adapter.still_fits(pairs.xs))


class Stepper:
    """Steps the parameters whose state is in a store.

    Attributes:
        place: Where the steps run, or None for MLX's default.
        kernels: What the latest step ran.
        patterns_checked: Whether the patterns of groups and manifolds are known to match.
        is_evaluating: Whether the model has other weights than those that are being trained.
    """

    def __init__(self, store: StateStore, sharding: Sharding) -> None:
        self.store, self.sharding = store, sharding
        self.place: device.Place | None = None
        self.kernels: str | None = None
        self.patterns_checked = self.is_evaluating = False
        self.accumulator = Accumulator(store)
        self.loss_scale: LossScale | None = None
        self._skips = SkipWatch()
        self._generation: object = None
        self._known: dict[tuple[Any, ...], Known] = {}
        self._shared: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Compiled functions cannot be copied, so a copy makes its own.
        return vars(self) | {
            "_known": {},
            "_shared": {},
            "_skips": SkipWatch(),
            "is_evaluating": False,
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stepper":
        memo |= {id(shared): shared for shared in (self.place, self.sharding.group)}
        twin = memo[id(self)] = object.__new__(Stepper)
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def snapshot(self) -> Undo:
        """A call that undoes every step and every change of state from now on."""
        undos = self.store.snapshot(), self.sharding.snapshot()
        return lambda: [undo() for undo in undos]

    def refuse_while_evaluating(self, action: str) -> None:
        """Raise if the action would take the evaluation weights for the trained ones."""
        if self.is_evaluating:
            raise RuntimeError(f"{action} must wait until the block `with evaluating` has ended")

    def admit(self, tree: Tree, parameters: Tree) -> None:
        """Give state to the leaves of this part of the parameters."""
        with UndoneOnError(self.snapshot()):
            self._survey(tree, parameters)
            leaves = _needing_state(trees.flatten(tree), self.store)
            paths, xs = list(leaves), list(leaves.values())
            if adapter := self._adapter(paths, xs):
                paths, xs = list(adapter.positions), adapter.parameters(xs)
            wholes, _ = self._examine(paths, xs, [None] * len(xs), parameters)
            infos = self.sharding.own_members(self.store.settings, wholes)
            # Any other tree may lack frozen parameters, so its patterns wait for the first step.
            # So do its batch axes, since that step may get the modules.
            if isinstance(parameters, mlx.nn.Module):
                self._check_patterns(parameters)
                batch_axes.decide(self.store, wholes, parameters)
            self.store.ensure_state(infos)
            tree_values.ensure(self.store)

    def step(self, gradients: Tree, parameters: Tree, rates: Rates, assign: bool) -> list[mx.array]:
        """The new parameters in the gradients' order. With `assign`, they also replace the old."""
        self.refuse_while_evaluating("a step")
        pairs, store, sharding = Pairs(gradients, parameters), self.store, self.sharding
        known = self._known.get(pairs.structure)
        is_current = self._generation is store.generation and store.suits_device()
        if known and is_current and not store.state["edited"] and known.fits(pairs):
            _adapt(pairs, known.adapter)
            step = self._started(known, pairs, rates, parameters)
        else:
            with UndoneOnError(self.snapshot()):
                known = self._learn(pairs, gradients, parameters)
                step = self._started(known, pairs, rates, parameters)
        store.epochs.note_step(known.given)
        is_direct = assign and not sharding.shards_state and not (known.adapter or known.curvatures)
        new = step.finish(pairs if is_direct else None)
        if sharding.shards_state:
            shares = dict(zip(known.route.paths, new, strict=True))
            wanted = [(p, x.shape, x.dtype) for p, x in zip(known.paths, pairs.xs, strict=True)]
            new = sharding.gather(wanted, [shares.get(path) for path in known.paths])
        for curvature in known.curvatures.values():
            curvature.rescale(pairs.xs, new)
        new = known.adapter.leaves(new) if known.adapter else new
        skipped = store.state["skipped_steps"]
        step.commit([pairs.assigning(new)] if assign else [])
        self.kernels = step.kernels
        if store.settings.clipping.skips:
            self._skips.after_step(skipped, store.state["skipped_steps"])
        return new

    def _learn(self, pairs: Pairs, gradients: Tree, parameters: Tree) -> Known:
        """Check everything, give state to new parameters, and make the route."""
        store, paths, signature = self.store, list(trees.flatten(gradients)), pairs.signature()
        leaves = {path: x for path, x in zip(paths, pairs.xs, strict=True) if x is not None}
        trees.check_gradients_have_parameters(paths, leaves)
        # Looking through the whole tree takes longer than a small step does.
        is_news = self._generation is not store.generation or store.state["edited"] or store.holders
        if is_news or not leaves.keys() <= store.members.keys():
            self._survey(gradients, parameters)
            _refuse_strays(store, paths, parameters)
        if adapter := self._adapter(paths, pairs.xs):
            paths = list(adapter.positions)
        _adapt(pairs, adapter)
        wholes, pairs.xs[:] = self._examine(paths, pairs.xs, pairs.gs, parameters)
        infos = self.sharding.own_members(store.settings, wholes)
        self._check_patterns(parameters)
        batch_axes.decide(store, wholes, parameters)
        curvatures = curvatures_of(store.settings, paths, parameters, store.holders)
        if curvatures and self.sharding.wrapped:
            raise ValueError("under fully_shard, no rank has all the points of a learned curvature")
        self.sharding.refuse_idle_ranks()
        store.ensure_state(infos)
        if self._generation is not store.generation:
            self._generation, self._known, self._shared = store.generation, {}, {}
        own, by_path = [info.path for info in infos], dict(zip(paths, pairs.gs, strict=True))
        route = Route(store, own, [by_path[path] for path in own], self._shared)
        self._known = dict(list(self._known.items())[1 - MOST_ROUTES :])
        known = Known(paths, frozenset(leaves), signature, adapter, route, curvatures)
        self._known[pairs.structure] = known
        return known

    def _survey(self, tree: Tree, parameters: Tree) -> None:
        """Take note of how the parameters are nested, and which of them are shared."""
        editing.settle(self.store)
        self.store.outline.add_tree(tree)
        self.store.share(holders_in(self.store.settings, parameters, self.store.holders))

    def _adapter(self, paths: list[str], xs: list[Any]) -> Adapter | None:
        store, adapter = self.store, Adapter.of(paths, xs, self.store.holders)
        paired = adapter.complex_paths if adapter else frozenset()
        for path in paired:
            x = xs[adapter.positions[path][0]]  # type: ignore[union-attr]
            rule = store.settings.rule_for(path, store.settings.group_of(path, x))[0]
            with naming(path):
                check_complex(rule, reach_of(rule, (*x.shape, 2)).elementwise)
        store.complex_paths = store.complex_paths.difference(paths) | paired
        return adapter

    def _started(self, known: Known, pairs: Pairs, rates: Rates, parameters: Tree) -> OneStep:
        sharding, xs, gs = self.sharding, pairs.xs, pairs.gs
        curvatures = {}
        for name, curvature in known.curvatures.items():
            curvatures[name] = mx.exp(curvature.logarithm(parameters))
            curvature.complete_gradient(xs, gs)
        step = OneStep(
            self.store, known.route, rates, self.place, pairs, curvatures, self.loss_scale
        )
        if sharding.shards_state:
            own = set(known.route.paths)
            xs, gs = (
                [
                    sharding.own_part(p, a)
                    for p, a in zip(known.paths, all_, strict=True)
                    if p in own
                ]
                for all_ in (xs, gs)
            )
        step.start(xs, gs, sharding.group if sharding.wholes else None)
        return step

    def _check_patterns(self, parameters: Tree) -> None:
        if not self.patterns_checked:
            leaves, settings = trees.flatten(parameters), self.store.settings
            settings.check_patterns([*leaves, *self.sharding.wrapped.values()])
            refuse_idle_groups(settings, leaves)
            self.patterns_checked = True

    def _examine(
        self, paths: list[str], xs: list[Any], gs: list[Any], parameters: Tree
    ) -> tuple[list[ParameterInfo], list[mx.array]]:
        """Check the parameters that will step. Returns what they are like, and their values."""
        sharding, settings = self.sharding, self.store.settings
        known = self.store.parameters | (sharding.wholes if sharding.shards_state else {})
        infos, values = [], []
        for path, x, g in zip(paths, xs, gs, strict=True):
            info: Any = known.get(path)
            if not is_as_known(info, x, g):
                is_paired = path in self.store.complex_paths
                with naming(path):
                    info, x = examine(settings, info, path, x, g, is_paired, parameters)
            infos.append(info)
            values.append(x)
        # Looking through a model's modules takes longer than a small step does.
        if any(info is not known.get(info.path) for info in infos):
            sharding.inspect(parameters)
        return infos, values


def _adapt(pairs: Pairs, adapter: Adapter | None) -> None:
    if adapter:
        pairs.xs, pairs.gs = adapter.parameters(pairs.xs), adapter.gradients(pairs.xs, pairs.gs)


def _needing_state(leaves: dict[str, Any], store: StateStore) -> dict[str, Any]:
    """Not a quantized layer's integers, nor what may be a further path of a shared parameter."""
    held = {id(x) for path, x in leaves.items() if path in store.members}
    return {
        path: x
        for path, x in leaves.items()
        if not isinstance(x, mx.array)
        or (mx.issubdtype(x.dtype, mx.inexact) and (path in store.members or id(x) not in held))
    }


def _refuse_strays(store: StateStore, paths: list[str], parameters: Tree) -> None:
    """State for an unknown path, beside a parameter without state, was meant for that one."""
    strays = [path for path in store.members if path not in store.outline.seen]
    fresh = (path for path in paths if store.holders.get(path, path) not in store.members)
    if strays and (new := next(fresh, None)) is not None:
        present = trees.flatten(parameters)
        if (stray := next((path for path in strays if path not in present), None)) is not None:
            raise refopt.RecordError(
                f"there is state for {stray!r}, which is no parameter, and none for {new!r}. "
                f"If {new!r} should start afresh, call `init` first"
            )
