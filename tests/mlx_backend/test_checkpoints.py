import subprocess
import sys
import warnings

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_map

import mlx_backend as optim
import refopt
from tests.mlx_backend import resume
from tests.mlx_backend.helpers import module, network, ones_for, snapshot, stepper
from tests.refopt.test_records import FORMAT_1
from tests.support import same_bits


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_in_a_new_process(tmp_path):
    expected = []
    for number in range(len(resume.RUNS)):
        optimizer, parameters = resume.start(number)
        resume.train(optimizer, parameters, range(10))
        optimizer.save(tmp_path / str(number), parameters)
        resume.train(optimizer, parameters, range(10, 20))
        expected.append(optimizer.checkpoint(parameters))
    subprocess.run([sys.executable, "-W", "error", "-m", resume.__name__, tmp_path], check=True)
    assert [
        run
        for i, run in enumerate(resume.RUNS)
        if not same_bits(refopt.load(tmp_path / str(i)), expected[i])
    ] == []


@pytest.mark.parametrize("with_model", [False, True])
def test_loading_reaches_a_step_that_was_compiled_before(tmp_path, with_model):
    def build():
        return optim.Adam(
            0.1,
            max_grad_norm=1.0,
            groups=[optim.Group(optim.not_a_matrix, optim.Lion, lr_scale=0.1)],
        )

    model, optimizer, resumed, second = network(), build(), network(1), build()
    step, _ = stepper(second, resumed, compiled=True)
    step(), step(), step()
    optimizer.update(model, model.parameters())
    optimizer.save(tmp_path / "run", model if with_model else None)
    if not with_model:
        resumed.update(model.parameters())
    with warnings.catch_warnings(action="error"):
        second.load(tmp_path / "run", resumed if with_model else None)
    step(), optimizer.update(model, ones_for(model))
    assert same_bits(second.checkpoint(resumed), optimizer.checkpoint(model))


def test_saved_hyperparameters_apply_unless_ones_own_are_kept(tmp_path):
    model, saved = network(), optim.AdamW.like("keras", 0.1, betas=(0.5, 0.6))
    saved.update(model, ones_for(model))
    saved.save(tmp_path / "run", model, precision="half")
    with pytest.warns(
        match=r"learning_rate is 0.1, not 0.2; .*betas is \(0.5, 0.6\), not \(0.9, 0.999\)"
    ):
        (taken := optim.AdamW(0.2)).load(tmp_path / "run", model)
    (kept := optim.AdamW(0.2)).load(tmp_path / "run", model, keep_hyperparameters=True)
    assert (taken.betas, taken.dialect, kept.betas, kept.step) == (
        (0.5, 0.6),
        "keras",
        (0.9, 0.999),
        1,
    )
    assert [o.learning_rate.item() for o in (taken, kept)] == pytest.approx([0.1, 0.2])
    assert kept.checkpoint().state.parameters["layers.0.bias"].exp_avg.dtype == np.float32


def test_a_run_moves_to_the_reference_and_back(tmp_path):
    model, optimizer = (
        network(),
        optim.AdamW(
            0.1, max_grad_norm=1.0, groups=[optim.Group(optim.not_a_matrix, weight_decay=0.0)]
        ),
    )
    optimizer.update(model, model.parameters())
    optimizer.save(tmp_path / "run", model)
    saved = refopt.load(tmp_path / "run")
    wide = tree_map(lambda x: x.astype(float), saved.parameters)
    parameters, state = saved.optimizer.step(wide, tree_map(np.ones_like, wide), saved.state)
    refopt.save(tmp_path / "run", refopt.Checkpoint.of(saved.optimizer, parameters, state))
    with pytest.warns(match="groups"):
        (second := optim.AdamW(0.1, max_grad_norm=1.0)).load(
            tmp_path / "run", resumed := network(1)
        )
    second.update(resumed, ones_for(model))
    optimizer.update(model, ones_for(model)), optimizer.update(model, ones_for(model))
    for name in ("weight", "bias"):
        np.testing.assert_allclose(
            np.array(resumed.layers[0][name]),
            np.array(model.layers[0][name]),
            atol=1e-6,
            strict=True,
        )


