"""What is particular to NAdam, RAdam, Rprop, ASGD, LAMB and LARS."""

from fractions import Fraction

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import mlx_backend as optim
import refopt
from mlx_backend.rules.radam import rho_and_limit
from refopt.rules.radam import THRESHOLD, effective_count
from tests.mlx_backend.beside import Beside, random_tree
from tests.mlx_backend.helpers import on, snapshot
from tests.support import same_bits

pytestmark = pytest.mark.usefixtures("unfused")
ELEMENTWISE = {"NAdam": {}, "RAdam": {}, "Rprop": {}, "ASGD": {"t0": 1.0}}
SETTINGS = ELEMENTWISE | {"LAMB": {}, "LARS": {}}
NEAR_ONE = [0.7, 0.9, 0.999, 0.9999, 1 - 1e-6, 1 - 1e-9]


@pytest.mark.parametrize("rule", ELEMENTWISE)
def test_the_elementwise_ones_are_generated_kernels(rule):
    optimizer = getattr(optim, rule)(0.125, **SETTINGS[rule])
    with on("cpu"):
        Beside(optimizer, random_tree(0)).step(2, without=["w1"]).step(6).check()
    assert optimizer.kernels == "cpu"


@pytest.mark.parametrize("rule", SETTINGS)
@pytest.mark.parametrize("steps", [0, 4])
def test_a_run_resumes_bit_for_bit_from_a_flattened_state(rule, steps):
    def train(optimizer, parameters, seeds):
        for seed in seeds:
            parameters = optimizer.apply_gradients(random_tree(seed), parameters)
        return parameters

    first, second = (getattr(optim, rule)(0.125, **SETTINGS[rule]) for _ in range(2))
    first.init(start := random_tree(0))
    halfway = train(first, start, range(1, 1 + steps))
    second.state = tree_unflatten([(k, mx.array(a)) for k, a in tree_flatten(first.state)])
    ends = [own.checkpoint(train(own, halfway, range(5, 9))) for own in (first, second)]
    assert same_bits(*ends)


@pytest.mark.parametrize("beta", NEAR_ONE)
def test_the_references_rho_is_the_papers_in_exact_arithmetic(beta):
    b = Fraction(beta)
    for t in (1, 4, 5, 6, 11, 999, 1001):
        exact = 2 / (1 - b) - 1 - 2 * t * b**t / (1 - b**t)
        assert effective_count(beta, t) == pytest.approx(float(exact), rel=1e-14)


@pytest.mark.parametrize("beta", NEAR_ONE)
def test_rho_keeps_its_digits_in_float32(beta):
    steps = np.unique(np.geomspace(1, 1e5, 80).round()).astype(int).tolist()
    expected = np.array([effective_count(beta, t) for t in steps])
    rho = np.array(rho_and_limit(mx.array(1 - beta), mx.array(steps, mx.float32))[0])
    np.testing.assert_allclose(rho, expected, rtol=8 * 2.0**-24)
    assert ((rho > THRESHOLD) == (expected > THRESHOLD)).all()


def test_rprop_sees_the_signs_of_gradients_whose_product_underflows():
    optimizer, x = optim.Rprop(1.0, (0.5, 2.0)), mx.zeros(2)
    for g in ([1e-30, 1e-30], [1e-30, -1e-30]):
        x = optimizer.apply_gradients(mx.array(g), x)
    assert (x.tolist(), optimizer.state["step_size"].tolist()) == ([-3, -1], [2, 0.5])


def test_narrow_state_changes_no_step_of_rprop():
    with on("graph"):
        wide, narrow = (
            Beside(optim.Rprop(state_dtype=kept), random_tree(0)).step(5).parameters
            for kept in (None, "bfloat16")
        )
    assert same_bits(snapshot(wide), snapshot(narrow))


