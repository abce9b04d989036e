"""Each of our names in the tables of records in docs/names.md exists."""

import re

import mlx.core as mx
import pytest

import mlx_backend as optim
import refopt
from tests.pages import ROOT

RECORDS = (ROOT / "docs/names.md").read_text(encoding="utf-8").partition("\n## Records\n")[2]
SECTIONS = dict(section.split("\n", 1) for section in RECORDS.split("\n### ")[1:])
OPTIMIZERS = {
    "RiemannianAdamStateItem": lambda: optim.RiemannianAdam(amsgrad=True),
    "SquareAvgState": lambda: optim.RMSprop(0.1, momentum=0.5, centered=True),
}


def our_names(section):
    """The code in the columns for the reference and for the backend."""
    rows = [line.split("|") for line in section.splitlines() if line.startswith("| ")]
    return [name for row in rows for name in re.findall("`(.*?)`", "".join(row[2:4]))]


def objects_for(title):
    """What the names under this heading may begin with."""
    builders = (build for record, build in OPTIMIZERS.items() if record in title)
    optimizer = next(builders, lambda: optim.SGD(0.1, momentum=0.5))()
    optimizer.init({"weight": mx.ones(2)})
    begun = refopt.Twiddle().blank_state((2,))
    begun = refopt.TwiddleState(1, **begun.arrays())
    pair = optim.TwiddleOptState("adam", 2, 2, encoder=begun, decoder=begun)
    packages = {
        "refopt": refopt,
        "optim": optim,
        "rope": optim.RotaryEncoding(4, pairing="adjacent"),
    }
    return packages | {"optimizer": optimizer, "state": optimizer.state["weight"], "pair": pair}


def exists(name, objects):
    owner, _, last = name.rpartition(".")
    try:
        # A field without a default is no attribute of its class.
        if not owner or last not in getattr(eval(owner, objects), "__dataclass_fields__", ()):
            eval(name, objects)
    except (AttributeError, KeyError, NameError):
        return False
    return True


@pytest.mark.parametrize("title", SECTIONS)
def test_our_names_exist(title):
    names, objects = our_names(SECTIONS[title]), objects_for(title)
    assert names and [name for name in names if not exists(name, objects)] == []


@pytest.mark.parametrize("name", ["refopt.SGDState.buf", 'state["m"]', "pair.m_enc", "velocity"])
def test_a_wrong_name_is_noticed(name):
    assert not exists(name, objects_for("SGDMParam"))


@pytest.mark.parametrize(
    "record",
    [
        "RiemannianAdamStateItem",
        "SquareAvgState",
        "SGDMParam",
        "TwiddleOptState",
        "RotaryEncodingRecord",
    ],
)
def test_each_record_has_a_section(record):
    assert any(f"`{record}`" in title for title in SECTIONS)
