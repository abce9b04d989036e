"""`mlx.optimizers`, or any optimizer class in its style, as a target."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any, ClassVar

import mlx.core as mx
import mlx.optimizers
from mlx.utils import tree_map

from conformance.protocol import requests
from conformance.protocol.case import Reply, Request
from conformance.targets.groups import groups_of
from conformance.targets.mlx_device import choose_device, full_products
from conformance.targets.state import StatefulRun
from conformance.targets.target import Target
from conformance.targets.wrapper import WITH_VIEWS, Keywords, Make, Wrapper
from mlx_backend.kernels.dtypes import from_numpy, to_numpy
from refopt.arrays import Array
from refopt.registry import rules


class MLXRun(StatefulRun):
    def __init__(self, request: Request, make: Make, keywords: Keywords) -> None:
        super().__init__(request)
        self.make, self.keywords, self.groups = make, keywords, groups_of(request)
        self.buffers: dict[str, mx.array] = {}
        self.rewind()
        self.build()
        self.optimizer.init(self.parameters)

    def build(self) -> None:
        """One optimizer for each group, joined as MLX joins them."""
        self.members = [self.make(**self.keywords(group.request)) for group in self.groups]
        self.optimizer = self.members[0]
        if len(self.members) > 1:
            filters = [lambda path, _, own=g.paths: path in own for g in self.groups[:-1]]
            self.optimizer = mlx.optimizers.MultiOptimizer(self.members, filters)

    def state_with(self, path: str) -> Any:
        pairs = zip(self.groups, self.members, strict=True)
        return next(member.state for group, member in pairs if path in group.paths)

    def kept(self, path: str) -> dict[str, Any]:
        state = self.state_with(path)
        entries = {"optimizer.step": state.get("step"), **state.get(path, {})}
        return {k: v for k, v in entries.items() if isinstance(v, mx.array | int | float)}

    def as_array(self, value: Any) -> Array:
        return to_numpy(mx.array(value))

    def put(self, path: str, key: str, values: Array) -> None:
        shared, _, key = key.rpartition(".")
        holder = self.state_with(path) if shared else self.state_with(path)[path]
        old = holder.get(key, self.parameters[path])
        if isinstance(old, mx.array):
            holder[key] = from_numpy(values).astype(old.dtype).reshape(old.shape)
        else:
            holder[key] = values.item()

    def rewind(self) -> None:
        self.parameters = {
            path: self.laid_out("parameters", x, from_numpy)
            for path, x in self.request["parameters"].items()
        }

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        for group, member in zip(self.groups, self.members, strict=True):
            member.learning_rate = learning_rate * group.lr_scale
        given = requests.gradients_of(step, lambda g: self.laid_out("gradients", g, from_numpy))
        if self.request.get("reuses_gradients"):
            for path, g in given.items():
                given[path] = self.buffers.setdefault(path, mx.zeros_like(g))
                given[path][...] = g
        gradients = given
        if clipping := self.request["clipping"]:
            gradients, _ = mlx.optimizers.clip_grad_norm(given, clipping["max_grad_norm"])
        self.parameters |= self.optimizer.apply_gradients(gradients, self.parameters)
        return tree_map(to_numpy, given)

    def reload(self) -> None:
        saved = tree_map(_through_bytes, self.optimizer.state)
        self.build()
        self.optimizer.state = saved

    def outputs(self) -> Reply:
        return {"parameters": tree_map(to_numpy, self.parameters)}


def _through_bytes(value: Any) -> Any:
    if not isinstance(value, mx.array) or not value.size:  # MLX saves no empty array
        return value
    mx.save_safetensors(file := io.BytesIO(), {"value": value})
    file.seek(0)
    loaded: Any = mx.load(file, format="safetensors")
    mx.eval(loaded)
    return loaded["value"]


class MLXTarget(Wrapper):
    """Optimizer classes in the style of `mlx.optimizers`. `Wrapper` describes the arguments."""

    version = f"MLX {mx.__version__}"  # type: ignore[attr-defined]
    FEATURES: ClassVar = {"float32", "bfloat16", "float16", *WITH_VIEWS}
    place: mx.Device | None = None

    def start(self, request: Request, keywords: Keywords) -> StatefulRun:
        return MLXRun(request, self.classes[request["rule"]], keywords)

    @contextlib.contextmanager
    def context(self, request: Request) -> Iterator[None]:
        with mx.stream(self.place or mx.default_device()), full_products():
            yield

    def require_device(self, device: str | None) -> None:
        if device or self.place is None:
            self.place, self.device = choose_device(device)


def targets(device: str | None) -> list[Target]:
    """MLX's own classes."""
    classes = {
        rule: getattr(mlx.optimizers, rule) for rule in rules() if hasattr(mlx.optimizers, rule)
    }
    target = MLXTarget(classes, "mlx", "mlx.optimizers", device, own_defaults=True)
    target.other_subjects["Clipping"] = target.FEATURES | {"max_grad_norm"}
    return [target]
