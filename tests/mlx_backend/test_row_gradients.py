import copy
import operator

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
import pytest
from mlx.utils import tree_map

import mlx_backend as optim
import refopt
from mlx_backend.kernels.dtypes import from_numpy
from refopt.trees import flatten
from tests.mlx_backend.helpers import module, on

PATHS = ["users.weight", "towers.0.tables.1", "again.weight", "users.weight"]
INDICES = [[[4, 1], [4, 0]], [2, 2, 3], [1], 4]


def recommender():
    mx.random.seed(0)
    users = nn.Embedding(5, 3)
    tower = module(tables=[mx.random.normal((2, 3)), mx.random.normal((4, 3))])
    return module(users=users, towers=[tower], again=users, head=nn.Linear(3, 1))


def loss_of(model):
    def loss(rows, scale=1.0):
        score = sum((i + 1) * model.head(own).square().sum() for i, own in enumerate(rows))
        return scale * score + model.towers[0].tables[0].sum()

    return loss


def dense(gradient, length):
    indices, values = gradient.indices, gradient.values
    return mx.zeros((length, *values.shape[indices.ndim :]), values.dtype).at[indices].add(values)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.slow
def test_several_tables_take_the_steps_of_their_dense_gradients(compiled):
    model, twin, optimizer = recommender(), recommender(), optim.SGD(0.125)
    indices = [
        mx.array(own, dtype)
        for own, dtype in zip(INDICES, (mx.int32, mx.uint8, mx.uint64, mx.int8), strict=True)
    ]

    def step(indices):
        value, gradients = optim.value_and_row_grad(model, PATHS, loss_of(model))(indices, scale=2)
        gradients, norm = optim.clip_grad_norm(gradients, 1.0)
        optimizer.update(model, gradients)
        return value, norm

    def dense_loss():
        tables = flatten(twin.parameters())
        return loss_of(twin)([tables[p][i] for p, i in zip(PATHS, indices, strict=True)], 2)

    state, other = [model.state, optimizer.state], optim.SGD(0.125, max_grad_norm=1.0)
    step = mx.compile(step, inputs=state, outputs=state) if compiled else step
    for _ in range(2):
        expected, gradients = nn.value_and_grad(twin, dense_loss)()
        other.update(twin, gradients)
        np.testing.assert_allclose(step(indices), [expected, other.grad_norm], rtol=1e-6)
    for path, x in flatten(twin.parameters()).items():
        np.testing.assert_allclose(flatten(model.parameters())[path], x, atol=1e-6)


def test_a_table_that_is_named_again_gets_one_gradient_under_its_first_name():
    model = recommender()
    gradient_of = optim.value_and_row_grad(model, PATHS, loss_of(model))
    gradients = gradient_of(list(map(mx.array, INDICES)))[1]
    assert gradients["users"]["weight"].indices.tolist() == [4, 1, 4, 0, 1, 4]
    assert gradients["again"]["weight"].values.shape == (0, 3)


def test_narrow_indices_reach_into_a_long_table():
    model = module(table=mx.arange(1000.0))
    value, _ = optim.value_and_row_grad(model, "table", mx.sum)(mx.array([250], mx.uint8))
    assert value == 250


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda model: 1 / 0, ZeroDivisionError, "division"),
        (lambda model: model.again(mx.array([0])), TypeError, "uses the table '.*weight' itself"),
        (lambda model: model.users.as_linear(mx.ones(3)), AttributeError, "uses the table"),
    ],
)
def test_an_error_in_the_loss_leaves_the_model_whole(loss, error, message):
    model = recommender()
    before = flatten(model.parameters())
    with pytest.raises(error, match=message):
        optim.value_and_row_grad(model, PATHS, lambda _: loss(model))(list(map(mx.array, INDICES)))
    after = flatten(model.parameters())
    assert list(after) == list(before) and all(after[path] is before[path] for path in before)


