"""The reference beside the live libraries, in float64 where they have it."""

import geoopt
import numpy as np
import pymanopt.manifolds
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import refopt
from conformance.checking import runner
from conformance.protocol.declaration import Declaration
from conformance.protocol.requests import in_dialect
from conformance.suite.recipes import Recipes
from conformance.suite.restating import restated
from conformance.suite.tolerances import outputs, with_expectations
from conformance.targets import open_targets
from conformance.targets.geoopt import MAPS, their_manifold
from refopt.registry import rules
from tests.support import EUCLIDEAN, MANIFOLDS

IN_GEOOPT = [pair for pair in MANIFOLDS if not isinstance(pair[0], refopt.Grassmann)]
# docs/peers.md has the causes, and test_variants_and_trust_ratios.py checks these dialects.
FAULTY_IN_FLOAT32 = {("optax", "RAdam"), ("optax", "Rprop")}

RATES, SMALL = st.floats(0.5, 0.999), st.floats(1e-8, 1e-2)
DECAY = st.just(0.0) | st.floats(0.01, 0.5)
ADAM = {
    "betas": st.tuples(RATES, RATES),
    "eps": SMALL,
    "weight_decay": DECAY,
    "amsgrad": st.booleans(),
}
SETTINGS = {
    "SGD": {"momentum": RATES, "weight_decay": DECAY},
    "RMSprop": {
        "alpha": RATES,
        "eps": SMALL,
        "centered": st.booleans(),
        "momentum": st.just(0.0) | RATES,
        "weight_decay": DECAY,
    },
    "Adam": ADAM,
    "AdamW": ADAM,
    "Adamax": {"betas": ADAM["betas"], "eps": SMALL, "weight_decay": DECAY},
    "Adagrad": {
        "eps": SMALL,
        "lr_decay": DECAY,
        "weight_decay": DECAY,
        "initial_accumulator_value": DECAY,
    },
    "AdaDelta": {"rho": RATES, "eps": SMALL, "weight_decay": DECAY},
    "Adafactor": {"decay_rate": st.floats(-1, -0.3), "weight_decay": DECAY},
}


def drawn(data):
    """A name, which seeds the inputs, and a rate."""
    return str(data.draw(st.integers(0, 999))), data.draw(st.floats(1e-3, 0.1))


def assert_agrees(peer, recipes, name, rate):
    request = in_dialect(recipes.case(name, "", dtype="float64", steps=20, rate=rate).request, peer)
    expected, got = outputs(request), refopt.trees.flatten(open_targets(peer)[0].run(request))
    for path in expected.keys() & got.keys() - {"gradients.w"} | {"parameters.w"}:
        np.testing.assert_allclose(got[path], expected[path], 1e-10, 1e-10, err_msg=path)


@pytest.mark.parametrize("rule", SETTINGS)
@given(data=st.data())
def test_torch_to_1e_10(rule, data):
    settings = data.draw(st.fixed_dictionaries(SETTINGS[rule]))
    if rule == "SGD":
        settings |= data.draw(st.sampled_from([{}, {"nesterov": True}, {"dampening": 0.3}]))
    assert_agrees("torch", Recipes(rules()[rule], settings), *drawn(data))


@pytest.mark.parametrize(
    ("manifold", "shape"),
    [*(m for m in IN_GEOOPT if not isinstance(m[0], refopt.Lorentz)), (refopt.Euclidean(), (3, 2))],
    ids=str,
)
@given(data=st.data())
def test_geoopt_to_1e_10(manifold, shape, data):
    settings = data.draw(st.fixed_dictionaries(ADAM | {"stabilize": st.none() | st.integers(1, 7)}))
    assert_agrees(
        "geoopt", Recipes(refopt.RiemannianAdam, settings).on(manifold, shape), *drawn(data)
    )


@pytest.mark.parametrize("amsgrad", [False, True])
def test_geoopt_to_1e_10_on_long_lorentz_steps(amsgrad):
    """It takes no step shorter than 1e-4, and its transport loses most digits on short ones."""
    recipes = Recipes(refopt.RiemannianAdam, {"amsgrad": amsgrad, "weight_decay": 0.1})
    assert_agrees("geoopt", recipes.on(refopt.Lorentz(k=1.5), (3, 5)), "long", 0.1)