@pytest.mark.parametrize(
    "build",
    [
        lambda rate: optim.Rprop(rate),
        lambda rate: setattr(optim.Rprop(), "learning_rate", rate),
        lambda rate: optim.Rprop(groups=[optim.Group("a", lr_scale=rate)]),
        lambda rate: optim.Adam(rate, groups=[optim.Group("a", optim.Rprop)]),
        lambda rate: optim.Adam(groups=[optim.Group("a", optim.Rprop, learning_rate=rate)]),
        lambda rate: refopt.Optimizer(refopt.Rprop(), schedule=rate),
        lambda rate: refopt.Optimizer(
            refopt.SGD(), groups=(refopt.Group("a", "Rprop"),), schedule=rate
        ),
    ],
)
def test_rprop_refuses_a_schedule(build):
    with pytest.raises(ValueError, match=r"Rprop reads the rate only .* cannot follow a schedule"):
        build(lambda step: 0.5)


def test_rprops_rate_can_be_set_until_the_first_step_and_a_load_still_works(tmp_path):
    optimizer = optim.Rprop(groups=[optim.Group("b")])
    optimizer.init(ones := {"a": mx.ones(2), "b": mx.ones(2)})
    optimizer.learning_rate, optimizer.groups[0].lr_scale = 0.25, 2.0
    stepped = optimizer.apply_gradients(ones, ones)
    assert [x[0].item() for x in stepped.values()] == [0.75, 0.5]
    for owner in (optimizer, optimizer.groups[0]):
        with pytest.raises(ValueError, match="only before the first step"):
            owner.learning_rate = 0.5
    with pytest.raises(ValueError, match="lr_scale can be set only before"):
        optimizer.groups[0].lr_scale = 1.0
    optimizer.save(tmp_path / "run")
    expected = snapshot(optimizer.apply_gradients(ones, stepped))
    optimizer.load(tmp_path / "run")
    assert same_bits(snapshot(optimizer.apply_gradients(ones, stepped)), expected)


def test_another_rule_beside_rprop_follows_its_schedule():
    groups = [optim.Group("b", optim.Rprop, learning_rate=0.25, etas=(0.5, 2.0))]
    optimizer = optim.SGD(lambda step: 1.0 + step, groups=groups)
    x = ones = {"a": mx.ones(1), "b": mx.ones(1)}
    for _ in range(2):
        x = optimizer.apply_gradients(ones, x)
    optimizer.learning_rate = 4.0
    assert [own.item() for own in optimizer.apply_gradients(ones, x).values()] == [-6, -0.75]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"etas": (1.2, 0.5)}, r"etas\[0\] must lie in \(0, 1\)"),
        ({"step_sizes": (1.0, 0.5)}, "smallest, largest"),
        ({"state_dtype": "int8"}, "signs of small gradients"),
    ],
)
def test_rprop_names_a_bad_setting(settings, words):
    with pytest.raises(ValueError, match=words):
        optim.Rprop(**settings)


@pytest.mark.parametrize("rule", ["LAMB", "LARS"])
@pytest.mark.parametrize(
    ("size", "weight", "gradient"),
    [(3_000_001, 0.1, 0.3), (2000, 1e30, 1e-12), (2000, 1e-30, 1e15)],
)
def test_a_step_is_the_same_share_of_any_tensor(rule, size, weight, gradient):
    own = {"trust_coefficient": 1.0} if rule == "LARS" else {}
    optimizer = getattr(optim, rule)(0.25, **own)
    x = optimizer.apply_gradients(mx.full(size, gradient), mx.full(size, weight))
    # Each of the two norms comes from running sums of 1,024 terms, at two or three levels.
    np.testing.assert_allclose(np.array(x[::997]), 0.75 * weight, rtol=1024 * 2.0**-24)


@pytest.mark.parametrize("rule", ["LAMB", "LARS"])
def test_a_tensor_of_zeros_under_a_zero_gradient_stays(rule):
    optimizer = getattr(optim, rule)(eps=0.0, weight_decay=0.5)
    assert optimizer.apply_gradients(mx.zeros(3), mx.zeros(3)).tolist() == [0, 0, 0]