@pytest.mark.parametrize(
    ("paths", "indices", "error", "message"),
    [
        ([], [], TypeError, "a list of paths"),
        ({"table"}, [], TypeError, "a list of paths"),
        (["table", "table"], mx.array([0, 1]), ValueError, "for each of .*, got array"),
        (["table", "table"], [mx.array(0)], ValueError, "for each of .*, got 1"),
        (["table", "typo"], [mx.array(0)] * 2, ValueError, "no trainable parameter 'typo'"),
        ("scale", mx.array(0), ValueError, "'scale' has no rows"),
        ("table", mx.array([0.0]), TypeError, "indices for 'table' must be an mx.array of int"),
    ],
)
def test_a_bad_lookup_is_refused(paths, indices, error, message):
    model = module(table=mx.ones((3, 2)), scale=mx.array(1.0))
    with pytest.raises(error, match=message):
        optim.value_and_row_grad(model, paths, sum)(indices)
    assert model.table.shape == (3, 2)


@pytest.mark.parametrize(
    ("device", "compiled"), [("cpu", False), ("graph", False), ("metal", False), ("cpu", True)]
)
def test_clipping_sums_repeated_rows_as_the_optimizers_do(device, compiled):
    indices, values = np.array([[2, 0], [2, 2]]), np.array([[1, 2], [3, -1]], "f")[..., None]
    x, bias = {"table": np.zeros((3, 1), "f"), "bias": np.zeros(1, "f")}, np.array([6], "f")
    reference = refopt.Optimizer(refopt.SGD(1.0), clipping=refopt.Clipping(max_grad_norm=3.5))
    given = {"table": refopt.RowGradient(indices, values), "bias": bias}
    expected, state = reference.step(x, given, refopt.OptimizerState())

    def step(indices, values, bias):
        gradients = {"table": optim.RowGradient(indices, values), "bias": bias}
        clipped, norm = optim.clip_grad_norm(gradients, 3.5)
        start, clipping = tree_map(mx.array, x), optim.SGD(1.0, max_grad_norm=3.5)
        new = optim.SGD(1.0).apply_gradients(clipped, start)
        return [new, clipping.apply_gradients(gradients, start)], [norm, clipping.grad_norm]

    with on(device):
        arrays = map(from_numpy, (indices, values, bias))
        results, norms = (mx.compile(step) if compiled else step)(*arrays)
    np.testing.assert_allclose([*norms, state.grad_norm], 7, rtol=1e-6)  # of (3, 2, 6)
    for new in results:
        for path in x:
            np.testing.assert_allclose(new[path], expected[path], rtol=1e-6)


@pytest.mark.parametrize(
    ("indices", "values", "norm"),
    [
        (mx.array([7, 7, 2**30]), mx.array([1, 2, 4], mx.bfloat16), 5),
        (mx.array([0] * 600), mx.ones(600, mx.bfloat16), 600),
        (mx.array([1, 1]), mx.array([3 + 1j, 3j]), 5),
        (mx.array([1, 1]), mx.array([9.0, -9.0]), 0),
        (mx.array([-1, 0]), mx.array([9.0, 2.0]), 2),  # a step never takes a negative row
        (mx.zeros(0, mx.int32), mx.zeros((0, 2)), 0),
    ],
)
def test_the_norm_of_rows(indices, values, norm):
    clipped, got = optim.clip_grad_norm(optim.RowGradient(indices, values), 1.0)
    assert got.item() == pytest.approx(norm) and clipped.indices is indices
    assert mx.allclose(clipped.values, (values / max(norm, 1)).astype(values.dtype))


@pytest.mark.parametrize(
    ("indices", "message"),
    [(mx.array([0]), "does not fit any"), (mx.zeros(2), "integers"), ([0, 1], "mx.array")],
)
def test_clipping_names_a_malformed_row_gradient(indices, message):
    with pytest.raises((TypeError, ValueError), match=f"'table': .*{message}"):
        optim.clip_grad_norm({"table": optim.RowGradient(indices, mx.ones((2, 2)))}, 1.0)


