"""Each test shows the behaviour of MLX that a workaround is for. If one fails, delete both."""

import io
import subprocess
import sys

import mlx.core as mx
import pytest

from mlx_backend.kernels import workarounds


def nodes(*arrays):
    mx.export_to_dot(text := io.StringIO(), *arrays)
    return [line.split('"')[1] for line in text.getvalue().splitlines() if "[label" in line]


def test_a_small_computation_is_fused_into_the_kernel_that_broadcasts_it():
    def fused(barrier):
        result = mx.compile(lambda x, s: x * barrier(mx.sinh(s)) + x)(mx.ones(9), mx.array(1.0))
        return any("Sinh" in name and "Multiply" in name for name in nodes(result))

    assert fused(lambda a: a) and not fused(workarounds.fusion_barrier)


@pytest.mark.parametrize(
    ("twice", "instead"),
    [
        ("mx.split(a, 2)[i]", "slices(a, 2, 0)[i]"),
        ("mx.linalg.eigh(a)[i]", "mx.linalg.eigh(a + unmerged_zero())[i]"),
    ],
)
def test_compile_crashes_on_equal_operations_with_several_outputs(twice, instead):
    def works(part):
        script = f"""
import mlx.core as mx
from mlx_backend.kernels.workarounds import *
mx.set_default_device(mx.cpu)
part = lambda a, i: {part}
both = lambda a: [(part(a * 2, 0) * 3 + 1) * part(a * 2, 1) for _ in "ab"]
mx.eval(mx.compile(both)(mx.eye(2)))"""
        return not subprocess.run([sys.executable, "-c", script], capture_output=True).returncode

    assert works(instead) and not works(twice)


def test_forward_mode_ignores_the_alpha_of_addmm():
    def slope(function):
        one = mx.ones((1, 1))
        return mx.jvp(lambda a: function(one, a, one), [one], [one])[1][0].item()

    assert slope(lambda *arrays: mx.addmm(*arrays, alpha=-1)) == 1
    assert slope(workarounds.minus_product) == -1


def test_a_split_into_more_than_ten_is_a_node_for_each():
    a, lengths = mx.array([0.0] * 66), list(range(1, 12))
    assert len(nodes(*mx.split(a, [sum(lengths[:i]) for i in range(1, 11)]))) == 11
    assert len(nodes(*(pieces := workarounds.cut(a, lengths)))) == 2
    assert [len(piece) for piece in pieces] == lengths


def test_only_async_eval_tells_that_a_gradient_is_being_taken():
    seen = []

    def probe(x):
        seen.append((workarounds.try_eval(x), workarounds.try_async_eval([x])))
        return x.sum()

    for transformed in (probe, mx.grad(probe), mx.compile(probe), mx.vmap(probe)):
        transformed(mx.ones(2))
    assert seen == [(True, True), (True, False), (False, False), (False, False)]
