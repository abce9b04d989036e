"""Walks the graph that Metal would get, for what it lacks and for its cost. No Metal runs."""

from functools import partial

import mlx.core as mx
import pytest

import mlx_backend as optim
from mlx_backend.kernels.counting import cost_of, cost_of_step, metal_graph
from refopt.registry import rules
from refopt.tree_values import has_tree_values
from refopt.trees import flatten
from tests.mlx_backend.helpers import packed
from tests.support import (
    DECOMPOSING,
    ELEMENTWISE,
    EUCLIDEAN,
    RIEMANNIAN,
    rate_for,
    settings_for,
    takes_row_gradients,
    takes_state_dtype,
)

CPU_ONLY = {"QRF", "SVD", "Inverse", "Cholesky", "LUF", "Eig", "Eigh"}
ONE_PASS = [name for name in ELEMENTWISE if not has_tree_values(rules()[name]())]
CURVED = [optim.Sphere(), optim.PoincareBall(), optim.Lorentz(), optim.Stiefel(), optim.Grassmann()]


def lacking_on_metal(function, *arrays):
    """Reading a value inside `function` raises, since the arrays are traced."""
    primitives, found = metal_graph(function, *arrays), set()
    assert primitives
    for node in primitives:
        dtypes = [array[2] for array in node["inputs"] + node["outputs"]]
        found |= {node["name"]} & CPU_ONLY | ({"float64"} if mx.float64 in dtypes else set())
        if node["name"].startswith("Scatter") and node["outputs"][0][2].size == 8:
            found.add("64-bit scatter")
        if node["name"] == "CustomKernel" and node["arguments"][1].count("[[buffer(") > 31:
            found.add("over 31 buffers")
    return found


def lacking_in_step(optimizer, x, sparse=False):
    def steps(x, indices):
        parameters = {"a": x, "b": x * 1}
        for _ in range(2):
            gradients = {"a": optim.RowGradient(indices, x[:2]) if sparse else x, "b": x}
            parameters = optimizer.apply_gradients(gradients, parameters)
        return list(flatten([parameters, packed(optimizer)]).values())

    return lacking_on_metal(steps, x, mx.array([0, 1], mx.int64))


@pytest.mark.parametrize("name", EUCLIDEAN)
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("limit", ["max_grad_norm", "max_tensor_norm", "max_grad_value"])
def test_euclidean_steps(name, dtype, limit):
    optimizer = getattr(optim, name)(
        rate_for(name, optim.cosine_decay(0.1, 9)), **settings_for(name), **{limit: 1.0}
    )
    lacking = lacking_in_step(optimizer, mx.ones((4, 2), dtype), sparse=takes_row_gradients(name))
    assert lacking <= ({"Eigh", "QRF"} if name in DECOMPOSING else set())  # on the CPU's stream


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_narrow_steps(state_dtype):
    assert not lacking_in_step(
        optim.AdamW(state_dtype=state_dtype, rounding="stochastic"), mx.ones((4, 2), mx.bfloat16)
    )


@pytest.mark.parametrize("manifold", CURVED, ids=str)
def test_riemannian_steps_and_maps(manifold):
    x = manifold.random((4, 2))
    for name in RIEMANNIAN:
        optimizer = getattr(optim, name)(
            **settings_for(name) | {"manifold": manifold, "stabilize": 3}
        )
        assert not lacking_in_step(optimizer, x, sparse=manifold.spec.POINT_AXES == 1)
    for function in (manifold.distance, manifold.exp, manifold.log):
        assert not lacking_on_metal(mx.grad(lambda a, b: function(a, b).sum()), x, x * 1)


def test_twiddles_and_rotary():
    w, rope = optim.butterfly.exact_twiddles(4), optim.RotaryEncoding(4, pairing="halves")
    for method in ("sgd", "adam", "diag_precond", "gauss_newton"):
        assert not lacking_in_step(optim.Twiddle(0.1, method, grad_clip=1.0), w)
    assert not lacking_on_metal(optim.butterfly.loss_gradient, w, w * 1, mx.ones((2, 4)))
    assert not lacking_on_metal(mx.grad(optim.butterfly.loss), w, w * 1, mx.ones((2, 4)))
    assert not lacking_on_metal(rope, mx.ones((2, 3, 4)), mx.array([1, 2]))


def without_custom_gradient(function):
    """MLX cannot export a graph that has one, and a step takes no gradients."""
    function.vjp = lambda gradient: gradient
    return function


def test_the_walk_finds_the_named_exceptions(monkeypatch):
    monkeypatch.setattr(mx, "custom_function", without_custom_gradient)
    assert lacking_in_step(optim.RiemannianSGD(manifold=optim.Stiefel("qr")), mx.eye(2)) == {"QRF"}
    assert lacking_in_step(optim.RiemannianSGD(manifold=optim.SPD()), mx.eye(2)) == {"Eigh"}
    with mx.stream(mx.cpu):
        assert lacking_on_metal(lambda x: x.astype(mx.float64), mx.ones(1)) == {"float64"}


