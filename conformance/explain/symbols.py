"""Where the value of each symbol in a rule's equations is found in a trace of its step."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

import refopt
from conformance.explain.tables import Rows
from conformance.explain.tracing import Trace, traced_step
from refopt.arrays import Array
from refopt.rules.adafactor import rms

# A reader that raises LookupError or returns None has no row, as v_max has none without amsgrad.
# One that returns a list has a row for each element, whose number replaces the {} in the label.
Reader = Callable[[Trace], Any]


@dataclass(frozen=True)
class Symbols:
    """The rows of one rule by label, and a note on whatever its equations do not define."""

    readers: dict[str, Reader]
    note: str = ""
    parameter: str = "x"
    gradient: str = "g"


def _last(name: str) -> Reader:
    return lambda trace: trace[name]


def _named(names: str) -> dict[str, Reader]:
    """Symbols that are the last values of the variables of the same names."""
    return {name: _last(name) for name in names.split()}


def _first(name: str) -> Reader:
    return lambda trace: trace.history[name][0]


def _updated(name: str) -> Reader:
    """The value that replaces the one from the state."""
    return lambda trace: trace.history[name][1]


def _reassigned(name: str) -> Reader:
    return lambda trace: trace.history[name][1:][-1]


def _if_assigned(name: str, reader: Reader) -> Reader:
    return lambda trace: reader(trace) if name in trace.history else None


def _corrections(*numbers: int) -> dict[str, Reader]:
    """The bias corrections of a rule that divides by them without naming them."""

    def correction(beta: str) -> Reader:
        return lambda trace: 1 - trace[beta] ** trace["t"]

    return {f"c{number}": correction(f"beta{number}") for number in numbers}


def _singular_values(matrix: Array) -> Array:
    if not np.isfinite(matrix).all():
        return np.full(min(matrix.shape[-2:]), np.nan)
    return np.linalg.svd(matrix, compute_uv=False).ravel()


def _decayed(index: int, name: str) -> Reader:
    """The parameter or the gradient after weight decay, if the decay was applied to it."""

    def reader(trace: Trace) -> Array | None:
        result = trace["decay.return"][index]
        return None if result is trace[f"decay.{name}"] else result

    return reader


_BEFORE_THE_RULE: dict[str, Reader] = {
    "{g}, negated": lambda trace: trace["downhill.return"] if trace.rule.maximize else None,
    "{x}, decayed": _decayed(0, "x"),
    "{g}, decayed": _decayed(1, "g"),
}
_AFTER_THE_RULE: dict[str, Reader] = {
    "mask": _last("cautious_step.mask"),
    "slow_weights": _last("step_with_add_ons.slow"),
    "ema": _last("step_with_add_ons.ema"),
}
_ORTHOGONALIZATION: dict[str, Reader] = {
    **_named("m d"),
    "σ(d)": _if_assigned("o", lambda trace: _singular_values(trace["d"])),
    "σ(o), round {}": lambda trace: [_singular_values(o) for o in trace.history["orthogonalize.o"]],
    **_named("o"),
}
_ON_SINGULAR_VALUES = (
    "σ(d) and σ(o) are the singular values of d and o. In round 0, o is d divided by its Frobenius "
    "norm. Each later round is one Newton–Schulz iteration, and the last gives the o of the step."
)

SYMBOLS: dict[type, Symbols] = {
    refopt.SGD: Symbols(_named("b d"), "Without momentum, b and d both equal g and have no rows."),
    refopt.RMSprop: Symbols(_named("s a w") | {"d": _first("d")} | _named("b")),
    refopt.Adagrad: Symbols(_named("lr s d")),
    refopt.AdaDelta: Symbols(_named("v d u")),
    refopt.Adam: Symbols(_named("lr m v c1 c2 m_hat v_max v_hat")),
    refopt.Adamax: Symbols(_named("m c1 u")),
    refopt.Lion: Symbols(_named("d m")),
    refopt.NAdam: Symbols(
        {"mu(t)": _last("mu"), "mu(t + 1)": _last("mu_next")} | _named("p m v m_hat v_hat")
    ),
    refopt.RAdam: Symbols(_named("m m_hat v c2 rho_inf rho r")),
    refopt.Rprop: Symbols(
        {
            "prev": lambda trace: trace["state"].prev,
            **_named("s"),
            "sign(g)": lambda trace: np.sign(trace["g"]),
        }
    ),
    refopt.ASGD: Symbols(
        {
            "eta": _first("eta"),
            "mu": lambda trace: trace["state"].mu,
            **_named("ax"),
            "new eta": _last("eta"),
            "new mu": _last("mu"),
        }
    ),
    refopt.LARS: Symbols(_named("d") | {"‖x‖": _last("size")} | _named("length trust b")),
    refopt.LAMB: Symbols(
        _named("m m_hat v v_hat u")
        | {"‖x‖": _last("trust_ratio.size"), "‖u‖": _last("trust_ratio.length")}
        | _named("trust")
    ),
    refopt.AdaBelief: Symbols(
        _named("m") | {"g − m": _last("surprise")} | _named("s") | _corrections(1, 2)
    ),
    refopt.Adan: Symbols(_named("change m v n") | _corrections(1, 2, 3) | _named("u")),
    refopt.AdEMAMix: Symbols(_named("alpha beta3 m v") | _corrections(1, 2) | _named("m_slow")),
    refopt.Adafactor: Symbols(
        {
            **_named("beta2"),
            "r": _last("second_moment.r"),
            "c": _last("second_moment.c"),
            **_named("v"),
            "u": _first("u"),
            "rms(u)": lambda trace: rms(trace.history["u"][0]),
            "u, clipped": _last("u"),
            "rms(x)": _last("size"),
            **_named("alpha m"),
        },
        "With beta_1, m is a moving average of alpha · u, and takes its place in the last line.",
    ),
    refopt.Muon: Symbols(_named("w") | _ORTHOGONALIZATION | _named("k"), _ON_SINGULAR_VALUES),
    refopt.NorMuon: Symbols(
        _ORTHOGONALIZATION
        | {"v": _last("v"), "u": _first("u"), "n": lambda trace: np.squeeze(trace["n"])}
        | {"u, rescaled": _last("u")}
        | _named("k"),
        f"As in Muon, o is made from the direction d. {_ON_SINGULAR_VALUES}",
    ),
    refopt.ScheduleFreeAdamW: Symbols(
        {
            **_named("lr lr_max"),
            "weight": lambda trace: (
                trace["t"] ** trace.rule.settings()["r"]
                * trace["lr_max"] ** trace.rule.settings()["weight_lr_power"]
            ),
            **_named("n c v"),
            **_corrections(2),
            **_named("u z"),
            "x, the average": lambda trace: trace.rule.point_to_evaluate(*trace["return"]),
        },
        parameter="y",
    ),
    refopt.Prodigy: Symbols(
        {
            **_named("d w s"),
            "r": _last("combine.r"),
            "d_max": _last("combine.d_max"),
            **_named("next_d m v"),
        }
    ),
    refopt.Shampoo: Symbols(
        {
            **_named("m v c1 c2"),
            "L": _last("left"),
            "R": _last("right"),
            "P_L": lambda trace: trace["state"].left_root,
            "P_R": lambda trace: trace["state"].right_root,
            "d": _first("d"),
            **_named("a"),
            "d · ‖a‖ / ‖d‖": _reassigned("d"),
        }
    ),
    refopt.SOAP: Symbols(
        {
            "Q_L": _first("q_left"),
            "Q_R": _first("q_right"),
            **_named("h"),
            "m": _if_assigned("h", _updated("m")),
            "v": _if_assigned("h", _updated("v")),
            **_named("c1 c2 n beta"),
            "L": _last("left"),
            "R": _last("right"),
            "new Q_L": _reassigned("q_left"),
            "new Q_R": _reassigned("q_right"),
        }
    ),
    refopt.RiemannianSGD: Symbols(
        {
            **_named("r"),
            "b": _updated("b"),
            **_named("d y"),
            "b, transported": _last("b"),
        }
    ),
    refopt.RiemannianAdagrad: Symbols(_named("lr r s")),
    refopt.RiemannianAdam: Symbols(
        {
            **_named("lr r"),
            "m": _updated("m"),
            **_named("v c1 c2 v_max w u y"),
            "m, transported": _last("m"),
        }
    ),
    refopt.Twiddle: Symbols(
        {
            "u": lambda trace: np.stack([trace["u_re"], trace["u_im"]], -1).reshape(
                trace["x"].shape
            ),
            **_named("a m v"),
            **{label: _if_assigned("m", c) for label, c in _corrections(1, 2).items()},
            **_named("d"),
        },
        "The complex numbers w, G and u are shown as pairs: the real part, then the imaginary one.",
        parameter="w",
        gradient="G",
    ),
}


def symbols_of(kind: type[refopt.Rule[Any]]) -> Symbols | None:
    """Those of the class that wrote this rule's `step`, or None if a user did."""
    return SYMBOLS.get(next(base for base in inspect.getmro(kind) if "step" in vars(base)))


