"""A generated kernel computes what its function does in MLX."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_backend.kernels import norms
from mlx_backend.kernels.device import CPU, SIMULATOR
from mlx_backend.kernels.generator import expressions
from mlx_backend.kernels.generator.kernel import Kernel, Operand, Role
from mlx_backend.kernels.generator.program import traced
from mlx_backend.kernels.self_check import checked_launch
from tests.mlx_backend.helpers import on

every_launcher = pytest.mark.parametrize("launcher", [CPU, SIMULATOR], ids=lambda each: each.name)
EDGES = [
    0.0,
    -0.0,
    0.5,
    -0.5,
    1.0,
    1.5,
    2.5,
    -0.999,
    1e-6,
    -3e-12,
    20.0,
    1e30,
    np.inf,
    -np.inf,
    np.nan,
]


def bits(a):
    return a.view(mx.uint32)


OPERATIONS = {
    "arithmetic": lambda a, b: (a + b) * (a - b) / -mx.square(b),
    "abs_and_sign": lambda a, b: mx.abs(a) * mx.sign(mx.where(b == b, b, 0)),
    "maximum": mx.maximum,
    "minimum": mx.minimum,
    "order": lambda a, b: (
        (a < b) + 2.0 * (a <= b) + 4.0 * (a > b) + 8.0 * (a >= b) + 16.0 * (a != b)
    ),
    "bits": lambda a, b: ((bits(a) & bits(b)) >> 3 | (bits(a) ^ 7) << 29) // 5 % 1001,
    "roots": lambda a, b: mx.sqrt(a) + mx.rsqrt(b),
    "round": lambda a, _: mx.round(a),
    "floor": lambda a, _: mx.floor(a),
    "ceil": lambda a, _: mx.ceil(a),
    "logic": lambda a, b: 1.0 * mx.logical_or(mx.logical_and(a > 0, ~(b > 0)), b > 1),
    "power": mx.power,
    "exp": lambda a, _: mx.exp(a),
    "log": lambda a, _: mx.log(a),
    "sigmoid": lambda a, _: mx.sigmoid(a),
    "tanh": lambda a, _: mx.tanh(a),
    "expm1": lambda a, _: mx.expm1(a),
    "log1p": lambda a, _: mx.log1p(a),
    "sinh": lambda a, _: mx.sinh(a),
    "infinite_constant": lambda a, _: mx.where(a > 0, mx.inf, mx.nan),
}


def kernel_of(function, width=16, **dtypes):
    operands = {name: Operand(Role.SEPARATE, dtype) for name, dtype in dtypes.items()}
    return Kernel("test", function, operands, width, example=None)


EVERYTHING = kernel_of(
    lambda given, _: {name: f(given["a"], given["b"]) for name, f in OPERATIONS.items()},
    a=mx.float32,
    b=mx.float32,
)


@every_launcher
def test_every_expression_agrees_with_mlx_at_the_edges(launcher):
    a, b = (mx.array(grid.ravel()) for grid in np.meshgrid(EDGES, EDGES))
    with mx.stream(mx.cpu):
        got = launcher.launch(EVERYTHING, [a.shape])({"a": [a], "b": [b]})
        for name, operation in OPERATIONS.items():
            expected = np.array(operation(a, b))
            np.testing.assert_allclose(got[name], expected, 2e-6, 1e-37, err_msg=name, strict=True)


def test_those_operations_reach_every_expression():
    def texts(value):
        return {value.text}.union(*map(texts, value.operands))

    used = set().union(*(texts(output.value) for output in traced(EVERYTHING).values()))
    assert used >= {*expressions.EXPRESSIONS.values(), *expressions.UNSIGNED_EXPRESSIONS.values()}


@every_launcher
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_conversions_are_right_for_every_16_bit_float_and_between_them(launcher, name):
    dtype, every = getattr(mx, name), np.arange(1 << 16, dtype=np.uint16)
    wide = every.view(name).astype("f")
    with np.errstate(all="ignore"):
        middle = wide / 2 + np.roll(wide, 1) / 2
        near = np.stack(
            [wide, middle, np.nextafter(middle, 0), np.nextafter(middle, np.inf), wide * 2]
        )
        rounded = near.astype(name).astype("f")
    widen = kernel_of(lambda given, _: {"out": given["a"].astype(mx.float32)}, 256, a=dtype)
    narrow = kernel_of(lambda given, _: {"out": given["a"].astype(dtype)}, 256, a=mx.float32)
    with mx.stream(mx.cpu):
        got = launcher.launch(widen, [every.shape])({"a": [mx.array(every).view(dtype)]})["out"]
        assert np.array_equal(got, wide, equal_nan=True)
        got = launcher.launch(narrow, [near.shape])({"a": [mx.array(near)]})["out"]
        assert np.array_equal(got.astype(mx.float32), rounded.ravel(), equal_nan=True)


def standardized(given, at):
    centred = given["a"] - given["a"].sum(-1, keepdims=True) / 1000
    spread = mx.square(centred).sum(-1, keepdims=True)
    return {
        "a": centred / (1 + spread) + at.element,
        "rows": spread + at.row + 9 * at.member + at.tag,
    }


STANDARDIZING = {width: kernel_of(standardized, width, a=mx.float32) for width in (3, 10, 64, 300)}


@every_launcher
@given(st.sampled_from(list(STANDARDIZING)), st.lists(st.integers(8, 1500), min_size=1, max_size=9))
def test_members_of_any_sizes_find_their_rows(launcher, width, sizes):
    kernel, shapes = STANDARDIZING[width], [(size,) for size in sizes]
    with mx.stream(mx.cpu):
        inputs, tags = {"a": [mx.random.normal(shape) for shape in shapes]}, sizes[::-1]
        launch = launcher.launch(kernel, shapes)
        got, expected = (
            launch(inputs, launch.tagged(tags)),
            kernel.as_graph(shapes, inputs, mx.array(tags)),
        )
        assert [a.shape for a in got["a"]] == shapes
        np.testing.assert_allclose(np.concatenate(got["a"]), expected["a"], rtol=1e-6, atol=1e-5)
        np.testing.assert_allclose(got["rows"], expected["rows"], rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a - a.sum(),
        lambda a: a - a.sum(0, keepdims=True),
        lambda a: a - a.max(-1, keepdims=True),
        lambda a: a @ a.T @ a,
        lambda a: a[:, ::-1],
        lambda a: mx.cumsum(a, -1),
        lambda a: (a.reshape(16, -1) * a.sum(-1)).reshape(a.shape),
        lambda a: a * mx.array([1.0] * 16),
        lambda a: (a.astype(mx.bfloat16) * 3).astype(mx.float32),
        lambda a: a.astype(mx.int32) // 3,
    ],
)
def test_a_function_that_is_no_work_on_rows_gets_no_kernel(function):
    kernel = kernel_of(lambda given, _: {"a": function(given["a"])}, a=mx.float32)
    assert checked_launch(CPU, kernel, [(16,)]) is None


@pytest.mark.parametrize("device", ["cpu", "graph", "metal-simulator"])
def test_norms_of_many_and_of_long_arrays_in_any_dtype(device):
    sizes = [1_100_003, 1024, 1025, *range(70)]
    dtypes = [mx.float32, mx.bfloat16, mx.float16]
    with on(device):
        launcher = {"cpu": CPU, "metal-simulator": SIMULATOR}.get(device)
        arrays = [mx.random.normal((n,)).astype(dtypes[i % 3]) for i, n in enumerate(sizes)]
        each = [np.linalg.norm(np.array(a.astype(mx.float32), float)) for a in arrays]
        assert norms.joint_norm(arrays, launcher).item() == pytest.approx(
            np.linalg.norm(each), 3e-7
        )
        alike = [0, 12, 15, 72]
        got = norms.norm_of_each([arrays[i] for i in alike], launcher)
        np.testing.assert_allclose(got, np.take(each, alike), rtol=3e-7)
