"""A rule to and from one of the `param_groups` of a PyTorch optimizer."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from refopt.records.items import RecordError
from refopt.rule import Rule
from refopt.rules.adamw import AdamW
from refopt.rules.radam import RAdam

# PyTorch's names for ours, where the two differ.
TORCH_MOMENTS = {"velocity": "momentum_buffer"}
TORCH_SETTINGS = {
    "learning_rate": "lr",
    "decoupled_decay": "decoupled_weight_decay",
    "decay_rate": "beta2_decay",
    "clip_threshold": "d",
}
# Muon's scale has other values there too.
KEYS = TORCH_SETTINGS | {"scale": "adjust_lr_fn"}
RATE_RULES = {"rows": "original", "adamw": "match_rms_adamw"}

# What each of its classes lets one set, besides the rate, the weight decay and `maximize`.
ADJUSTABLE = {
    "SGD": ("momentum", "dampening", "nesterov"),
    "RMSprop": ("alpha", "eps", "momentum", "centered"),
    "Adam": ("betas", "eps", "amsgrad", "decoupled_decay"),
    "AdamW": ("betas", "eps", "amsgrad"),
    "Adamax": ("betas", "eps"),
    "NAdam": ("betas", "eps", "momentum_decay", "decoupled_decay"),
    "RAdam": ("betas", "eps", "decoupled_decay"),
    "Rprop": ("etas", "step_sizes"),
    "ASGD": ("lambd", "alpha", "t0"),
    "Adagrad": ("eps", "lr_decay", "initial_accumulator_value"),
    "AdaDelta": ("rho", "eps"),
    "Adafactor": ("eps", "decay_rate", "clip_threshold"),
    "Muon": ("momentum", "nesterov", "ns_steps", "ns_coefficients", "eps", "scale"),
}
LACKING = {"Rprop": "weight_decay", "Muon": "maximize"}
# Keys that no step's mathematics depends on: labels, choices of kernel, and schedulers' notes.
PASSED_OVER = {"params", "param_names", "name", "foreach", "fused", "capturable", "differentiable"}
PASSED_OVER |= {"initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"}
# Our settings that are no mathematics either.
STORAGE = {"state_dtype", "rounding", "dialect"}
# Nor are these there: its Muon takes only matrices, and always iterates in bfloat16.
STORAGE |= {"batch_axes", "ns_dtype"}
# Switches that do nothing while another setting is off.
DEPENDS_ON = {
    "decoupled_decay": "weight_decay",
    "decay_scale": "weight_decay",
    "rms_after_decay": "weight_decay",
    "max_after_correction": "amsgrad",
    "damp_first_step": "dampening",
    "damp_lookahead": "dampening",
    "lr_in_buffer": "momentum",
}
MACHINE_EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def rule_of(kind: type[Rule[Any]], group: Mapping[str, Any], dtypes: Collection[str]) -> Rule[Any]:
    """The rule that a group runs. `dtypes` are those of the optimizer's moments."""
    names = {KEYS.get(name, name): name for name in _adjustable(kind)}
    # Older versions lack these. But without moments, only the second tells RAdam from Adamax.
    later = {"maximize"} if kind is RAdam and not dtypes else {"maximize", "decoupled_weight_decay"}
    if missing := sorted(names.keys() - group.keys() - later):
        raise RecordError(f"this is not the state of {kind.__name__}: it has no {missing[0]!r}")
    _check_other_keys(kind, {key: group[key] for key in group.keys() - names.keys()})
    settings = {name: _plain(group[key]) for key, name in names.items() if key in group}
    if "scale" in settings:
        settings["scale"] = _scale_of(settings["scale"])
    if isinstance(eps := settings.get("eps"), tuple) and eps[:1] == (None,):
        settings["eps"] = (_machine_eps(dtypes), *eps[1:])
    try:
        return replace(kind.like("torch", **settings), dialect=None)
    except (TypeError, ValueError) as error:
        raise RecordError(f"a parameter group has no counterpart: {error}") from None


def group_of(kind: type[Rule[Any]], rule: Rule[Any]) -> dict[str, Any]:
    """The settings with which PyTorch's class for `kind` runs this rule."""
    names, ours = _adjustable(kind), rule.settings()
    for name, fixed in kind.like("torch").settings().items():
        matters = name not in STORAGE and (name not in DEPENDS_ON or ours[DEPENDS_ON[name]])
        is_fixed = name not in names or ours[name] is None
        if is_fixed and matters and ours[name] != fixed:
            raise RecordError(f"PyTorch's {kind.__name__} cannot run {name}={ours[name]!r}")
    if "scale" in names:
        if ours["scale"] not in RATE_RULES:
            raise RecordError(f"PyTorch's {kind.__name__} cannot run scale={ours['scale']!r}")
        ours["scale"] = RATE_RULES[ours["scale"]]
    return {KEYS.get(name, name): ours[name] for name in names} | {"foreach": None}


def _adjustable(kind: Any) -> tuple[str, ...]:
    name = getattr(kind, "__name__", None)
    if name not in ADJUSTABLE or Rule.TYPES[name] is not kind:
        known = ", ".join(f"refopt.{name}" for name in ADJUSTABLE)
        raise RecordError(f"{kind!r:.80} is none of the rules that PyTorch has: {known}")
    common = ("learning_rate", "weight_decay", "maximize")
    return (*(own for own in common if own != LACKING.get(name)), *ADJUSTABLE[name])


def _check_other_keys(kind: type[Rule[Any]], others: Mapping[str, Any]) -> None:
    fixed = {KEYS.get(k, k): v for k, v in kind.like("torch").settings().items()}
    if "dialect" not in others:  # version 0.1.0 exported every setting, and PyTorch keeps them
        fixed = {"decoupled_weight_decay": True} if kind is AdamW else {}
    fixed["maximize"] = False  # earlier versions exported it for Muon too
    for key in sorted(others.keys() - PASSED_OVER - STORAGE):
        if key not in fixed:
            raise RecordError(
                f"{kind.__name__} has no setting {key!r}. Either this is the state of another "
                "optimizer, or the key is your own and you can delete it from the param_groups"
            )
        if _plain(others[key]) != fixed[key]:
            raise RecordError(
                f"this is not the state of {kind.__name__}: it has {key}={others[key]!r}"
            )


def _plain(value: Any) -> Any:
    """Python's numbers in place of tensors that hold one."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if hasattr(value, "reshape"):
        numbers = value.reshape(-1).tolist()
        return numbers[0] if len(numbers) == 1 else tuple(numbers)
    return value


def _scale_of(rate_rule: str | None) -> str:
    scales = {None: "rows"} | {theirs: ours for ours, theirs in RATE_RULES.items()}
    if rate_rule not in scales:
        raise RecordError(f"adjust_lr_fn={rate_rule!r} has no counterpart")
    return scales[rate_rule]


def _machine_eps(dtypes: Collection[str]) -> float:
    """What Adafactor's eps of None stands for."""
    if len(dtypes) > 1:
        raise RecordError(
            f"eps[0]=None depends on the dtype, and the moments have {sorted(dtypes)}: "
            "put a number in its place"
        )
    return MACHINE_EPS[next(iter(dtypes), "float32")]
