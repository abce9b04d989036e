"""The slim battery is sharp, and catches what it names, whatever kind of state a rule has."""

import numpy as np
import pytest

from conformance import cases
from conformance.checking import runner
from conformance.protocol.declaration import Declaration
from conformance.suite import battery, noise
from conformance.suite.recipes import Recipes
from conformance.suite.restating import restated
from conformance.suite.tolerances import check_sharp, with_expectations
from conformance.targets.function import FunctionTarget
from conformance.targets.reference import ReferenceTarget
from refopt import registry
from tests.conformance.unusual_rules import Averaging, Mixing, Pooling, Trusting

RECIPES = {
    "Trusting": Recipes(Trusting, {"momentum": 3 / 4}),
    "Averaging": Recipes(Averaging, reads_rate_once=True),
    "Pooling": Recipes(Pooling, {"memory": 1 / 2}),
    "Mixing": Recipes(Mixing),
}


@pytest.fixture(scope="module", autouse=True)
def registered():
    for recipes in RECIPES.values():
        registry.register(recipes.kind)
    yield
    for name in RECIPES:
        registry.unregister(name)


def filled(name, *ids):
    recipes = battery.essential(RECIPES[name])
    return [with_expectations(case) for case in recipes if case.id.partition("/")[2] in ids]


@pytest.mark.parametrize("name", RECIPES)
def test_each_case_is_sharp_and_rejects_its_mistake(name):
    for case in map(
        with_expectations, (c for c in battery.essential(RECIPES[name]) if not c.tensors)
    ):
        check_sharp(case)
        assert runner.check_case(ReferenceTarget(), case).status == "passed", case.id
        with cases.catalogue()[case.catches[0]].planted():
            result = runner.check_case(ReferenceTarget(), case)
        assert result.status == "failed" and result.outputs, case.id


@pytest.mark.parametrize("name", ["Pooling", "Mixing"])
def test_copies_of_a_pattern_keep_any_state_and_count_in_a_sum_over_the_tree(name):
    (recipe,) = (c for c in battery.essential(RECIPES[name]) if c.id.endswith("many-equal-tensors"))
    recipe.omitted.clear()
    assert runner.check_case(ReferenceTarget(), with_expectations(recipe)).status == "passed"


def test_a_recorded_state_has_the_same_tree_values_everywhere():
    states = RECIPES["Pooling"].case("late", "", shapes=[(2,), (5,)], t=9).request["state"]
    assert states["w0"]["size"] == states["w1"]["size"] > 0


def test_quantized_state_loosens_only_moments():
    for name, loosens in (("Trusting", True), ("Averaging", False)):
        (case,) = filled(name, "trajectory")
        coarse = restated(case, Declaration(precision=("8-bit-state",)))
        before, after = (c.expected["parameters.w"]["tolerance"].sum() for c in (case, coarse))
        assert (after > 2 * before) == loosens


def test_a_function_gets_a_state_that_has_started():
    def averaging(x, g, state, lr):
        x = x - state["first_rate"] * (g + (x - state["mean"]) / 2)
        state["mean"] = (state["mean"] + x) / 2
        return x

    results = runner.check(FunctionTarget(averaging), filled("Averaging", "step-10", "groups"))
    assert [result.status for result in results] == ["passed"] * 2


def test_a_function_is_not_asked_for_a_sum_over_several_tensors():
    def pooling(x, g, state, lr, memory):
        state["size"] = memory * state["size"] + abs(g).mean()
        return x - lr * g / (state["size"] + 1)

    results = runner.check(FunctionTarget(pooling), filled("Pooling", "step-10", "groups"))
    assert [result.status for result in results] == ["passed", "unsupported"]


@pytest.mark.parametrize("total", [np.vdot, np.dot, lambda a, _: np.linalg.norm(a) ** 2 / 2])
def test_noise_reaches_sums_that_are_no_ufuncs(total):
    with noise.erring_like(noise.FLOAT32, seed=0):
        x = np.ones(10_000).view(noise.Noisy)
        spread = np.std([float(total(x, x)) for _ in range(200)])
    assert spread == pytest.approx(100 * 10_000 * 2**-24, rel=0.1)


def test_an_adapter_that_declares_every_subject_is_sent_no_later_rule():
    target, (case,) = ReferenceTarget(), filled("Trusting", "first-step")
    for supports, status in (({"*": {"*"}}, "unsupported"), ({"Trusting": {"*"}}, "passed")):
        target.supports = supports
        assert runner.check_case(target, case).status == status