@pytest.mark.parametrize(("manifold", "shape"), IN_GEOOPT, ids=str)
def test_every_map_beside_geoopt(manifold, shape):
    manifold, rng = manifold.in_dialect("geoopt"), np.random.default_rng(0)
    theirs, x, g = (
        their_manifold(manifold, torch.float64),
        manifold.random(shape, rng),
        rng.standard_normal(shape) / 8,
    )
    u = manifold.project_tangent(x, g)
    y = manifold.exp(x, u)
    calls = {
        "project": [x + g],
        "project_tangent": [x, g],
        "riemannian_gradient": [x, g],
        "retract": [x, u],
        "transport": [x, y, u],
        "exp": [x, u],
        "log": [x, y],
        "distance": [x, y],
    }
    if isinstance(manifold, refopt.Stiefel):  # geoopt has no logarithm there
        theirs = geoopt.EuclideanStiefel()
        del calls["log"], calls["distance"]
    for name, arrays in calls.items():
        np.testing.assert_allclose(
            getattr(manifold, name)(*arrays),
            getattr(theirs, MAPS[name])(*map(torch.tensor, arrays)).detach(),
            atol=1e-10,
            err_msg=name,
        )


def test_the_polar_retraction_beside_pymanopt():
    ours, rng = refopt.Stiefel(), np.random.default_rng(0)
    x = ours.random((7, 3), rng)
    u = ours.project_tangent(x, rng.standard_normal((7, 3)))
    np.testing.assert_allclose(
        ours.retract(x, u),
        pymanopt.manifolds.Stiefel(7, 3, retraction="polar").retraction(x, u),
        atol=1e-12,
    )


@pytest.mark.parametrize(
    ("dialect", "rule"),
    [
        (d, rule)
        for d in ("torch", "optax", "mlx", "keras")
        for rule in EUCLIDEAN
        if d in rules()[rule].DIALECTS and (d, rule) not in FAULTY_IN_FLOAT32
    ],
)
def test_each_dialect_follows_its_library_with_a_large_eps_and_a_change_of_rate(dialect, rule):
    target = open_targets("mlx.optimizers" if dialect == "mlx" else dialect)[0]
    wanted = {
        "eps": (1e-3, 1e-3) if rule == "Adafactor" else 1e-3,
        "momentum": 0.9,
        "weight_decay": 0.1,
    }
    if (dialect, rule) == ("keras", "ScheduleFreeAdamW"):
        del wanted["weight_decay"]  # docs/peers.md shows how that is broken
    settings = {
        k: v
        for k, v in wanted.items()
        if target.declares(rule, k) and k in rules()[rule]().settings()
    }
    case = with_expectations(
        Recipes(rules()[rule], settings, (6, 3)).case("live", "", steps=20, rate=0.1)
    )
    result = runner.check_case(target, case)
    if (dialect, rule) == ("torch", "Muon"):
        # It iterates in bfloat16, so it is no float32 peer. Its scale and decay still show.
        moved = (
            restated(case, Declaration(dialect)).expected["parameters.w"]["value"]
            - case.request["parameters"]["w"]
        )
        assert np.linalg.norm(
            result.outputs["parameters.w"] - case.request["parameters"]["w"] - moved
        ) < 0.02 * np.linalg.norm(moved)
    else:
        assert result.status == "passed", result.message


YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    "section",
    [
        {"rope_type": "linear", "factor": 4.0},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        YARN,
        YARN | {"truncate": False},
        YARN | {"attention_factor": 1.0, "beta_fast": 16.0},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "partial_rotary_factor": 0.5},
    ],
)
def test_scaled_frequencies_beside_transformers(section):
    config = transformers.MiniMaxM2Config(  # a family that reads partial_rotary_factor
        head_dim=64,
        max_position_embeddings=131072,
        rope_parameters=section | {"rope_theta": 150000.0},
    )
    theta, attention_factor = ROPE_INIT_FUNCTIONS[section["rope_type"]](config)
    rope = refopt.RotaryEncoding.from_config(config.to_dict())
    np.testing.assert_allclose(rope.theta, theta, rtol=2e-6)
    assert rope.attention_factor == pytest.approx(attention_factor)
