import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_backend as optim
import refopt
from mlx_backend.kernels.dtypes import from_numpy, to_numpy
from tests.mlx_backend.helpers import module, on, snapshot, stepper
from tests.support import same_bits


def rows(_, indices):
    return {"table": optim.RowGradient(indices, mx.ones((*indices.shape, 2)))}


@given(
    st.lists(st.lists(st.integers(0, 4), max_size=9), min_size=1, max_size=3),
    st.sampled_from(["float32", "bfloat16"]),
)
def test_any_rows_match_the_reference(batches, dtype):
    rng, limits = np.random.default_rng(0), {"max_grad_norm": 1.0}
    x = rng.standard_normal((5, 2)).astype(dtype)
    got, optimizer = from_numpy(x), optim.AdamW(0.1, **limits)
    reference, state = (
        refopt.Optimizer(refopt.AdamW(0.1), clipping=refopt.Clipping(**limits)),
        refopt.OptimizerState(),
    )
    for batch in batches:
        arrays = np.array(batch, np.int64), rng.uniform(1, 2, (len(batch), 2)).astype("f")
        x, state = reference.step(x, refopt.RowGradient(*arrays), state)
        got = optimizer.apply_gradients(optim.RowGradient(*map(from_numpy, arrays)), got)
    np.testing.assert_allclose(to_numpy(got).astype(float), x.astype(float), atol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "graph", "metal-simulator"])
@pytest.mark.parametrize(
    ("rule", "settings", "shape", "dtype"),
    [
        ("RiemannianAdam", {"manifold": refopt.PoincareBall()}, (9, 5), "float32"),
        ("RiemannianSGD", {"manifold": refopt.Lorentz(), "momentum": 0.5}, (9, 2, 3), "float32"),
        ("RiemannianAdagrad", {"manifold": refopt.Sphere()}, (9, 70), "float32"),
        ("Adam", {"max_tensor_norm": 1.0}, (9,), "float32"),
        ("SGD", {"rounding": "stochastic"}, (9, 2, 3), "bfloat16"),
    ],
)
def test_rows_of_any_shape_step_in_a_kernel(device, rule, settings, shape, dtype):
    rng, optimizer = np.random.default_rng(0), getattr(optim, rule)(0.125, **settings)
    start = settings["manifold"].random(shape, rng) if "manifold" in settings else np.ones(shape)
    x, state = start.astype(dtype), refopt.OptimizerState()
    got = from_numpy(x)
    for indices in ([7, 2, 7, 0], [8], [2, 3, 3, 3, 1]):
        arrays = np.array(indices), (rng.integers(-99, 99, (len(indices), *shape[1:])) / 256)
        x, state = optimizer.settings.step(x, refopt.RowGradient(*arrays), state)
        with on(device):
            got = optimizer.apply_gradients(optim.RowGradient(*map(from_numpy, arrays)), got)
    assert optimizer.kernels == device
    np.testing.assert_allclose(to_numpy(got).astype(float), x.astype(float), atol=2e-6)


@pytest.mark.parametrize("bad", [-1, 4, 2**32])
def test_a_row_out_of_range_raises_plainly_and_is_skipped_when_compiled(bad):
    model, optimizer = module(table=mx.zeros((4, 2))), optim.SGD(1.0, momentum=0.5)
    optimizer.update(model, rows(model, mx.array([0, 0], mx.int64)))
    before = snapshot([model.parameters(), optimizer.state])
    with pytest.raises(IndexError, match=f"'table': row {bad} is out of range"):
        optimizer.update(model, rows(model, mx.array([1, bad], mx.int64)))
    assert same_bits(snapshot([model.parameters(), optimizer.state]), before)
    step, _ = stepper(optimizer, model, True, rows)
    step(mx.array([bad, 2], mx.int64)), step(mx.array([bad, bad], mx.int64))
    assert model.table[:, 0].tolist() == [-2, 0, -1, 0] and optimizer.skipped_rows == 3


@pytest.mark.parametrize(("length", "count"), [(500_000, 9), (5_000_000, 2**14)])
def test_a_plain_step_does_not_copy_the_table_or_touch_the_callers(length, count):
    model, optimizer = module(table=mx.zeros((length, 2))), optim.Adam(0.1)
    kept = model.table
    for _ in range(3):
        mx.eval(model.state, optimizer.state)
        mx.reset_peak_memory()
        resident = mx.get_active_memory()
        optimizer.update(model, rows(model, mx.arange(count)))
    mx.eval(model.state, optimizer.state)
    assert mx.get_peak_memory() - resident < kept.nbytes / 10
    assert not kept.any() and model.table[8, 0].item() == pytest.approx(-0.3)


def test_dense_and_sparse_steps_mix_on_a_packed_table():
    model, optimizer = (
        module(table=mx.zeros((4, 2)), other=mx.zeros((4, 2))),
        optim.SGD(1.0, momentum=0.5),
    )
    dense = {"table": mx.ones((4, 2)), "other": mx.ones((4, 2))}
    for gradients in (dense, dense | rows(model, mx.array([[1]])), dense):
        optimizer.update(model, gradients)
    assert model.table[:2, 0].tolist() == [-2.5, -4.25] and model.other[0, 0] == -4.25


@pytest.mark.parametrize(
    "optimizer",
    [optim.Muon(), optim.Adam(state_dtype="int8"), optim.RiemannianSGD(manifold=optim.Stiefel())],
)
def test_rules_that_tie_rows_together_refuse(optimizer):
    with pytest.raises(ValueError, match="no RowGradient"):
        optimizer.apply_gradients(rows(None, mx.array([0])), {"table": mx.eye(2)})


def test_value_and_row_grad_is_the_dense_gradient_in_rows():
    model, indices = (
        module(embed=nn.Embedding(5, 3), head=nn.Linear(3, 1)),
        mx.array([[4, 1], [4, 0]]),
    )
    value, sparse = optim.value_and_row_grad(
        model, "embed.weight", lambda rows: model.head(rows).square().sum()
    )(indices)
    expected, dense = nn.value_and_grad(
        model, lambda: model.head(model.embed(indices)).square().sum()
    )()
    gradient = sparse["embed"]["weight"]
    assert value == expected and mx.allclose(sparse["head"]["weight"], dense["head"]["weight"])
    assert mx.allclose(
        mx.zeros((5, 3)).at[gradient.indices].add(gradient.values), dense["embed"]["weight"]
    )


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("assigns", [False, True])
def test_many_rows_are_written_in_place_with_the_same_bits(dtype, assigns, monkeypatch):
    start = mx.random.normal((40_000, 2), key=mx.random.key(0)).astype(dtype)
    batches, original = mx.arange(51_000).reshape(3, -1) * 7 % 30_000, snapshot(start)

    def run():
        model, optimizer, seen = module(table=start), optim.AdamW(0.1, max_grad_norm=1.0), []
        for indices in batches:
            gradients = rows(model, indices)
            if assigns:
                optimizer.update(model, gradients)
            else:
                model.update(optimizer.apply_gradients(gradients, model))
            seen.append(optimizer.checkpoint(model))  # which no later step may change
        return seen

    with on("cpu"):
        in_place = run()
        monkeypatch.setattr("mlx_backend.engine.one_step.WORTH_WRITING", 2**31)
        assert same_bits(in_place, run()) and same_bits(snapshot(start), original)
