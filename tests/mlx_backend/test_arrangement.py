"""Packs, kernels, threads and updates in place are there for speed, and must change no value."""

import sys
import threading
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
from mlx_backend.engine import cpu
from mlx_backend.kernels.dtypes import to_numpy
from refopt.trees import flatten
from tests.mlx_backend.helpers import module, on, ones_for, packed

NARROW = {"state_dtype": "int8", "rounding": "stochastic"}


def run(optimizer, parameters):
    """The bits of every parameter and of its state, after three steps."""
    for _ in range(3):
        gradients = {path: mx.sin(50 * x) for path, x in parameters.items()}
        parameters = optimizer.apply_gradients(gradients, parameters)
    states = optimizer.checkpoint().state.parameters
    return {
        path: [
            to_numpy(x).tobytes(),
            *(np.asarray(a).tobytes() for a in flatten(states[path].into_item()).values()),
        ]
        for path, x in parameters.items()
    }


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("settings", [{}, NARROW, {"state_dtype": "bfloat16"}], ids=str)
@pytest.mark.slow
def test_kernels_and_the_graph_give_the_same_bits(settings, dtype):
    shapes = [(70_001,), (), (3,), (2, 50), (2, 50), (7, 41)]
    parameters = {str(i): mx.random.normal(shape).astype(dtype) for i, shape in enumerate(shapes)}
    results = {}
    for device in ("graph", "cpu", "metal-simulator"):
        # Without bias correction, no step takes a function that devices round in their own ways.
        with on(device):
            optimizer = optim.AdamW(0.01, bias_correction=False, **settings)
            results[device] = run(optimizer, parameters)
        assert optimizer.kernels == device
    assert results["cpu"] == results["graph"] == results["metal-simulator"]


@pytest.mark.parametrize("device", ["cpu", "graph", "metal-simulator"])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_a_packed_parameter_steps_as_it_would_alone(device, dtype):
    shapes = [(2, 3)] * 33 + [()] * 3 + [(n,) for n in range(1, 12)]
    parameters = {str(i): mx.random.normal(s).astype(dtype) for i, s in enumerate(shapes)}
    with on(device):
        together = run(optimizer := optim.AdamW(0.01), parameters)
        assert len(packed(optimizer)["packs"]) < 12
        for path in list(parameters)[30:]:
            assert run(optim.AdamW(0.01), {path: parameters[path]})[path] == together[path]


@pytest.mark.parametrize("device", ["cpu", "graph"])
def test_threads_change_no_bit(device, monkeypatch):
    monkeypatch.setattr(cpu, "cores", lambda: 3)
    tables = {name: optim.Sphere().random((9_301, 32)) for name in "ab"}
    first, second = (
        optim.RiemannianAdam(0.01, manifold=optim.Sphere(), max_grad_norm=1.0) for _ in range(2)
    )
    with on(device):
        alone = run(first.to_device(mx.default_stream(mx.cpu)), tables)
        assert run(second.to_device(mx.cpu), tables) == alone


def test_a_run_moves_between_devices_whose_packs_differ():
    parameters = {str(i): mx.random.normal((i + 1,)) for i in range(40)}
    moving, staying = (optim.AdamW(0.01, bias_correction=False) for _ in range(2))
    for device in ("cpu", "metal-simulator", "graph", "metal-simulator"):
        with on(device):
            got = run(moving, parameters)
        with on("cpu"):
            assert got == run(staying, parameters)


@pytest.mark.parametrize("device", ["cpu", "metal-simulator"])
@pytest.mark.parametrize("side", [3, 300])
def test_views_of_any_strides_and_mixed_gradient_dtypes_step_rightly(device, side):
    def views():
        a = mx.random.normal((side, 2 * side))
        square = a[:, :side]
        return [square, square.T * 1, a[::-1, ::2], mx.broadcast_to(a[0, 0], square.shape)]

    with on(device):
        model, gradients = module(w=views()), [*views()[:0:-1], mx.ones((side, side), mx.float16)]
        expected = np.array(model.w) - np.array(gradients, "f") / 2
        optim.SGD(0.5, 0.9, skip_nonfinite=True).update(model, {"w": gradients})
    assert np.array_equal(model.w, expected)