def cost_per_tensor(make, x):
    """Dispatches, and bytes as a multiple of reading and writing each array once."""
    few, more = (cost_of_step(make(), [x * 1 for _ in range(count)]) for count in (2, 4))
    (optimizer := make()).init(x)
    state = sum(array.nbytes for array in flatten(packed(optimizer)["packs"]).values())
    least = 2 * state + 3 * x.nbytes
    return (more.dispatches - few.dispatches) / 2, (more.bytes_moved - few.bytes_moved) / 2 / least


@pytest.mark.parametrize(
    ("name", "state_dtype"),
    [(n, s) for n in ONE_PASS for s in (None, "bfloat16", "int8") if takes_state_dtype(n, s)],
)
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("rounding", ["residual", "stochastic"])
def test_a_large_tensor_is_one_dispatch_at_the_least_bytes(name, dtype, state_dtype, rounding):
    settings = settings_for(name) | {"state_dtype": state_dtype, "rounding": rounding}
    make, x = partial(getattr(optim, name), **settings), mx.ones((1100, 1001), dtype)
    assert cost_per_tensor(make, x) == pytest.approx((1, 1), abs=0.001)


@pytest.mark.parametrize("manifold", CURVED[:3], ids=str)
@pytest.mark.parametrize("name", RIEMANNIAN)
def test_so_is_a_table_of_points(name, manifold):
    settings = {"momentum": 0.9, "nesterov": True} if name.endswith("SGD") else {}
    make = partial(getattr(optim, name), manifold=manifold, stabilize=9, **settings)
    assert cost_per_tensor(make, manifold.random((110_000, 10))) == pytest.approx((1, 1), abs=0.001)


@pytest.mark.parametrize("name", ONE_PASS)
def test_the_add_ons_add_no_dispatch_for_a_tensor(name):
    settings = settings_for(name) | {"ema": 0.99, "lookahead": (5, 0.5), "maximize": True}
    settings |= {"cautious": True, "cautious_decay": hasattr(rules()[name], "weight_decay")}
    plain, more = (partial(getattr(optim, name), **own) for own in (settings_for(name), settings))
    x = mx.ones((1100, 1001))
    assert cost_per_tensor(more, x) == pytest.approx(cost_per_tensor(plain, x), abs=0.001)


@pytest.mark.parametrize("settings", [{}, {"ema": 0.99, "cautious": True}], ids=str)
def test_a_sum_over_the_tree_adds_one_dispatch_and_a_copy_for_each_term(settings):
    make = partial(optim.Prodigy, **settings)
    assert cost_per_tensor(make, mx.ones((2200, 1001)))[0] == 1 + 1 + 2


def test_clipping_adds_one_read_of_each_gradient():
    make, x = partial(optim.AdamW, max_grad_norm=1.0), mx.ones((1100, 1001))
    assert cost_per_tensor(make, x) == pytest.approx((1, 32 / 28), abs=0.001)


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({}, 405 // 6),
        ({"max_grad_norm": 1.0}, 85),
        ({"state_dtype": "int8", "amsgrad": True, "max_tensor_norm": 1.0}, 430),
    ],
    ids=str,
)
def test_small_tensors_of_all_different_shapes_share_dispatches(settings, most):
    xs = [mx.ones((4 + i % 13, 300 + i)) for i in range(400)]
    assert cost_of_step(optim.AdamW(**settings), xs).dispatches <= most


def test_each_new_parameter_is_an_array_of_its_own():
    """A view would keep its whole pack alive, and could be misaligned."""

    def step(*xs):
        return optim.SGD().apply_gradients(list(xs), list(xs))

    *_, kernel = metal_graph(step, mx.ones(10), mx.ones((16, 16)))
    assert kernel["name"] == "CustomKernel"
    assert [shape for _, shape, _ in kernel["outputs"]][:2] == [(10,), (16, 16)]


def test_a_stack_is_gathered_with_few_dispatches():
    few, many = (
        cost_of_step(optim.Muon(), [mx.ones((8, 16)) * 1 for _ in range(count)])
        for count in (9, 87)
    )
    # For the parameters and for the gradients: three kernels and a copy of each, in place of one.
    assert many.dispatches - few.dispatches == 2 * 5


def test_a_rows_step_reads_the_tables_in_its_one_kernel():
    def step(x, indices):
        optimizer = optim.RiemannianAdam(manifold=optim.PoincareBall())
        return optimizer.apply_gradients(optim.RowGradient(indices, x[:2]), x)

    graph = metal_graph(step, mx.zeros((77, 5)), mx.array([0, 1]))
    (kernel,) = (node for node in graph if node["name"] == "CustomKernel")
    assert [shape for _, shape, _ in kernel["inputs"] if 77 in shape] == [(77, 5), (77, 5), (77, 1)]


@pytest.mark.parametrize("pairing", ["halves", "adjacent"])
@pytest.mark.parametrize("offset", [10**7, mx.array(3), mx.array([1, 2])], ids=str)
def test_rotary_encoding_is_one_dispatch(pairing, offset):
    rope = optim.RotaryEncoding(8, pairing=pairing)
    graph = metal_graph(
        lambda x: rope(x.swapaxes(1, 2), offset), mx.ones((2, 5, 3, 12), mx.bfloat16)
    )
    assert cost_of(graph).dispatches == 1
