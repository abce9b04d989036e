"""Answers "call" requests from a package with refopt's names: the reference, or the backend."""

from collections.abc import Callable
from typing import Any

import numpy as np

import refopt
from conformance.protocol.case import Reply, Request
from refopt.arrays import Array


def answer_call(
    request: Request,
    package: Any,
    schedules: Any,
    convert: Callable[[Array], Any],
    to_numpy: Callable[[Any], Array],
) -> Reply:
    """Call the function that the request names."""
    family, _, name = request["function"].partition(".")
    settings = dict(request["settings"])
    arguments = {key: convert(array) for key, array in request["arguments"].items()}
    if family == "manifold":
        spec = refopt.from_item(settings.pop("manifold"))
        manifold = getattr(package, type(spec).__name__)(**spec.settings())
        results = [getattr(manifold, name)(**arguments, **settings)]
    elif family == "rotary":
        results = [_rotary(package, settings, arguments)]
    elif family == "schedule":
        schedule = _schedule(schedules, settings)
        steps = request["arguments"]["steps"]
        results = [[to_numpy(schedule(convert(np.asarray(k)))) for k in steps]]
        return {"results": {"0": np.stack(results[0]).astype(request["dtype"])}}
    else:
        result = getattr(package.butterfly, name)(**arguments, **settings)
        results = list(result) if isinstance(result, tuple) else [result]
    arrays = [_as_pairs(to_numpy(result)) for result in results]
    if package is refopt:  # its maps return float64 for any input
        arrays = [a.astype(request["dtype"]) if family != "rotary" else a for a in arrays]
    return {"results": {str(i): array for i, array in enumerate(arrays)}}


def _rotary(package: Any, settings: dict[str, Any], arguments: dict[str, Any]) -> Any:
    config, shift, reload = (settings.pop(key) for key in ("config", "shift", "reload"))
    rope = package.RotaryEncoding.from_config(config, **settings).shift(shift)
    if reload:
        saved = refopt.from_item(refopt.into_item(rope))
        rope = saved if package is refopt else package.RotaryEncoding.from_spec(saved)
    offset = arguments["offset"]
    offset = offset if offset.ndim else offset.item()
    return rope(arguments["x"], offset=offset, positions=arguments.get("positions"))


def _schedule(schedules: Any, description: dict[str, Any]) -> Any:
    arguments = {key: value for key, value in description.items() if key != "name"}
    if "schedules" in arguments:
        arguments["schedules"] = [_schedule(schedules, part) for part in arguments["schedules"]]
    return getattr(schedules, description["name"])(**arguments)


def _as_pairs(array: Array) -> Array:
    return np.stack([array.real, array.imag], axis=-1) if np.iscomplexobj(array) else array