def test_an_update_in_place_allocates_nothing_and_changes_no_array_that_is_held():
    with on("cpu"):
        model, optimizer = module(w=mx.ones((600, 600))), optim.Adam(0.25)
        gradients = {"w": mx.ones((600, 600))}
        optimizer.update(model, gradients)
        held = [
            model.w,
            model.w[3],
            np.asarray(model.w),
            *flatten(packed(optimizer)["packs"]).values(),
        ]
        before, pending = [np.array(a) for a in held], model.w * 1
        for _ in range(2):
            mx.eval(model.state, optimizer.state, gradients)
            mx.reset_peak_memory()
            resident = mx.get_active_memory()
            optimizer.update(model, gradients)
        assert mx.get_peak_memory() - resident < model.w.nbytes / 10
    assert all(map(np.array_equal, held, before)) and np.array_equal(pending, before[0])
    assert model.w[0, 0].item() == pytest.approx(0.25)


@pytest.mark.parametrize("device", ["cpu", "graph"])
def test_an_interrupt_at_any_line_leaves_a_step_done_or_not_done(device):
    def run_until(line):
        """The model and the state after a step that is interrupted at this line of Python."""
        model, optimizer = module(a=mx.ones(70_000), b=mx.ones(3)), optim.SGD(1.0, 0.5)
        gradients, lines = ones_for(model), iter(range(line))
        optimizer.update(model, gradients)

        def trace(frame, event, _):
            if "mlx_backend" in frame.f_code.co_filename and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            optimizer.update(model, gradients)
        except KeyboardInterrupt:
            interrupted = True
        else:
            interrupted = False
        finally:
            sys.settrace(None)
        states = optimizer.checkpoint().state.parameters
        seen = [(model[k][-1].item(), s.velocity[-1], s.step) for k, s in states.items()]
        return interrupted, (*set(seen), optimizer.step.item())

    outcomes, interrupted, line = set(), True, 0
    with on(device):
        while interrupted:
            (interrupted, outcome), line = run_until(line), line + 3
            outcomes.add(outcome)
    assert outcomes == {((0, 1, 1), 1), ((-1.5, 1.5, 2), 2)}


def test_many_large_tensors_trace_on_a_small_stack():
    parameters = {f"{i:03}": mx.ones(1 << 21) for i in reversed(range(300))}
    results = []

    def trace():
        optimizer = optim.SGD(0.1, 0.9).to_device(mx.default_stream(mx.cpu))
        results.append(mx.compile(lambda p: optimizer.apply_gradients(p, p))(parameters))

    usual = threading.stack_size(1 << 21)
    (thread := threading.Thread(target=trace)).start()
    threading.stack_size(usual)
    thread.join()
    assert list(results[0]) == list(parameters)


@pytest.mark.parametrize("limit", ["max_grad_norm", "max_tensor_norm"])
@pytest.mark.parametrize("size", [40, 64, 100_001])
def test_one_array_can_be_the_gradient_of_two_parameters_in_a_compiled_step(limit, size):
    optimizer, parameters = optim.SGD(1.0, **{limit: 1.0}), [mx.zeros(size), mx.zeros(size)]
    optimizer.init(parameters)

    def step(parameters, g):
        return optimizer.apply_gradients([2 * g] * 2, parameters)

    new = mx.compile(step, optimizer.state, optimizer.state)(parameters, mx.ones(size))
    together = 2 if limit == "max_grad_norm" else 1
    np.testing.assert_allclose(new, np.full((2, size), -((together * size) ** -0.5)), rtol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "metal"])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("rule", ["SGD", "Muon"])
@pytest.mark.slow
def test_a_step_can_be_differentiated_and_mapped(device, dtype, rule):
    def total(g):
        optimizer = getattr(optim, rule)(0.5, 0.5, 0.0, max_grad_norm=8.0)
        xs = [mx.ones(70_000, dtype), mx.ones(9, dtype), mx.ones(9, dtype)]
        for own in (g, 2 * g):  # `mx.compile` can fail on merging the derivatives of equal norms
            xs = optimizer.apply_gradients([own, 2 * own[:9], own[:9]], xs)
        return sum(x[0] for x in xs).astype(mx.float32)

    with on(device):
        g, slope = mx.zeros(70_000), {"SGD": -7, "Muon": -4.75}[rule]
        first = (mx.arange(70_000) == 0).astype(mx.float32)
        assert mx.grad(total)(g + first)[0].item() == pytest.approx(slope)
        assert mx.compile(mx.grad(total))(g + first)[0].item() == pytest.approx(slope)
        assert mx.jvp(total, [g + first], [first])[1][0].item() == pytest.approx(slope)
        assert mx.vmap(total)(mx.stack([g, first])).tolist() == pytest.approx([3, 3 + slope])


