"""Takes a few small steps with an optimizer, to learn where and in which form it keeps its state.

A probe gives no verdict. It only decides which cases can be put to the optimizer.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance.protocol import requests
from conformance.protocol.case import Request
from conformance.targets.reference import ReferenceTarget
from conformance.targets.state import StateForm, StatefulRun
from refopt.arrays import Array, Shape
from refopt.rule import Rule
from refopt.validation import choose

# With these, every optional moment exists, and one that is corrected or scaled looks different.
SETTINGS: dict[str, Any] = {"learning_rate": 0.25, "betas": (0.75, 0.875), "momentum": 0.75}
SETTINGS |= {"beta_1": 0.75}
SETTINGS |= {"alpha": 0.75, "rho": 0.75, "amsgrad": True, "centered": True, "min_dim_to_factor": 2}
GRADIENT_SIZES = (4, 2, 0.5, 0.25)
# As shares of an array's norm: more than 16-bit arithmetic errs by, and less than a change of form.
ALIKE = 0.05
# Where the values do not tell the key, as in a faulty optimizer, these names do.
USUAL_KEYS = {
    "exp_avg": "m mu momentum momentum_buffer first_moment",
    "exp_avg_sq": "v nu second_moment velocity",
    "max_exp_avg_sq": "v_max vmax nu_max velocity_hat",
    "exp_inf": "u v nu norm",
    "sum": "s v sum_of_squares accumulator",
    "square_avg": "s v nu e_g exp_avg_sq",
    "grad_avg": "a mu average_gradient",
    "acc_delta": "u e_x",
    "velocity": "momentum_buffer momentum buf b v m trace exp_avg",
    "row_var": "exp_avg_sq_row v_row r",
    "col_var": "exp_avg_sq_col v_col c",
    "variance": "exp_avg_sq v",
}

Start = Callable[[Request], StatefulRun]
Kept = dict[str, dict[str, Array]]  # by parameter, and then by key


@dataclass(frozen=True)
class StateAccess:
    """What can be done with an optimizer's state, and a remark if that is not everything."""

    form: StateForm | None = None
    settable: bool = False
    remark: str = ""

    @property
    def features(self) -> set[str]:
        """Those that the target can declare."""
        found = {"read-state": self.form, "set-state": self.settable}
        return {feature for feature, present in found.items() if present}


def probe_request(rule: Rule[Any], taken: Collection[str], shapes: Collection[Shape]) -> Request:
    """A few steps, with the probe's values for those settings that the optimizer takes."""
    given: dict[str, Any] = {
        name: value
        for name, value in SETTINGS.items()
        if name in (*taken, "learning_rate") and np.shape(value) == np.shape(getattr(rule, name))
    }
    rng = np.random.default_rng(0)

    def arrays(size: float) -> dict[str, Array]:
        return {f"w{i}": size * rng.standard_normal(s, np.float32) for i, s in enumerate(shapes)}

    return {
        "kind": "steps",
        "rule": type(rule).__name__,
        "settings": requests.settings_of(replace(rule, **given)),
        "given": sorted(given),
        "clipping": None,
        "dtype": "float32",
        "transposed": None,
        "parameters": arrays(1),
        "state": None,
        "steps": [
            {"learning_rate": given["learning_rate"], "reload": False, "gradients": arrays(size)}
            for size in GRADIENT_SIZES
        ],
    }


