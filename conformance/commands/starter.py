"""Makes the text of an exercise from a rule's docstrings and from its cases."""

import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jinja2

from conformance.explain.tracing import equations, idea
from conformance.protocol.case import Case
from conformance.protocol.requests import rule_of
from conformance.suite.recipes import slug
from conformance.targets.arguments import NOT_PASSED
from refopt.arrays import Shape
from refopt.manifolds import Manifold
from refopt.registry import rules, state_type
from refopt.rule import Rule
from refopt.rules.weight_decay import decay
from refopt.tree_values import has_tree_values

WIDTH = 100
MATRIX, VECTOR, STACK = (4, 6), (6,), (2, 4, 6)
CONVENTION = {
    "x": "The parameter, a NumPy array. It can have any shape that the rule allows.",
    "g": "The gradient of the loss with respect to x, an array of the same shape.",
    "state": "A dict that lasts from one step to the next. The next section says what it holds.",
    "t": "The number of this step. It is 1 in the first step, and it is counted for you.",
    "lr": "The learning rate, which the equations may also call learning_rate.",
}


def starter(kind: type[Rule[Any]], golden: Sequence[Case], command: str) -> str:
    """A Python file that explains the rule, and has a function for it without a body."""
    cases = [case for case in golden if case.subject == kind.__name__]
    counts = Counter(name for case in cases for name in case.request["given"])
    defaults = {k: v for k, v in kind().settings().items() if k not in NOT_PASSED}
    del defaults["learning_rate"]
    # With the settings that most cases choose, a function can take most of the plain cases.
    taken = [name for name in defaults if 2 * counts[name] > len(cases)]
    usual = next(rule_of(c.request) for c in cases if {*c.request["given"]} >= {*taken})
    usual = kind(**{name: getattr(usual, name) for name in taken})
    meanings, texts = _meanings(kind), _equations(usual)
    mentioned = {"weight_decay", *_words(" ".join(texts.values()))}
    fixed = {
        f"{name} = {value!r}": meanings[name]
        for name, value in defaults.items()
        if name not in taken and (value or name in mentioned)
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("conformance.commands", "."),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["prose"] = _prose
    return environment.get_template("starter.py.jinja").render(
        rule=kind.__name__,
        function=slug(kind.__name__).replace("-", "_"),
        command=command.replace("\\", "\\\\").replace('"', '\\"'),
        idea="\n\n".join(idea(kind)),
        summary=_summary(usual),
        equations=texts,
        arguments=CONVENTION | {n: _argument(defaults[n], meanings[n], n) for n in taken},
        state=f"{inspect.getdoc(state_type(kind))} {inspect.getdoc(kind.init)}",
        states=_states(usual),
        fixed=fixed,
        entry=_entry,
    )


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _summary(rule: Rule[Any]) -> str:
    """What the class says before its arguments, such as how it treats vectors."""
    text = re.split(r"\nArgs:|\n>>>", inspect.getdoc(type(rule)) or "")[0].strip()
    alone = "\n\nThe function is graded on one parameter at a time, so a sum is over x alone."
    return text + alone * has_tree_values(rule)


def _meanings(kind: type[Rule[Any]]) -> dict[str, str]:
    """What the sections "Args:" of the class and of its bases say of each setting."""
    meanings = {}
    for owner in reversed(kind.__mro__):
        section = inspect.cleandoc(owner.__doc__ or "").partition("Args:\n")[2]
        for name, text in re.findall(r"(?m)^    (\w+): (.*(?:\n {8}.*)*)", section):
            meanings[name] = " ".join(text.split())
    return meanings


def _argument(default: Any, meaning: str, name: str) -> str:
    if isinstance(default, Manifold):
        return "The surface on which x lies. The equations above call its methods."
    parts = ""
    if name == "betas":
        parts = f" It is the tuple ({', '.join(f'beta{i + 1}' for i in range(len(default)))})."
    return f"{meaning}{parts} Its default is {default!r}, but the cases try other values."


def _equations(rule: Rule[Any]) -> dict[str, str]:
    """Under a title each: the rule's equations, and the definitions of what they refer to."""
    kinds = [kind for kind in type(rule).__mro__ if kind in rules().values()]
    texts = {kind.__name__: equations(kind) for kind in reversed(kinds) if "step" in vars(kind)}
    if re.search(r"after .*weight decay", " ".join(texts.values())):
        form = "decoupled" if getattr(rule, "decoupled_decay", True) else "coupled"
        line = re.findall(rf"(?m)^\s*{form}.*?:\s+(.*?)(?:  .*)?$", decay.__doc__ or "")[0]
        texts["Weight decay, which comes first"] = line.replace("strength", "weight_decay")
    words, called = _words(" ".join(texts.values())), inspect.unwrap(type(rule).step).__code__
    for name, method in inspect.getmembers(type(rule), inspect.isfunction):
        text = inspect.getdoc(method) or ""
        has_details = name in called.co_names and "\n" in text
        if not hasattr(Rule, name) and (name in words or has_details):
            texts[f"The part called {name}"] = text
    if hasattr(rule, "manifold"):
        words |= {"squared_lengths"} & {*called.co_names}
        for name, method in inspect.getmembers(Manifold, inspect.isfunction):
            if name in words - {"inner"}:
                parameters = ", ".join([*inspect.signature(method).parameters][1:])
                texts[f"You can call manifold.{name}({parameters})"] = inspect.getdoc(method) or ""
    return texts


def _states(rule: Rule[Any]) -> dict[Shape, dict[str, Shape]]:
    """The shapes of the state's arrays for a matrix, and for other ranks if the keys vary."""
    states: dict[Shape, dict[str, Shape]] = {
        shape: {name: array.shape for name, array in rule.blank_state(shape).arrays().items()}
        for shape in (MATRIX, VECTOR, STACK)
    }
    return states if states[VECTOR].keys() != states[MATRIX].keys() else {MATRIX: states[MATRIX]}


def _prose(text: str) -> str:
    return "\n\n".join(textwrap.fill(paragraph, WIDTH) for paragraph in text.split("\n\n"))


def _entry(name: str, meaning: str) -> str:
    return textwrap.fill(
        f"{name}: {meaning}", WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8
    )
