"""Between the plain data of a request and the reference's objects."""

from dataclasses import replace
from typing import Any

import refopt
from conformance.protocol.case import Request
from refopt.configuration import Configuration
from refopt.registry import rule_named

# Settings that are younger than protocol 1, each with the rules that it is new to. An adapter need
# not know them, so it is sent one only in a case that changes it, and such a case only if it
# declares the setting by name.
LATER_SETTINGS = {
    "ns_coefficients": {"Muon"},
    **{name: {"Muon", "NorMuon"} for name in ("polar_express", "ns_dtype", "batch_axes")},
    "plain_decay": {"RiemannianSGD", "RiemannianAdam", "RiemannianAdagrad"},
    "eps_as_floor": {"Adam", "AdamW", "RMSprop"},
    "bias_correction": {"RMSprop"},
    "initial_accumulator_value": {"RMSprop"},
}
# Later settings of every rule. A request asks for `maximize` with a key of its own.
ADD_ONS = frozenset({"maximize", "cautious", "cautious_decay", "lookahead", "ema"})
# Likewise for later features: of a request, of manifolds and their maps, and of rotary encoding.
LATER_FEATURES = frozenset(
    {"groups", "maximize", "empty-tensor", "layout", "reused-gradients", "mixed-dtypes"}
    | {"changed-settings", "edited-parameters", "replaced-storage", "rollback", "huge-lists"}
    | {"unscaled", "evaluation", "cautious-rescaled"}
    | {"Grassmann", "Product", "LearnedCurvature"}
    | {"wide", "any-scale", "far-pairs", "tie-break", "huge-gradient"}
    | {"exp0", "log0", "mobius_add", "mobius_matvec", "to_lorentz", "to_ball"}
    | {"centroid", "hyperplane_distance", "pairwise_distance"}
    | {"side", "positions", "longrope", "dynamic", "proportional", "mrope"}
)
# The subject "*" stands for no other rule, unless it has the feature "every-rule".
FIRST_RULES = frozenset(
    {"SGD", "Adam", "AdamW", "Adamax", "Adagrad", "AdaDelta", "RMSprop", "Lion", "Adafactor"}
    | {"Muon", "RiemannianSGD", "RiemannianAdam", "RiemannianAdagrad", "Twiddle"}
)
EVERYTHING = {"*", "every-rule", *LATER_SETTINGS, *ADD_ONS, *LATER_FEATURES}


def later_settings(subject: str) -> frozenset[str]:
    """The `LATER_SETTINGS` of one rule, and the `ADD_ONS`."""
    return ADD_ONS | {name for name, rules in LATER_SETTINGS.items() if subject in rules}


def settings_of(configuration: Configuration) -> dict[str, Any]:
    """Every field as plain data, except later settings that are at their defaults."""
    later = later_settings(type(configuration).__name__)
    left_out = {"type", "dialect"} | (later - configuration.non_defaults().keys())
    fields = refopt.into_item(configuration)
    if fields.get("batch_axes") == 0:  # a request has no modules, so that is its default
        left_out.add("batch_axes")
    return {name: value for name, value in fields.items() if name not in left_out}


def rule_of(request: Request) -> refopt.Rule[Any]:
    """The rule that a request for steps names."""
    return rule_named(request["rule"])(**refopt.from_item(request["settings"]))


def optimizer_of(request: Request) -> refopt.Optimizer:
    """The reference's optimizer for a request."""
    groups = tuple(
        refopt.Group(group["parameters"], lr_scale=group["lr_scale"], **group["settings"])
        for group in request.get("groups", ())
    )
    clipping = refopt.Clipping(**request["clipping"] or {})
    rule = replace(rule_of(request), maximize=True) if request.get("maximize") else rule_of(request)
    return refopt.Optimizer(rule, groups=groups, clipping=clipping)


def with_settings(request: Request, settings: dict[str, Any]) -> Request:
    """The request as it is once a step has changed these settings."""
    return request | {"settings": request["settings"] | settings}


def given_settings(request: Request) -> dict[str, Any]:
    """The settings that the case chose. The others are the dialect's defaults."""
    settings = rule_of(request).settings()
    return {name: settings[name] for name in request["given"]}


def state_of(request: Request) -> refopt.OptimizerState:
    """The recorded state that a request starts from, or an empty one."""
    kind = type(rule_of(request).blank_state((2, 2)))
    states = {path: kind(**fields) for path, fields in (request["state"] or {}).items()}
    return refopt.OptimizerState(max((s.step for s in states.values()), default=0), states)


def reply_of(state: refopt.OptimizerState) -> dict[str, Any]:
    """The parts of a reply that come from an optimizer's state."""
    states = {
        path: {"step": own.step}
        | {name: getattr(m, "__dict__", None) or m for name, m in own.arrays().items()}
        for path, own in state.parameters.items()
    }
    return {"state": states, "grad_norm": state.grad_norm}


def gradients_of(step: dict[str, Any], convert: Any) -> dict[str, Any]:
    """One step's gradients, with each array converted."""
    return {
        path: refopt.RowGradient(convert(g["indices"]), convert(g["values"]))
        if isinstance(g, dict)
        else convert(g)
        for path, g in step["gradients"].items()
    }


def in_dialect(request: Request, dialect: str) -> Request:
    """The same inputs, for a library's switches and defaults. Without that dialect, unchanged."""
    if request["kind"] == "call":
        if "manifold" not in request["settings"]:
            return request
        manifold = refopt.from_item(request["settings"]["manifold"]).in_dialect(dialect)
        return request | {
            "settings": request["settings"] | {"manifold": refopt.into_item(manifold)}
        }
    kind = rule_named(request["rule"])
    if dialect not in kind.DIALECTS:
        return request
    request = request | {"settings": settings_of(kind.like(dialect, **given_settings(request)))}
    if request["clipping"]:
        clipping = refopt.Clipping(**request["clipping"]).in_dialect(dialect)
        request |= {"clipping": settings_of(clipping)}
    return request


def with_switches(request: Request, switches: dict[str, Any]) -> Request:
    """The same inputs, with these fields of the rule changed."""
    return request | {"settings": settings_of(replace(rule_of(request), **switches))}