def worked_steps(rule: refopt.Rule[Any], x: Array, gradients: Iterable[Array]) -> list[Rows]:
    """For each gradient in turn, the values of the symbols in the step that the rule takes."""
    state, steps = rule.init(x), []
    for g in gradients:
        with np.errstate(all="ignore"):
            new_x, state, trace = traced_step(rule, x, g, state)
            steps.append(_rows(trace, x, g, new_x))
        x = new_x
    return steps


def _rows(trace: Trace, x: Array, g: Array, new_x: Array) -> Rows:
    symbols = symbols_of(type(trace.rule)) or _variables_of_step(trace)
    name = symbols.parameter
    before = {
        label.format(x=name, g=symbols.gradient): reader
        for label, reader in _BEFORE_THE_RULE.items()
    }
    values: dict[str, Any] = {name: x, symbols.gradient: g}
    for label, reader in (before | symbols.readers | _AFTER_THE_RULE).items():
        with contextlib.suppress(LookupError):
            value = reader(trace)
            if isinstance(value, list):
                values |= {label.format(number): one for number, one in enumerate(value)}
            elif value is not None:
                values[label] = value
    values |= {f"new {name}": new_x, f"change in {name}": new_x - x}
    return {label: np.asarray(value) for label, value in values.items()}


def _variables_of_step(trace: Trace) -> Symbols:
    """For a user's rule, the last value of each number or array that its `step` assigned."""
    readers = {
        name: _last(name)
        for name in trace.history
        if "." not in name and not isinstance(trace[name], tuple | refopt.State)
    }
    code = inspect.unwrap(type(trace.rule).step).__code__
    parameter, gradient = code.co_varnames[1:3]
    for name in (parameter, gradient, "x", "g"):
        readers.pop(name, None)
    return Symbols({"g, changed": _reassigned(gradient)} | readers)
