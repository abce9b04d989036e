"""What several test files need."""

import mlx.core as mx
import mlx.optimizers
import numpy as np

import refopt
from conformance.commands.main import main
from refopt.registry import rules
from refopt.rules.riemannian import RiemannianRule
from refopt.trees import flatten

RIEMANNIAN = [name for name, kind in rules().items() if issubclass(kind, RiemannianRule)]
EUCLIDEAN = [name for name in rules() if name not in (*RIEMANNIAN, "Twiddle")]
ELEMENTWISE = [name for name in EUCLIDEAN if rules()[name]().elementwise]
IN_MLX_TOO = [name for name in rules() if hasattr(mlx.optimizers, name)]
DECOMPOSING = [name for name, kind in rules().items() if hasattr(kind, "precondition_frequency")]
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
    settings = {"momentum": 0.9} if rule in ("SGD", "RiemannianSGD") else {}
    if rule == "Shampoo":  # float32 rounds an eigenvalue of zero to about the default damping
        settings = {"damping": 0.25}
    return settings | ({"manifold": refopt.Sphere()} if rule in RIEMANNIAN else {})


def rate_for(rule, schedule):
    """The schedule, or its first value for a rule that takes none."""
    return float(schedule(mx.array(0))) if rules()[rule].READS_RATE_ONCE else schedule


def takes_state_dtype(rule, state_dtype):
    """Whether the rule has moments that can be stored so."""
    try:
        rules()[rule](**settings_for(rule), state_dtype=state_dtype)
    except ValueError:
        return False
    return True


def takes_row_gradients(rule):
    """Whether the rule can step some rows of a table alone."""
    made = rules()[rule](**settings_for(rule))
    try:
        made.check_row_gradient((4, 2), made.works_by_row((4, 2)))
    except ValueError:
        return False
    return True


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
