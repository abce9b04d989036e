"""geoopt as a target."""

from typing import Any, ClassVar

import geoopt
import numpy as np
import torch

import refopt
from conformance.protocol import requests
from conformance.protocol.case import Reply, Request
from conformance.targets.pytorch import TorchRun, TorchTarget, to_numpy
from conformance.targets.target import Target
from refopt.arrays import Array

MANIFOLDS = {"Euclidean", "Sphere", "PoincareBall", "Lorentz", "Stiefel", "SPD", "c", "k"}
MAPS = {"project": "projx", "project_tangent": "proju", "riemannian_gradient": "egrad2rgrad"}
MAPS |= {"retract": "retr", "transport": "transp", "exp": "expmap", "log": "logmap"}
MAPS |= {"distance": "dist"}
ARGUMENT_ORDER = ("m", "x", "y", "g", "u", "v", "p", "a", "weights")
HYPERBOLIC = {"exp0": "expmap0", "log0": "logmap0"}
ON_THE_BALL = {"mobius_add": "mobius_add", "mobius_matvec": "mobius_matvec"}
ON_THE_BALL |= {"hyperplane_distance": "dist2plane", "centroid": "weighted_midpoint"}


def their_manifold(manifold: refopt.Manifold, dtype: Any) -> Any:
    """The manifold of geoopt that corresponds."""
    if isinstance(manifold, refopt.PoincareBall):
        return geoopt.PoincareBall(torch.tensor(manifold.c, dtype=dtype))
    if isinstance(manifold, refopt.Lorentz):
        return geoopt.Lorentz(torch.tensor(manifold.k, dtype=dtype))
    names = {"Stiefel": "EuclideanStiefel", "SPD": "SymmetricPositiveDefinite"}
    return getattr(geoopt, names.get(name := type(manifold).__name__, name))()


class GeooptRun(TorchRun):
    def parameter(self, x: Array) -> Any:
        data, rule = super().parameter(x).data, requests.rule_of(self.request)
        manifold = their_manifold(rule.settings()["manifold"], data.dtype).to(self.device)
        return geoopt.ManifoldParameter(data, manifold=manifold)

    def put(self, path: str, key: str, values: Array) -> None:
        # It repeats a point's second moment for each coordinate.
        repeated = np.broadcast_to(values, self.parameters[path].shape)
        super().put(path, key, values if values.dtype.kind == "i" else repeated)

    def kept(self, path: str) -> dict[str, Any]:
        blank = requests.rule_of(self.request).blank_state(tuple(self.parameters[path].shape))
        kept = super().kept(path)
        moments = {name: moment for name, moment in blank.arrays().items() if name in kept}
        return kept | {k: kept[k][tuple(map(slice, m.shape))] for k, m in moments.items()}


class GeooptTarget(TorchTarget):
    version = f"geoopt {geoopt.__version__}, {TorchTarget.version}"
    RUN = GeooptRun
    FEATURES: ClassVar = TorchTarget.FEATURES | MANIFOLDS

    def run(self, request: Request) -> Reply:
        if request["kind"] == "steps":
            return super().run(request)
        arrays = [request["arguments"][k] for k in ARGUMENT_ORDER if k in request["arguments"]]
        tensors = [torch.from_numpy(np.array(array)).to(self.device) for array in arrays]
        manifold = their_manifold(
            refopt.from_item(request["settings"]["manifold"]), tensors[0].dtype
        )
        name = request["function"].partition(".")[2]
        method = getattr(manifold.to(self.device), (MAPS | HYPERBOLIC | ON_THE_BALL)[name])
        switches = {key: value for key, value in request["settings"].items() if key != "manifold"}
        switches |= {"posweight": True, "reducedim": [-2]} if name == "centroid" else {}
        return {"results": {"0": to_numpy(method(*tensors, **switches))}}


def targets(device: str | None) -> list[Target]:
    """Its two dense optimizers, and its manifolds' maps."""
    classes = {name: getattr(geoopt.optim, name) for name in ("RiemannianAdam", "RiemannianSGD")}
    target = GeooptTarget(classes, "geoopt", "geoopt", device, own_defaults=True)
    for name in ("Sphere", "PoincareBall", "Lorentz", "Stiefel", "SPD"):
        absent = {"log", "distance"} if name == "Stiefel" else set()
        target.other_subjects[name] = {"float32", "float64", *MANIFOLDS, *MAPS} - absent
    target.other_subjects["PoincareBall"] |= {*HYPERBOLIC, *ON_THE_BALL}
    target.other_subjects["Lorentz"] |= {*HYPERBOLIC}
    return [target]
