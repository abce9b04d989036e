"""What several test files need."""

import numpy as np

import refopt
from conformance.commands.main import main
from refopt.registry import rules
from refopt.rules.riemannian import RiemannianRule
from refopt.trees import flatten

RIEMANNIAN = [name for name, kind in rules().items() if issubclass(kind, RiemannianRule)]
EUCLIDEAN = [name for name in rules() if name not in (*RIEMANNIAN, "Twiddle")]
ELEMENTWISE = [name for name in EUCLIDEAN if rules()[name]().elementwise]
MANIFOLDS = [
    (refopt.Sphere(), (3, 5)),
    (refopt.PoincareBall(c=0.7), (3, 5)),
    (refopt.Lorentz(k=1.5), (3, 5)),
    (refopt.Stiefel(), (2, 5, 3)),
    (refopt.SPD(), (2, 3, 3)),
    (refopt.Grassmann(), (2, 5, 3)),
]


def settings_for(rule):
    """Settings under which the rule has state to lose."""
    settings = {"momentum": 0.9} if rule.endswith("SGD") else {}
    return settings | ({"manifold": refopt.Sphere()} if rule in RIEMANNIAN else {})


def same_bits(a, b):
    """Whether two recordable things are equal, down to dtypes and the bits of NaNs."""
    first, second = (flatten(refopt.into_item(value)) for value in (a, b))

    def bits(value):
        return (
            (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
        )

    return {k: bits(v) for k, v in first.items()} == {k: bits(v) for k, v in second.items()}


def command(capsys, *words):
    """The exit status of `refopt`, and all that it printed with white space folded."""
    status = main([str(word) for word in words])
    printed = capsys.readouterr()
    return status, " ".join((printed.out + printed.err).split())
