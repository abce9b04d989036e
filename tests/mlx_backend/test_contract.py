"""Each part of the contract for rules, against twins in NumPy."""

import io

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import mlx_backend as optim
import refopt
from mlx_backend.contract.reach import reach_of
from refopt.registry import rules
from tests.mlx_backend import own_rules
from tests.mlx_backend.beside import Beside, assert_close, in_numpy, random_tree
from tests.mlx_backend.helpers import on
from tests.mlx_backend.own_rules import RULES, AnchorOnMlx, NormedOnMlx, SeldomOnMlx, TrustOnMlx
from tests.support import same_bits

pytestmark = pytest.mark.usefixtures("unfused")
ADD_ONS = {"cautious": True, "cautious_decay": True, "lookahead": (2, 0.5), "ema": 0.75}


@pytest.fixture(autouse=True, scope="module")
def _registered():
    with own_rules.registered(*RULES):
        yield


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("device", ["cpu", "graph", "metal", "metal-simulator"])
def test_a_rule_follows_its_twin_while_parameters_join_pause_and_skip(rule, device):
    groups = [optim.Group("w3", lr_scale=0.5, weight_decay=0)]
    optimizer = rule(0.1, weight_decay=0.25, groups=groups, max_grad_norm=9.0, maximize=True)
    with on(device):
        run = Beside(optimizer, random_tree(0)).step(2, without=["w1", "w3"]).check()
        run.step(2).step(w3=mx.full(5, mx.nan)).step(2, without=["w0"]).step(2).check()
    has_kernel = device != "graph" and rule in (AnchorOnMlx, NormedOnMlx)
    assert (optimizer.kernels != "graph") == has_kernel


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_takes_the_add_ons_16_bits_and_a_limit_for_each_tensor(rule):
    with on("metal"):
        optimizer = rule(0.1, weight_decay=0.25, max_tensor_norm=2.0, **ADD_ONS)
        Beside(optimizer, random_tree(0)).step(5).check()
        Beside(rule(0.1), random_tree(0, dtype=mx.bfloat16)).step(3).check(2**-7)


@pytest.mark.parametrize("rule", [TrustOnMlx, AnchorOnMlx])
@pytest.mark.parametrize("kept", ["bfloat16", "int8"])
def test_only_moments_are_narrowed(rule, kept):
    with on("metal"):
        run = Beside(rule(0.1, state_dtype=kept, ema=0.5), random_tree(0)).step(3).check(2e-3)
    for state in (run.state, run.optimizer.state.recorded()):
        own = refopt.from_item(refopt.into_item(state, "half")).parameters["w4"]
        for name, array in own.arrays().items():
            assert (getattr(array, "dtype", None) != np.float32) == (name in own.moment_orders())


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("way", ["file", "safetensors", "flat keys"])
def test_a_rule_resumes_bit_for_bit(rule, way, tmp_path):
    run, other = Beside(rule(0.1, ema=0.5), random_tree(0)).step(2), rule(0.1, ema=0.5)
    run.step(2, without=["w1"])
    if way == "file":
        run.optimizer.save(tmp_path / "run.cbor")
        other.load(tmp_path / "run.cbor")
    else:
        mx.save_safetensors(tmp_path / "state", dict(tree_flatten(run.optimizer.state)))
        flat = mx.load(tmp_path / "state.safetensors")
        other.state = flat if way == "flat keys" else tree_unflatten(flat)
    gradients = random_tree(9)
    new = [o.apply_gradients(gradients, run.parameters) for o in (run.optimizer, other)]
    assert same_bits(*map(in_numpy, new))
    assert same_bits(run.optimizer.state.recorded(), other.state.recorded())


@pytest.mark.parametrize("rule", RULES)
def test_the_reference_goes_on_from_a_checkpoint_that_has_not_started(rule):
    optimizer, x, g = rule(0.1, lookahead=(1, 0.5)), random_tree(0), random_tree(1)
    optimizer.init(random_tree(5))  # as before the weights are loaded
    saved = optimizer.checkpoint()
    expected = saved.optimizer.step(in_numpy(x), in_numpy(g), saved.state)[0]
    assert_close(optimizer.apply_gradients(g, x), expected)
    assert_close(rule(0.1, lookahead=(1, 0.5)).apply_gradients(g, x), expected)


def test_tree_values_are_shown_and_obeyed():
    optimizer, x = NormedOnMlx(1.0, beta=0.5), {"w": mx.zeros(1)}
    optimizer.init(x)
    assert optimizer.state["tree_values"]["size"] == 2
    optimizer.state["tree_values"]["size"] = 4.0
    assert optimizer.apply_gradients({"w": mx.array([6.0])}, x)["w"].item() == pytest.approx(-6 / 5)
    optimizer.state["tree_values"]["sise"] = 1.0
    with pytest.raises(optim.RecordError, match="sise"):
        optimizer.apply_gradients(x, x)
    with pytest.raises(ValueError, match="cannot differ in beta"):
        NormedOnMlx(groups=[optim.Group("w", beta=0.25)])


def test_a_rule_that_sums_over_the_tree_can_be_a_group_of_another():
    optimizer = optim.SGD(0.1, groups=[optim.Group(["w0", "w3"], NormedOnMlx)])
    Beside(optimizer, random_tree(0)).step(2).step(without=["w0", "w3"]).step().check()


def decomposes(arrays):
    mx.export_to_dot(text := io.StringIO(), *arrays.values())
    return "QRF" in text.getvalue()


def test_periodic_work_is_left_out_between_its_turns():
    optimizer, x, seen = SeldomOnMlx(0.1), random_tree(0), []
    with on("metal"):
        for step in range(7):
            seen.append(decomposes(x := optimizer.apply_gradients(random_tree(step), x)))
            mx.eval(x, optimizer.state)
    assert seen == [True, False, False, True, False, False, True]


@pytest.mark.parametrize("plans", [False, True])
def test_a_compiled_step_is_right_either_way_and_skips_that_work_if_it_was_planned(plans):
    mx.enable_compile()
    run, seen = Beside(SeldomOnMlx(0.1), random_tree(0, [(3,)]), compiled=True), []
    for _ in range(5):
        if plans:
            run.optimizer.plan_step()
        seen.append(decomposes(run.step().parameters))
        mx.eval(run.parameters, run.optimizer.state)
    assert seen == [True, not plans, not plans, True, not plans]
    run.optimizer.plan_step()
    run.step(2).check()  # the second is due, and the plan was not for it


@pytest.mark.parametrize("rule", [AnchorOnMlx, NormedOnMlx])
def test_a_compiled_step_carries_scalars_and_tree_values(rule):
    mx.enable_compile()
    Beside(rule(0.1), random_tree(0, [(3,), (3,)]), compiled=True).step(3).check()


def test_scalars_of_a_tensor_of_several_tiles_that_is_stepped_in_place():
    with on("cpu"):
        Beside(AnchorOnMlx(0.1), random_tree(0, [(300_000,)])).step(3).check()


@pytest.mark.parametrize("rule", [AnchorOnMlx, NormedOnMlx, TrustOnMlx])
def test_rows_cannot_step_alone(rule):
    rows, table = refopt.RowGradient(mx.array([1]), mx.ones((1, 2))), mx.ones((3, 2))
    with pytest.raises(ValueError, match="no RowGradient"):
        rule().apply_gradients({"w": rows}, {"w": table})


def test_what_the_reference_promises_is_what_the_trace_shows():
    for name, kind in rules().items():
        assert reach_of(kind(), (4, 6)).elementwise == kind().elementwise, name