def find_state(start: Start, request: Request, declared: Mapping[str, str]) -> StateAccess:
    """Compare what the optimizer keeps after the probe with the reference's moments."""
    half = len(request["steps"]) // 2
    try:
        early, late = start(request | {"steps": request["steps"][:half]}), start(request)
        midway, end = early.finish()["parameters"], late.finish()["parameters"]
        kept_early, kept = _kept(early), _kept(late)
    except Exception as error:
        return StateAccess(remark=f"A trial step raised {type(error).__name__}: {error}")
    right = ReferenceTarget().run(request)
    moments = {
        name: (path, moment)
        for path, fields in right["state"].items()
        for name, moment in fields.items()
        if name != "step"
    }
    keys = _keys(request["rule"], moments, kept, declared)
    if missing := sorted(moments.keys() - keys.keys()):
        return StateAccess(
            remark=f"Nothing in its state is {' or '.join(missing)}. If something is, declare "
            "its key under `moments`."
        )
    starts = request["parameters"].items()
    steps_agree = all(_alike(end[path] - x, right["parameters"][path] - x) for path, x in starts)
    held = {name: (kept[path][keys[name]], moment) for name, (path, moment) in moments.items()}
    negated = {
        name for name, (theirs, ours) in held.items() if steps_agree and _alike(theirs, -ours)
    }
    remark = ""
    if odd := [keys[name] for name in held if name not in negated and not _alike(*held[name])]:
        if steps_agree:
            return StateAccess(
                remark=f"Its steps are the rule's, but its {odd[0]!r} holds the moment in another "
                "form, such as scaled or bias-corrected."
            )
        remark = (
            f"Its steps and its {odd[0]!r} both differ from the rule's. If it keeps a scaled or "
            "bias-corrected moment on purpose, wrap it with state=False."
        )
    counts, own_count = _counts(kept_early["w0"], kept["w0"], half, len(request["steps"]))
    form = StateForm(keys, frozenset(negated), counts, own_count)
    states = {path: fields | {"step": half} for path, fields in form.read(early).items()}
    rest = request | {"parameters": midway, "state": states, "steps": request["steps"][half:]}
    if _resumes(start, form, rest, end):
        return StateAccess(form, True, remark)
    remark = "Its state is not set, since its steps depend on more than moments and a count."
    return StateAccess(form, False, remark)


def _kept(run: StatefulRun) -> Kept:
    return {
        path: {key: run.as_array(value) for key, value in run.kept(path).items()}
        for path in run.request["parameters"]
    }


def _alike(theirs: Array, ours: Array, share: float = ALIKE) -> bool:
    if theirs.size != ours.size:
        return False
    error = theirs.astype(np.float64).ravel() - ours.ravel()
    return bool(np.linalg.norm(error) <= share * np.linalg.norm(ours))


def _keys(
    rule: str, moments: dict[str, tuple[str, Array]], kept: Kept, declared: Mapping[str, str]
) -> dict[str, str]:
    """For each moment: the declared key, else one that holds its values, else a usual name."""
    keys = dict(declared)
    for name in declared.keys() & moments.keys():
        keys[name] = choose(f"key in the state of {rule}", keys[name], kept[moments[name][0]])
    for by_value in (True, False):
        for name, (path, moment) in moments.items():
            own, usual = kept[path], [name, *USUAL_KEYS.get(name, "").split()]
            # One number may be like any other by chance, so only its name tells its key.
            for key in [*usual, *own] if by_value and moment.size > 1 else usual:
                free = key in own and key not in keys.values() and own[key].size == moment.size
                if free and (not by_value or _alike(own[key], moment)):
                    keys.setdefault(name, key)
    return keys


def _counts(
    early: dict[str, Array], late: dict[str, Array], first: int, last: int
) -> tuple[tuple[str, ...], str | None]:
    """The numbers that grow by one with each step, and the one that is the parameter's own."""
    single = [key for key, value in late.items() if key in early and value.size == 1]
    counts = tuple(key for key in single if late[key].item() - early[key].item() == last - first)
    own = [key for key in counts if "." not in key and late[key].item() == last]
    return counts, own[0] if own else None


def _resumes(start: Start, form: StateForm, request: Request, end: dict[str, Array]) -> bool:
    """Whether a new optimizer that is given the state goes on as the old one did."""
    try:
        form.write(run := start(request))
        reached = run.finish()["parameters"]
    except Exception:
        return False
    starts = request["parameters"].items()
    return all(_alike(reached[path] - x, end[path] - x, ALIKE**2) for path, x in starts)
