"""Shampoo and SOAP: their turns, their layouts, and what could go wrong in a decomposition."""

import io

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import mlx_backend as optim
import refopt
from tests.mlx_backend.beside import Beside, assert_close, in_numpy, random_tree
from tests.mlx_backend.helpers import on
from tests.support import same_bits

pytestmark = pytest.mark.usefixtures("unfused")
# Sides that differ by more than one would leave SOAP's first bases open.
SHAPES = [(3, 4), (3, 4), (2, 2), (5,), ()]
# With these, no step magnifies float32's rounding.
TAME = {optim.Shampoo: {"damping": 0.1}, optim.SOAP: {"eps": 0.1}}


@pytest.fixture(params=TAME, ids=lambda kind: kind.__name__)
def make(request):
    kind = request.param
    return lambda **own: kind(0.05, **{"precondition_frequency": 3} | TAME[kind] | own)


def stepped(optimizer, x, seeds):
    for seed in seeds:
        x = optimizer.apply_gradients(random_tree(seed, [a.shape for a in x.values()]), x)
    return x


def decomposes(*trees):
    mx.export_to_dot(text := io.StringIO(), *(a for _, a in tree_flatten(trees)))
    return "Eigh" in text.getvalue() or "QRF" in text.getvalue()


def test_the_steps_between_turns_decompose_nothing(make):
    optimizer, x, seen = make(), random_tree(0, SHAPES), []
    for seed in range(7):
        with on("graph"):
            x = stepped(optimizer, x, [seed])
        seen.append(decomposes(x, dict(dict.items(optimizer.state))))
        mx.eval(x, optimizer.state)
    assert seen == [True, False, False, True, False, False, True]


@pytest.mark.parametrize("plans", [False, True])
def test_a_compiled_step_is_right_and_skips_them_too_if_it_was_planned(make, plans):
    mx.enable_compile()
    run, seen = Beside(make(), random_tree(0, [(2, 2)]), compiled=True), []
    for _ in range(5):
        if plans:
            run.optimizer.plan_step()
        seen.append(decomposes(run.step().parameters, dict(dict.items(run.optimizer.state))))
        mx.eval(run.parameters, run.optimizer.state)
    assert seen == [True, not plans, not plans, True, not plans]
    run.check()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("before", [0, 3])
def test_a_bad_gradient_on_a_turn_is_skipped_or_spoils_only_its_own_parameter(make, bad, before):
    special = {"w0": mx.full((3, 4), bad)}
    skipping = Beside(make(skip_nonfinite=True), random_tree(0, SHAPES))
    skipping.step(before).step(**special).step(2).check()
    with np.errstate(all="ignore"):
        run = Beside(make(), random_tree(0, SHAPES)).step(before).step(**special).step().check()
    assert [path for path, x in run.parameters.items() if mx.isnan(x).any()] == ["w0"]


def test_a_first_gradient_of_zero_holds_nothing_up(make):
    """One factor of a LoRA layer starts so."""
    optimizer, x = make(weight_decay=0.0), random_tree(0, [(2, 6)])
    new = optimizer.apply_gradients({"w0": mx.zeros((2, 6))}, x)
    assert mx.array_equal(new["w0"], x["w0"])
    assert 0.01 < mx.abs(stepped(optimizer, new, [1])["w0"] - x["w0"]).max() < 0.1


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: optim.SOAP(0.1, eps=0.0, weight_decay=0.0, precondition_frequency=1),
        lambda: optim.Shampoo(0.1, eps=0.0, damping=0.0, matrix_eps=0.0),
        lambda: optim.Shampoo(0.1, eps=0.0, damping=0.0, matrix_eps=0.0, graft=False),
    ],
)
def test_zero_gradients_move_nothing_even_without_any_eps(optimizer):
    x = random_tree(0, SHAPES)
    run = Beside(optimizer(), x).step(3, **{path: 0 * a for path, a in x.items()}).check()
    assert_close(run.parameters, in_numpy(x), 0)


def test_a_long_side_has_no_statistics(make):
    run = Beside(make(), random_tree(0, [(20_000, 2)])).step(4).check()
    shapes = {a.shape for a in run.optimizer.state["w0"].values()}
    assert shapes - {()} == {(20_000, 2), (2, 2)}