@pytest.mark.parametrize("array", [np.array, mx.array])
def test_row_gradients_accumulate_and_average(array):
    first = {"table": optim.RowGradient(array([[0, 2]]), array([[[1.0], [2.0]]]))}
    second = {"table": optim.RowGradient(array([2]), array([[4.0]]))}
    for mean in (
        tree_map(lambda a, b: (a + b) / 2, first, second),
        tree_map(lambda *gs: sum(gs) * array(0.5), first, second),
        tree_map(lambda a, b: 0.5 * a + -b * -0.5, first, second),
    ):
        assert mean["table"].indices.tolist() == [0, 2, 2]
        assert mean["table"].values.tolist() == [[0.5], [1], [2]]
    assert copy.deepcopy(second)["table"].values.tolist() == [[4]]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda g: g + mx.ones((3, 2)), "only to another one"),
        (lambda g: mx.ones((3, 2)) + g, "RowGradient"),
        (lambda g: np.ones((3, 2)) + g, "only to another one"),
        (lambda g: g + optim.RowGradient(g.indices, mx.ones((1, 3))), "cannot be added"),
        (lambda g: g + optim.RowGradient(mx.zeros(1), g.values), "integers"),
        (lambda g: g * g, "only by one number"),
        (lambda g: g / mx.ones(2), "only by one number"),
        (lambda g: mlx.optimizers.clip_grad_norm([g], 1.0), "RowGradient is no array"),
        (lambda g: nn.average_gradients([g], TwoRanks()), "RowGradient is no array"),
    ],
)
def test_what_needs_a_dense_gradient_says_so(use, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        use(optim.RowGradient(mx.array([0]), mx.ones((1, 2))))


class TwoRanks:
    def size(self):
        return 2


def test_a_multi_optimizer_gives_each_table_to_its_part():
    def is_user(path, _):
        return path == "again.weight"

    model = recommender()
    gradient_of = optim.value_and_row_grad(model, PATHS, loss_of(model))
    gradients, before = gradient_of(list(map(mx.array, INDICES)))[1], model.parameters()
    foreign = optim.MultiOptimizer([optim.SGD(1.0), mlx.optimizers.SGD(1.0)], [is_user])
    with pytest.raises(TypeError, match=r"tables\.1' has a RowGradient, which SGD of mlx"):
        foreign.update(model, gradients)
    assert foreign.step == 0 and model.users.weight is before["users"]["weight"]
    optim.MultiOptimizer([optim.SGD(1.0), optim.SGD(2.0)], [is_user]).update(model, gradients)
    moves = flatten(tree_map(operator.sub, before, model.parameters()))
    for path, rate in zip(PATHS[:2], (1, 2), strict=True):
        expected = rate * dense(flatten(gradients)[path], len(moves[path]))
        np.testing.assert_allclose(moves[path], expected, atol=1e-5)


@pytest.mark.parametrize("path", ["a.tables.0", "b.tables.0"])
def test_the_new_parameters_of_a_shared_table_fit_the_model(path):
    tower = module(tables=[mx.ones((3, 1))])
    model, optimizer = module(a=tower, b=tower), optim.SGD(1.0)
    gradients = optim.value_and_row_grad(model, path, mx.sum)(mx.array([1]))[1]
    model.update(optimizer.apply_gradients(tree_map(operator.add, gradients, gradients), model))
    assert tower.tables[0].flatten().tolist() == [1, -1, 1]
    rows = {"tables": [flatten(gradients)[path]]}
    with pytest.raises(ValueError, match="under one path and no other"):
        optimizer.update(model, {"a": rows, "b": rows})


@pytest.mark.parametrize("device", ["cpu", "metal"])
def test_a_row_gradient_that_left_a_compiled_function_is_explained(device):
    model, optimizer = module(table=mx.ones((3, 2))), optim.SGD(1.0)
    with on(device):
        gradient_of = mx.compile(optim.value_and_row_grad(model, "table", mx.sum), model.state)
        with pytest.raises(RuntimeError, match="cannot return a RowGradient"):
            optimizer.update(model, gradient_of(mx.array([1]))[1])
    assert optimizer.step == 0 and model.table.sum() == 6
