"""The mistakes that a beginner makes in a plain function, and advice on the usual crashes.

No golden case names these mistakes, so they are not in the catalogue. Only the diagnosis uses them.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable
from functools import cache

from conformance.cases.any_rule import CALL
from conformance.suite.mistakes import Mistake
from refopt import stepping
from refopt.registry import is_built_in, rules

DECAY_RATE = r"(beta\d|alpha|rho)"
MOVE = r"(x = |return \(?)x - "

# By id: the description, a pattern in the source of any rule's `step`, and its replacement.
IN_THE_EQUATIONS: dict[str, tuple[str, str, str | Callable[[re.Match[str]], str]]] = {
    "t-from-zero": (
        "The steps are counted from 0, so the first bias correction divides by 1 − beta^0 = 0. "
        "The first step must use t = 1, which is the t that the function is given.",
        r"\*\* t\b",
        "** (t - 1)",
    ),
    "root-forgotten": ("The square root is missing.", r"np\.sqrt\(", "("),
    "wrong-sign": (
        "The step has the wrong sign, so x climbs the loss. It must move against the gradient.",
        r"(\bx = .*?|return \(?)\bx - |-(?=lr\b)",
        lambda found: f"{found[1]}x + " if found[1] else "",
    ),
    "move-returned": (
        "The function returns the change of x. It must return the new x.",
        MOVE,
        r"\1-",
    ),
    "parameter-unchanged": (
        "The function returns x as it was given. It must return the new x.",
        MOVE,
        r"\1x - 0 * ",
    ),
    "rate-forgotten": ("The step is not multiplied by lr.", rf"{MOVE}lr \* ", r"\1x - "),
    "square-forgotten": ("The gradient is not squared where g² is needed.", r"\bg \* g\b", "g"),
    "doubled-for-squared": (
        "The gradient is doubled where it should be squared. g² is written g**2.",
        r"\bg \* g\b",
        "g * 2",
    ),
    "product-for-power": (
        "A decay rate is multiplied by t where it should be raised to the power t, as in beta**t.",
        r"\*\* t\b",
        "* t",
    ),
    "weight-forgotten": (
        "The new term of a running average lacks its factor, which is 1 minus the decay rate.",
        rf"\+ \(1 - {DECAY_RATE}\) \* ",
        "+ ",
    ),
    "weights-exchanged": (
        "In a running average, the weights of the old value and of the new term are exchanged.",
        rf"\b{DECAY_RATE} \* ([\w.]+) \+ \(1 - \1\)",
        r"(1 - \1) * \2 + \1",
    ),
    "eps-forgotten": ("eps is left out.", r"self\.eps\b(?!\[)", "0.0"),
    "eps-outside-divisor": (
        "eps is added after the division. The root and eps belong in one pair of parentheses.",
        r"floored\((guard\()?(np\.sqrt\(\w+\))(?:, | \+ )((?:self\.)?eps)\)(?(1)\))",
        r"\2 + \3",
    ),
}
STATE_NOT_STORED = Mistake(
    "state-not-stored",
    "The new values are not stored in state, so the next step starts from the old ones. "
    "Assign each one, as in state[key] = value, under the key that the starter names.",
    stepping.checked_step,
    CALL,
    f"{CALL}[0], replace(state, step=state.step + 1)",
)

# For a pattern in the message of a crash: what has probably caused it.
ADVICE = {
    r"arrays can be converted to Python scalars|must be real number": (
        "The functions of the module math take only one number. For an array, use NumPy's, "
        "such as np.sqrt."
    ),
    r"truth value of an array": (
        "Python's if, max and min take only single numbers. For arrays, use np.where, "
        "np.maximum and np.minimum."
    ),
    r"bitwise_xor|for \^": "In Python, a power is written ** and not ^.",
    r"multiply sequence|operand type.*'tuple'": (
        "A setting such as betas holds several numbers. Unpack it: beta1, beta2 = betas."
    ),
    r"broadcast|matmul|not aligned|returned the shape": (
        "The shapes do not fit. * multiplies element by element, and @ multiplies matrices."
    ),
    r"NameError|UnboundLocalError": (
        "A name is misspelt, or is used before it has a value. What is kept from the step "
        "before must be read from state."
    ),
    r"ZeroDivisionError": (
        "If the divisor is 1 − beta**t, the steps are counted from 0. The first must use t = 1."
    ),
    r"but returned None": "The function needs a last line such as: return x",
    r"but returned a tuple": "Return x alone. The state is changed in place.",
}


def description(id: str) -> str:
    """What a function with this mistake does."""
    return STATE_NOT_STORED.description if id == STATE_NOT_STORED.id else IN_THE_EQUATIONS[id][0]


@cache
def mistakes_for(subject: str) -> dict[str, Mistake]:
    """By id, those that can be made in this rule."""
    found = {STATE_NOT_STORED.id: STATE_NOT_STORED}
    if subject in rules() and is_built_in(kind := rules()[subject]):
        source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(kind.step))))
        body = source.rpartition('"""')[2]
        for id, (text, pattern, replacement) in IN_THE_EQUATIONS.items():
            if (changed := re.sub(pattern, replacement, body)) != body:
                found[id] = Mistake(id, text, kind.step, body, changed)
    return found


def advice_on(crash: str) -> str | None:
    """What may have led to the error with this message."""
    return next((text for pattern, text in ADVICE.items() if re.search(pattern, crash)), None)