def test_the_matrices_of_a_stack_step_as_if_they_were_alone(make):
    together, apart = make(batch_axes=1), make()
    stack = random_tree(0, [(2, 3, 4)])["w0"]
    matrices = list(stack)
    for seed in range(1, 6):
        g = random_tree(seed, [(2, 3, 4)])["w0"] * mx.array([1, 0.01])[:, None, None]
        stack, matrices = together.apply_gradients(g, stack), apart.apply_gradients([*g], matrices)
    np.testing.assert_allclose(stack, mx.stack(matrices), atol=2e-5)


@pytest.mark.parametrize("add_on", [{"cautious": True}, {"cautious_decay": True}, {"ema": 0.5}])
def test_add_ons_follow_the_reference(make, add_on):
    Beside(make(weight_decay=0.5, **add_on), random_tree(0, SHAPES)).step(5).check()


@pytest.mark.parametrize("way", ["file", "flattened"])
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_run_resumes_bit_for_bit_between_turns(make, way, state_dtype, tmp_path):
    first, second = make(state_dtype=state_dtype), make(state_dtype=state_dtype)
    x = stepped(first, random_tree(0, SHAPES), range(2))
    if way == "file":
        first.save(tmp_path / "run")
        second.load(tmp_path / "run")
    else:
        second.state = tree_unflatten(tree_flatten(first.state))
    ends = [in_numpy(stepped(optimizer, x, range(2, 5))) for optimizer in (first, second)]
    assert same_bits(*ends) and same_bits(first.checkpoint(), second.checkpoint())


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_narrow_state_makes_no_long_steps_where_soap_has_seen_no_gradient(state_dtype):
    """The rows of these gradients add up to zero, as those of a softmax layer do."""
    optimizer, x = optim.SOAP(1.0, weight_decay=0.0, state_dtype=state_dtype), mx.zeros((8, 8))
    for seed in range(12):
        g = random_tree(seed, [(8, 8)])["w0"]
        move = optimizer.apply_gradients(g - g.mean(0), x)
        assert mx.square(move).mean() < 1.5


def test_soap_gives_a_vector_the_steps_of_adamw_from_its_second_gradient_on():
    x, soap = random_tree(0, [(5,), ()]), optim.SOAP()
    adamw = optim.AdamW(soap.learning_rate, soap.betas)
    assert_close(stepped(soap, x, range(6)), in_numpy(stepped(adamw, x, range(1, 6))), 1e-6)


def test_shampoo_gives_a_vector_the_steps_of_adam():
    x, adam = random_tree(0, [(5,), ()]), optim.Adam(0.1, (0.9, 0.99))
    expected = in_numpy(stepped(adam, x, range(6)))
    assert_close(stepped(optim.Shampoo(0.1), x, range(6)), expected, 1e-6)


@pytest.mark.parametrize(("name", "value"), [("batch_axes", 1), ("max_precondition_dim", 3)])
def test_the_layout_cannot_change_once_there_is_state(make, name, value):
    run = Beside(make(), random_tree(0, [(4, 2, 2)])).step(2)
    with pytest.raises(ValueError, match=r"(left|right)_.* for parameter 'w0'"):
        setattr(run.optimizer, name, value)
    run.step(2).check()


def test_a_derivative_through_a_decomposition_is_refused(make):
    x = random_tree(0, [(2, 2)])["w0"]

    def two_steps(g):
        optimizer = make()
        return optimizer.apply_gradients(g, optimizer.apply_gradients(g, x)).sum()

    with pytest.raises(ValueError, match=r"Not implemented for (Eigh|QRF)"):
        mx.grad(two_steps)(x)


@pytest.mark.parametrize("kind", [refopt.Shampoo, refopt.SOAP])
def test_a_period_must_be_a_positive_whole_number(kind):
    with pytest.raises(ValueError, match="precondition_frequency must lie in"):
        kind(precondition_frequency=0)


def test_shampoo_refuses_a_cautious_decay_that_would_enter_its_statistics():
    with pytest.raises(ValueError, match="cautious_decay needs decoupled_decay"):
        optim.Shampoo(cautious_decay=True, decoupled_decay=False)


def test_an_infinite_element_stays_and_spoils_nothing(make):
    x = random_tree(0, SHAPES)
    x["w0"][0, 0] = -mx.inf
    run = Beside(make(weight_decay=0.5), x).step(4).check()
    assert (~mx.isfinite(run.parameters["w0"])).sum() == 1
