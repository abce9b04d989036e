"""What is true of a tensor and of its case, in the words that a diagnosis uses."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformance.checking.regions import BLOCKS
from conformance.checking.tensors import shapes_of, steps_before
from conformance.protocol.case import Case
from refopt.trees import flatten

RELOAD = "the state is saved and loaded"
GROUPS = "there are parameter groups"
MAXIMIZE = "maximize is on"
REUSE = "the gradient buffers are reused"
POSITION = "the tensor's position, counted from 0,"
VIEW = "an array is a view with another memory layout"

# What a condition costs, in right cases that it must rule out to be worth stating. The first kind
# is a plain fact. A bound is fitted to the failures, and some traits coincide easily.
PLAIN, BOUND, OBSCURE = 0.3, 0.45, 1.5
# Faults begin at some count of these and go on from there, so an upper bound is chance.
COUNTS = ("the last step's", "the number of steps", "the number of tensors", "the largest")
# And the reverse.
FLOORS = ("the smallest",)


@dataclass
class Traits:
    """What is true of a tensor and its case.

    Attributes:
        facts: Clauses, each with its cost.
        numbers: By the words that name each, its value and the cost of a lower bound on it.
    """

    facts: dict[str, float] = field(default_factory=dict)
    numbers: dict[str, tuple[float, float]] = field(default_factory=dict)

    def note(self, cost: float, clauses: dict[str, Any]) -> None:
        self.facts |= {clause: cost for clause, is_true in clauses.items() if is_true}


def _case_traits(case: Case) -> Traits:
    request, traits = case.request, Traits()
    settings = flatten(request["settings"]) | flatten({"clipping": request.get("clipping")})
    if request["kind"] == "steps":
        _note_steps(traits, case)
        settings.pop("learning_rate", None)
    else:
        traits.note(PLAIN, {f"the function is {request['function']}": True})
    for path, value in settings.items():
        name = "".join(f"[{p}]" if p.isdigit() else f".{p}" for p in path.split("."))[1:]
        if isinstance(value, bool):
            traits.note(PLAIN if value else OBSCURE, {f"{name} is {'on' if value else 'off'}": 1})
        elif isinstance(value, str):
            traits.note(PLAIN, {f"{name} is {value}": True})
        elif isinstance(value, int | float):
            traits.note(PLAIN, {f"{name} is not 0": value})
            traits.note(BOUND, {f"{name} is 0": not value})
            traits.numbers[name] = (value, BOUND + 0.1)
    traits.note(OBSCURE, {f"the case needs {n}": n not in request["settings"] for n in case.needs})
    return traits


def _note_steps(traits: Traits, case: Case) -> None:
    request, steps = case.request, case.request["steps"]
    rates = [step["learning_rate"] for step in steps]
    layouts = dict(request.get("layout", {}))
    layouts |= {request["transposed"]: "transposed"} if request["transposed"] else {}
    gradients = [g for step in steps for g in step["gradients"].values()]
    dense = [abs(g.astype(float)) for g in gradients if not isinstance(g, dict) and g.size]
    facts = {
        RELOAD: any(step["reload"] for step in steps),
        "a hyperparameter changes between steps": any("settings" in step for step in steps),
        "the caller edits a parameter between steps": any("parameters" in step for step in steps),
        "the running optimizer loads an earlier state": any("checkpoint" in step for step in steps),
        "a parameter gets new memory between steps": request.get("replaces_storage"),
        GROUPS: request.get("groups"),
        MAXIMIZE: request.get("maximize"),
        REUSE: request.get("reuses_gradients"),
        **{f"the {role} are {layout} views": True for role, layout in layouts.items()},
        **{f"an array is a {layout} view": True for layout in layouts.values()},
        **{f"the {role} are views with another memory layout": True for role in layouts},
        "parameters and gradients have different memory layouts": (
            layouts.get("parameters") != layouts.get("gradients")
        ),
        "an array is not contiguous": set(layouts.values()) - {"offset"},
        VIEW: layouts,
        "the gradients are clipped": request["clipping"],
        "the gradient is row-sparse": any(isinstance(g, dict) for g in gradients),
        "the learning rate changes between steps": len(set(rates)) > 1,
        "a step lacks some tensor's gradient": (
            len(gradients) < len(steps) * len(request["parameters"])
        ),
        "a gradient is all zeros": any(not g.any() for g in dense),
        "a gradient has zeros": any(not g.all() for g in dense),
        "the tensors have several dtypes": len({x.dtype for x in request["parameters"].values()})
        > 1,
        "the run starts from a given state": request["state"],
    }
    traits.note(PLAIN, facts)
    traits.note(
        BOUND, {"the run starts afresh": not request["state"], "a step's rate is 0": 0 in rates}
    )
    traits.numbers |= {
        "the last step's number": (steps_before(case) + len(steps), BOUND),
        "the number of steps in the run": (len(steps), BOUND + 0.05),
        "the highest learning rate": (max(rates), BOUND + 0.1),
        "the number of tensors": (len(shapes_of(case)), BOUND + 0.05),
    }
    if sizes := [g[g > 0] for g in dense if (g > 0).any()]:
        for which, pick in (("smallest", np.min), ("largest", np.max)):
            size = float(f"{pick([pick(own) for own in sizes]):.2g}")
            traits.numbers[f"the {which} magnitude of a gradient"] = (size, BOUND + 0.3)


def traits_in(case: Case) -> Iterator[Traits]:
    """For each tensor of the case in turn, empty ones included."""
    shared, shapes = _case_traits(case), shapes_of(case)
    request, earlier = case.request, list[tuple[int, ...]]()
    grouped = {name for group in request.get("groups", ()) for name in group["parameters"]}
    alike, last = Counter(shapes.values()), next(reversed(shapes.values()))
    places: dict[str, int] = {}  # of the latest tensor of each unusual kind
    for position, (name, shape) in enumerate(shapes.items()):
        traits, size = Traits(dict(shared.facts), dict(shared.numbers)), math.prod(shape)
        source = case.tensors[position][0] if case.tensors else name
        dtype = request["parameters"][source].dtype.name if "steps" in request else case.dtype
        is_idle = any(source not in step["gradients"] for step in request.get("steps", ()))
        plain = {
            f"the dtype is {dtype}": True,
            "the dtype has 16 bits": "16" in dtype,
            "the tensor is in a group other than the first": name in grouped,
            "the tensor has no gradient in some step": is_idle,
            "another tensor has the same shape": alike[shape] > 1,
            "the step's last tensor is empty": not math.prod(last),
            "the tensor is a scalar": not shape,
            "the tensor is empty": not size,
            **{f"the tensor comes after {kind}": True for kind in places},
            **{f"the tensor directly follows {k}": at == position - 1 for k, at in places.items()},
        }
        traits.note(PLAIN, plain)
        rarer = {
            "the tensor is the last of several": 0 < position == len(shapes) - 1,
            "the tensor is the first of several": 0 == position < len(shapes) - 1,
            "an earlier tensor has the same shape": shape in earlier,
        }
        traits.note(BOUND, rarer)
        traits.numbers |= {
            "the tensor's size": (size, BOUND - 0.05),
            POSITION: (position, BOUND),
            "the tensor's rank": (len(shape), BOUND),
        }
        _note_shape(traits, shape)
        yield traits
        earlier.append(shape)
        kinds = {"an empty one": not size, "a scalar": not shape, "one with no gradient": is_idle}
        places |= {kind: position for kind, is_one in kinds.items() if is_one}


def _note_shape(traits: Traits, shape: tuple[int, ...]) -> None:
    lengths = {"the tensor's size": math.prod(shape)}
    if len(shape) > 1:
        rows, columns = shape[0], math.prod(shape[1:])
        sides = {"the number of rows": rows, "the number of columns": columns}
        lengths |= sides
        sides |= {"the shorter side": min(rows, columns), "the longer side": max(rows, columns)}
        traits.numbers |= {words: (length, BOUND + 0.05) for words, length in sides.items()}
        forms = {
            "the matrix has more rows than columns": rows > columns,
            "the matrix has more columns than rows": rows < columns,
            "the matrix is square": rows == columns,
        }
        traits.note(BOUND, forms)
    for words, length in lengths.items():
        for block in itertools.takewhile(length.__ge__, BLOCKS):
            verb = "is not" if length % block else "is"
            traits.facts[f"{words} {verb} a multiple of {block:,}"] = OBSCURE


def pooled(tensors: list[Traits]) -> Traits:
    """What is true of any of the tensors, and the largest of each number."""
    pool = Traits()
    for traits in tensors:
        for clause, cost in traits.facts.items():
            if not clause.startswith(("the tensor comes", "the tensor directly")):
                pool.facts[clause.replace("the tensor", "some tensor")] = cost
        for words in [words for words in traits.numbers if words != POSITION]:
            entry, largest = traits.numbers[words], words.replace("the tensor's", "the largest")
            pool.numbers[largest] = max(entry, pool.numbers.get(largest, entry))
    return pool