@pytest.mark.parametrize(
    ("optimizer", "shapes", "keep", "cause"),
    [
        (optim.Lion(), {"a": 2, "b": 2}, False, "state of Adam, but this optimizer is Lion"),
        (optim.Adam(), {"a": 2, "b": 3}, False, r"'b' has shape \(2,\) there, \(3,\)"),
        (optim.Adam(amsgrad=True), {"a": 2, "b": 2}, True, "max_exp_avg_sq"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(tmp_path, optimizer, shapes, keep, cause):
    saved, other = optim.Adam(), module(a=mx.zeros(2), b=mx.zeros(2))
    saved.update(other, ones_for(other))
    saved.save(tmp_path / "run.cbor", other)
    model = module(**{name: mx.ones(size) for name, size in shapes.items()})
    optimizer.update(model, ones_for(model))
    before = snapshot([model.parameters(), optimizer.state])
    for given in (model, None):
        with pytest.raises(refopt.RecordError, match=f"run.cbor: .*{cause}"):
            optimizer.load(tmp_path / "run.cbor", given, keep_hyperparameters=keep)
    assert same_bits(snapshot([model.parameters(), optimizer.state]), before)


def test_a_run_of_format_1_goes_on():
    model, optimizer = module(w=mx.zeros((2, 4)), b=mx.zeros(2)), optim.AdamW()
    with pytest.warns(match="state_dtype is int8"):
        optimizer.load(FORMAT_1 / "run.cbor", model)
    optimizer.update(model, ones_for(model))
    assert (optimizer.step, model.w.dtype) == (2, mx.bfloat16)
    assert model.b.tolist() == pytest.approx([0.9, 0.9], abs=1e-6)


def test_saving_copies_no_array(tmp_path):
    model, optimizer = module(layers=[mx.ones((300, 300)) for _ in range(9)]), optim.Adam()
    optimizer.update(model, ones_for(model))
    mx.eval(model.state, optimizer.state)
    mx.synchronize()
    mx.reset_peak_memory()
    resident = mx.get_active_memory()
    optimizer.save(tmp_path / "run", model)
    assert mx.get_peak_memory() - resident < model.layers[0].nbytes


def test_a_checkpoint_keeps_its_values_when_the_model_is_edited():
    model = module(w=mx.ones((64, 64)) * 2)
    kept = optim.SGD().checkpoint(model)
    model.w *= 0
    mx.eval(model.state)
    assert np.all(kept.parameters["w"] == 2)


def test_a_resumed_run_packs_and_so_sums_as_before(tmp_path):
    mx.random.seed(0)
    parameters, (first, second) = (
        {k: mx.random.normal((n,)) for k, n in zip("abc", (50, 70, 90), strict=True)},
        (optim.SGD(0.1, max_grad_norm=1.0) for _ in range(2)),
    )
    for paths in ("b", "ac"):
        first.apply_gradients({path: parameters[path] for path in paths}, parameters)
    first.save(tmp_path / "run")
    second.load(tmp_path / "run")
    for _ in range(20):
        gradients = tree_map(lambda x: mx.random.normal(x.shape), parameters)
        assert same_bits(
            *(snapshot(o.apply_gradients(gradients, parameters)) for o in (first, second))
        )


def test_predicates_see_the_dtype_on_loading_and_a_changed_one_is_reported(tmp_path):
    def build(dtype):
        return optim.SGD(0.5, groups=[optim.Group(lambda _, x: x.dtype == dtype, lr_scale=0)])

    model, saved, kept = (
        module(a=mx.ones(2), b=mx.ones(2, mx.bfloat16)),
        build(mx.bfloat16),
        build(mx.bfloat16),
    )
    saved.update(model, ones_for(model))
    saved.save(tmp_path / "run")
    kept.load(tmp_path / "run", keep_hyperparameters=True)
    kept.update(model, ones_for(model))
    assert (model.a[0], model.b[0]) == (0, 1)
    with pytest.warns(match="'a' stays in the group"):
        build(mx.float32).load(tmp_path / "run")