def test_the_graph_form_can_be_exported(tmp_path, monkeypatch):
    def total(g):
        return optim.SGD(0.5, 0.9).apply_gradients(g, mx.zeros(9, mx.bfloat16)).sum()

    monkeypatch.setenv("REFOPT_KERNELS", "graph")
    mx.export_function(str(tmp_path / "step.mlxfn"), total, mx.ones(9))
    assert mx.import_function(str(tmp_path / "step.mlxfn"))(mx.ones(9))[0].item() == -4.5


def test_kernels_says_what_ran(monkeypatch):
    def ran(optimizer, x, compiled=False):
        assert optimizer.kernels is None
        (mx.compile if compiled else lambda f: f)(lambda x: optimizer.apply_gradients(x, x))(x)
        return optimizer.kernels

    with mx.stream(mx.cpu):
        x = mx.ones((2, 2))
        multi = optim.MultiOptimizer([optim.Muon(), optim.SGD()], [lambda _, g: g.ndim == 2])
        assert ran(optim.SGD(), x) == ran(multi, [x, x[0]]) == "cpu"
        assert ran(optim.Muon(), x) == ran(optim.SGD(), x.astype(mx.float64)) == "graph"
        assert ran(optim.SGD(), x, compiled=True) == "graph"
        monkeypatch.setenv("REFOPT_KERNELS", "Graph")
        assert ran(optim.SGD(), x) == "graph"
        monkeypatch.setenv("REFOPT_KERNELS", "metal")
        with pytest.raises(ValueError, match="REFOPT_KERNELS must be"):
            ran(optim.SGD(), x)


def test_update_goes_through_what_a_subclass_overrides():
    class Halving(optim.SGD):
        def apply_gradients(self, gradients, parameters):
            return super().apply_gradients({"w": gradients["w"] / 2}, parameters)

    class Positive(type(module())):
        def update(self, parameters, strict=True):
            return super().update({"w": mx.abs(parameters["w"])}, strict)

    plain, positive = module(w=mx.zeros(())), Positive()
    positive.w = mx.zeros(())
    Halving(1.0).update(plain, {"w": mx.ones(())})
    optim.SGD(1.0).update(positive, {"w": mx.ones(())})
    assert (plain.w.item(), positive.w.item()) == (-0.5, 1)
    with mock.patch.object(optimizer := optim.SGD(1.0), "apply_gradients", lambda g, _: g):
        optimizer.update(plain, {"w": mx.array(7.0)})
    assert plain.w.item() == 7


def test_with_to_device_no_work_on_float64_is_left_to_the_default_device(tmp_path):
    """On a Mac the default is the GPU, which refuses even a view of float64."""
    with mx.stream(mx.cpu):
        parameters = {str(i): mx.array([1.0, 2.0 + i], mx.float64) for i in range(3)}
        optimizer = optim.Adam(0.5, max_grad_norm=9.0).to_device(own := mx.new_stream(mx.cpu))
    streams = set()

    def note(frame, event, _):
        if frame.f_code.co_filename.endswith(("fields.py", "packing.py", "graph_form.py")):
            streams.add(repr(mx.default_stream(mx.default_device())))

    sys.setprofile(note)
    try:
        optimizer.init(parameters)
        parameters = optimizer.apply_gradients(parameters, parameters)
        optimizer.amsgrad = True
        optimizer.state = dict(optimizer.state)
        optimizer.save(tmp_path / "run", parameters)
        optimizer.load(tmp_path / "run", parameters)
    finally:
        sys.setprofile(None)
    assert streams == {repr(own)} and parameters["0"].dtype == mx.float64
