"""Takes a step for a tree of gradients: finds or makes its route, and has the packs stepped."""

from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn

from mlx_backend.engine.checks import examine, is_as_known
from mlx_backend.engine.one_step import OneStep, Rates
from mlx_backend.engine.routes import Route
from mlx_backend.engine.trees import Pairs
from mlx_backend.kernels import device
from mlx_backend.state.packing import ParameterInfo
from mlx_backend.state.sharding import Sharding
from mlx_backend.state.store import StateStore
from refopt import trees
from refopt.trees import Tree, naming

MOST_ROUTES = 32


class Known(NamedTuple):
    """A tree of gradients that has been checked: its paths, shapes and dtypes, and its route."""

    paths: list[str]
    signature: Any
    route: Route


class Stepper:
    """Steps the parameters whose state is in a store.

    Attributes:
        place: Where the steps run, or None for MLX's default.
        kernels: What the latest step ran.
        patterns_checked: Whether the patterns of groups and manifolds are known to match.
    """

    def __init__(self, store: StateStore, sharding: Sharding) -> None:
        self.store, self.sharding = store, sharding
        self.place: device.Place | None = None
        self.kernels: str | None = None
        self.patterns_checked = False
        self._forget()

    def _forget(self) -> None:
        self._generation = self.store.generation
        self._known: dict[tuple[Any, ...], Known] = {}
        self._shared: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Compiled functions cannot be copied, so a copy makes its own.
        return vars(self) | {"_known": {}, "_shared": {}}

    def admit(self, leaves: dict[str, Any], parameters: Tree) -> None:
        """Give state to these parameters."""
        with self.sharding.transaction():
            infos, _ = self._examine(leaves, dict.fromkeys(leaves), parameters)
            # Any other tree may lack frozen parameters, so its patterns wait for the first step.
            if isinstance(parameters, mlx.nn.Module):
                self._check_patterns(parameters)
            self.store.ensure_state(infos)

    def step(self, gradients: Tree, parameters: Tree, rates: Rates, assign: bool) -> list[mx.array]:
        """The new parameters in the gradients' order. With `assign`, they also replace the old."""
        pairs, store, sharding = Pairs(gradients, parameters), self.store, self.sharding
        known = self._known.get(pairs.structure)
        is_current = self._generation == store.generation and store.suits_device()
        if known and is_current and known.signature == pairs.signature():
            step = self._started(known, pairs, rates)
        else:
            with store.transaction(), sharding.transaction():
                known = self._learn(pairs, gradients, parameters)
                step = self._started(known, pairs, rates)
        new = step.finish(pairs if assign and not sharding.shards_state else None)
        if sharding.shards_state:
            shares = dict(zip(known.route.paths, new, strict=True))
            wanted = [(p, x.shape, x.dtype) for p, x in zip(known.paths, pairs.xs, strict=True)]
            new = sharding.gather(wanted, [shares.get(path) for path in known.paths])
        step.commit(*[pairs.assigning(new)] * assign)
        self.kernels = step.kernels
        return new

    def _learn(self, pairs: Pairs, gradients: Tree, parameters: Tree) -> Known:
        """Check everything, give state to new parameters, and make the route."""
        paths = list(trees.flatten(gradients))
        leaves = {path: x for path, x in zip(paths, pairs.xs, strict=True) if x is not None}
        trees.check_gradients_have_parameters(paths, leaves)
        by_path = dict(zip(paths, pairs.gs, strict=True))
        infos, pairs.xs[:] = self._examine(leaves, by_path, parameters)
        self._check_patterns(parameters)
        self.store.ensure_state(infos)
        if self._generation != self.store.generation:
            self._forget()
        own = [info.path for info in infos]
        route = Route(self.store, own, [by_path[path] for path in own], self._shared)
        self._known = dict(list(self._known.items())[1 - MOST_ROUTES :])
        self._known[pairs.structure] = Known(paths, pairs.signature(), route)
        return self._known[pairs.structure]

    def _started(self, known: Known, pairs: Pairs, rates: Rates) -> OneStep:
        sharding, xs, gs = self.sharding, pairs.xs, pairs.gs
        step = OneStep(self.store, known.route, rates, self.place, pairs)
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
            paths = [*trees.flatten(parameters), *self.sharding.wrapped.values()]
            self.store.settings.check_patterns(paths)
            self.patterns_checked = True

    def _examine(
        self, leaves: dict[str, Any], gradients: dict[str, Any], parameters: Tree
    ) -> tuple[list[ParameterInfo], list[mx.array]]:
        """Check the parameters that will step. Returns this rank's share, and all values."""
        sharding, settings = self.sharding, self.store.settings
        known = self.store.parameters | (sharding.wholes if sharding.shards_state else {})
        infos, xs = [], []
        for path, x in leaves.items():
            info: Any = known.get(path)
            if not is_as_known(info, x, gradients[path]):
                with naming(path):
                    info, x = examine(settings, info, path, x, gradients[path])
            infos.append(info)
            xs.append(x)
        # Looking through a model's modules takes longer than a small step does.
        if any(info is not known.get(info.path) for info in infos):
            sharding.inspect(parameters)
        return sharding.own_members(settings, infos), xs
