"""Expected values, and tolerances that are derived from the arithmetic and never tuned."""

import functools
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.protocol.case import POINTS, Case, Request
from conformance.suite import noise
from conformance.suite.precisions import FULL, Precision
from conformance.suite.spreading import depends_on_size, spread, with_gathered_expectations
from conformance.targets.reference import ReferenceTarget
from refopt.arrays import FLOATS
from refopt.trees import flatten

RUNS = 24
RUNS_AT_SCALE = 8
# A tolerance is this many times the root mean square error of the noisy runs. That is the worst
# case for up to 64 errors of equal size, and a true rounding error is at most the noise's.
SPREADS = 8
# A case that cannot tell this share of its update from nothing proves little.
LOOSEST = 0.05
NARROWING = ("state_dtype", "ns_dtype")  # the settings that ask the reference to round


def outputs(request: Request) -> dict[str, Any]:
    """What the reference replies, by path."""
    with np.errstate(all="ignore"):
        return flatten(ReferenceTarget().run(request))


def with_expectations(case: Case, precision: Precision = FULL) -> Case:
    """The case with its expected values, and the tolerances for a target of this precision."""
    precision = precision.with_that_of(case.request)
    # A pattern has not the axes that a layout is about, and no value depends on a layout.
    plain = replace(case, request=case.request | {"layout": {}})
    filled = replace(_derived(plain, RUNS, precision), request=case.request)
    if depends_on_size(case):
        # A declared rounding is modelled at its true size, so its spread must be known better.
        count = 2 * RUNS_AT_SCALE if precision.names else RUNS_AT_SCALE
        return with_gathered_expectations(filled, _derived(spread(plain), count, precision))
    return filled


def _derived(case: Case, count: int, precision: Precision) -> Case:
    stored, values = outputs(case.request), outputs(_widened(case.request, noisy=False))
    kind = noise.FLOAT64 if case.dtype == "float64" else noise.FLOAT32
    noisy = functools.partial(_widened, case.request, True, "float32-angles" in precision.names)
    with noise.erring_like(kind, seed=zlib.crc32(case.id.encode())), np.errstate(all="ignore"):
        runs = [flatten(precision.run(noisy(), case)) for _ in range(count)]
    expected = {}
    for path, result in stored.items():
        if path.startswith(("gradients.", *case.omitted)):
            continue
        dtype = np.asarray(result).dtype
        if path.startswith(tuple(case.exact)) or dtype.name not in FLOATS:
            value, tolerance = np.asarray(result, np.float64), np.zeros(np.shape(result))
        else:
            value = np.asarray(values[path])
            errors = np.array([np.asarray(run[path]) - value for run in runs])
            tolerance = SPREADS * np.sqrt(np.mean(errors**2, axis=0)) + noise.FLOAT32.tiny
            if dtype.itemsize == 4 and not errors.any():
                # A setting that is only stored meets no noise, but it is rounded all the same.
                tolerance += 2 * abs(value.astype(dtype) - value)
            if dtype.itemsize == 2:
                tolerance += noise.spacing(abs(value) + tolerance, dtype) * precision.last_rounding
            if precision.names:  # where the noise has run away, any finite number will do
                tolerance = np.fmin(tolerance, np.finfo(np.float32).max)
        checks_dtype = path.partition(".")[0] in (*POINTS, "results")
        expected[path] = {
            "value": value,
            "tolerance": np.asarray(tolerance, np.float32),
            "dtype": dtype.name if checks_dtype else None,
        }
    return replace(case, expected=expected)


def check_sharp(case: Case) -> None:
    """Raise if a tolerance is comparable with the change that the case is about."""
    for path, expected in case.expected.items():
        section, _, name = path.partition(".")
        start = case.request["parameters"][name] if section in POINTS else 0
        change = np.max(abs(expected["value"] - start), initial=0)
        tolerance = np.max(expected["tolerance"], initial=0)
        if not np.isfinite(tolerance + change) or tolerance > LOOSEST * change > 1e-30:
            raise ValueError(f"{case.id}: {path} changes by {change:.2g}, within {tolerance:.2g}")


def _widened(request: Request, noisy: bool, noisy_angles: bool = False) -> Request:
    """The request in float64 throughout, so that nothing is rounded for storage."""

    def convert(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: convert(value) for key, value in item.items() if key not in NARROWING}
        if isinstance(item, list):
            return [convert(value) for value in item]
        if isinstance(item, np.ndarray) and item.dtype.name in FLOATS:
            return item.astype(np.float64).view(noise.Noisy if noisy else np.ndarray)
        return noise.Rounded(item) if noisy and isinstance(item, float) else item

    wide = convert(request) | {"dtype": "float64"}
    if request.get("function") == "rotary":  # its angles are specified to be exact
        wide["settings"] = settings = request["settings"]
        if noisy_angles:
            # All that is computed from the base then errs. The other numbers also count channels.
            base = {"rope_theta": noise.Rounded(settings["config"]["rope_theta"])}
            wide["settings"] = settings | {"config": settings["config"] | base}
    return wide
