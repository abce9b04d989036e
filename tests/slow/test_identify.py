"""`refopt identify` on libraries that it has never seen, with and without a bug."""

import pytest

from conformance import cases
from conformance.identifying.identify import identify
from conformance.protocol.declaration import Declaration
from conformance.targets.reference import ReferenceTarget
from refopt import Adam, RMSprop
from tests.conformance.libraries import Library, in_8_bits, in_bfloat16

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TAKES = "betas eps weight_decay"


class Buggy(Library):
    def __init__(self, mistake, *args, **own):
        super().__init__(*args, **own)
        self.mistake = cases.catalogue()[mistake]

    def run(self, request):
        with self.mistake.planted():
            return super().run(request)


def found(target):
    (identity,) = identify(target)
    return identity


@pytest.mark.parametrize("dialect", ["torch", "optax", "keras", "mlx"])
def test_dialects_are_told_apart(dialect):
    adam = found(Library("Adam", f"{TAKES} amsgrad", **Adam.DIALECTS[dialect]))
    assert adam.libraries == [dialect] and adam.declaration == Declaration(dialect)
    rmsprop = found(Library("RMSprop", "alpha eps momentum", **RMSprop.DIALECTS[dialect]))
    assert dialect in rmsprop.libraries and not {"torch", "optax"} <= set(rmsprop.libraries)


def test_switches_and_defaults_that_no_dialect_has():
    own = {"eps_hat": True, "betas": (0.85, 0.98), "eps": 3e-6, "weight_decay": 0.02}
    identity = found(Library("Adam", TAKES, overwrites=True, **own))
    assert identity.declaration == Declaration("torch", own, overwrites_gradients=True)
    assert not identity.failures and not identity.libraries


def test_a_number_that_cannot_be_set():
    identity = found(Library("AdamW", "betas eps", weight_decay=0.05))
    assert identity.declaration.settings == {"weight_decay": 0.05} and not identity.failures


@pytest.mark.parametrize(
    ("library", "precision", "least"),
    [
        ({"store": in_8_bits(4096)}, "8-bit-state", 4096),
        ({"store": in_8_bits(0, block=64)}, "8-bit-state", 0),
        ({"store": in_bfloat16}, "bfloat16-state", 0),
        ({"rounding": "stochastic"}, "stochastic-rounding", 0),
    ],
)
def test_precisions(library, precision, least):
    identity = found(Library("Adam", TAKES, **library))
    assert identity.declaration == Declaration(
        "torch", {}, precision=(precision,), quantized_from=least
    )
    assert not identity.failures


@pytest.mark.parametrize(
    "mistake",
    ["adam-eps-under-root", "t-off-by-one", "state-dropped", "tail-skipped", "decay-ignored"],
)
def test_a_bug_is_not_explained_away(mistake):
    identity = found(Buggy(mistake, "Adam", TAKES))
    assert identity.failures and not identity.declaration.settings
    assert not identity.declaration.precision


def test_a_dialect_is_found_beside_a_bug():
    identity = found(Buggy("missing-gradient-as-zero", "Adam", TAKES, eps_hat=True))
    assert identity.declaration.settings == {"eps_hat": True}
    assert "adam/late-parameter" in identity.failures


def test_it_says_when_nothing_fits():
    identity = found(Buggy("gradient-sign", "Adam", TAKES))
    assert not identity.fits and identity.declaration == Declaration()


def test_a_switch_that_only_excuses_a_bug_is_withheld():
    coupled = found(Library("AdamW", TAKES, decoupled_decay=False))
    assert "decay-of-the-other-kind" in coupled.withheld["decoupled_decay"] and coupled.failures
    deaf = found(
        Library("Adam", f"{TAKES} bias_correction", deaf=["bias_correction"], bias_correction=False)
    )
    assert "does not obey True" in deaf.withheld["bias_correction"] and deaf.failures


def test_the_reference_has_nothing_to_declare():
    target = ReferenceTarget()
    target.supports = {"SGD": {"*"}, "Rotary": {"*"}}
    for identity in identify(target):
        assert identity.declaration.stated().keys() <= {"like"} and not identity.failures
