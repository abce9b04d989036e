"""What an optimizer accepts takes effect, and what goes wrong does not pass unnoticed."""

import gc
import itertools

import mlx.core as mx
import mlx.optimizers
import pytest

import mlx_backend as optim
from tests.mlx_backend.helpers import interrupted, module, on, ones_for, snapshot, stepper
from tests.support import same_bits


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("lr", "Did you mean learning_rate"),
        ("learning_rates", "Did you mean learning_rate"),
        ("beta1", "Did you mean betas"),
        ("max_grad_nrom", "Did you mean max_grad_norm"),
        ("momentum", "AdamW has no setting 'momentum'"),
        ("dialect", "use `like`"),
        ("shard_state", "cannot change"),
        ("groups", "no setter"),
        ("step", "no setter"),
    ],
)
def test_an_attribute_that_would_do_nothing_is_refused(name, words):
    with pytest.raises(AttributeError, match=words):
        setattr(optim.AdamW(), name, "mlx")


def test_other_attributes_are_the_users():
    class Mine(optim.AdamW):
        pass

    optimizer, mine = optim.AdamW(), Mine()
    optimizer.label, mine.momentum = "generator", 0.5
    assert (optimizer.label, mine.momentum) == ("generator", 0.5)
    with pytest.raises(AttributeError, match="set it on the optimizers"):
        optim.MultiOptimizer([optimizer]).weight_decay = 0.1


def test_arguments_that_would_do_nothing_are_refused():
    with pytest.raises(TypeError, match="dialect as `like`"):
        optim.Adam(groups=[optim.Group("w", dialect="mlx")])
    with pytest.raises(ValueError, match="given twice"):
        optim.MultiOptimizer([optim.Adam()] * 2, [optim.not_a_matrix])
    with pytest.raises(ValueError, match="lr_scale would do nothing"):
        optim.Adafactor.like("mlx", groups=[optim.Group("w", lr_scale=0.5)])
    x = {"w": mx.ones(2)}
    with pytest.raises(ValueError, match="group 1 gets no parameter"):
        optim.Adam(groups=[optim.Group(optim.not_a_matrix), optim.Group("w")]).apply_gradients(x, x)
    with pytest.raises(ValueError, match="distributed_group"):
        optim.Adam(distributed_group=mx.distributed.init()).apply_gradients(x, x)


def test_a_filter_that_changed_since_the_save_loses_no_state():
    def build(name):
        return optim.MultiOptimizer([optim.Adam(), optim.Adam()], [lambda path, _: path == name])

    x, saved, loaded = {"a": mx.ones(2), "b": mx.ones(2)}, build("a"), build("b")
    saved.apply_gradients(x, x)
    loaded.restore(saved.checkpoint())
    with pytest.raises(optim.RecordError, match="optimizer 0 has the state of 'a'"):
        loaded.apply_gradients(x, x)


def test_a_good_file_outlasts_nan_in_int8_and_a_tree_that_lacks_a_trained_layer(tmp_path):
    model, optimizer = module(a=mx.ones(2), b=mx.ones(2)), optim.Lion(state_dtype="int8")
    optimizer.update(model, ones_for(model))
    optimizer.save(path := tmp_path / "run", model)
    good = path.read_bytes()
    with pytest.raises(ValueError, match="has trained 'a'"):
        optimizer.save(path, model.freeze(keys="a").trainable_parameters())
    optimizer.update(model, {"b": mx.full(2, mx.nan)})
    with pytest.raises(ValueError, match="NaN"):
        optimizer.save(path)
    assert path.read_bytes() == good


def test_a_load_reaches_a_model_that_the_collector_has_frozen(tmp_path):
    optim.SGD().save(tmp_path / "run", module(w=mx.ones(2)))
    model = module(w=mx.zeros(2))
    gc.freeze()
    try:
        optim.SGD().load(tmp_path / "run", model.trainable_parameters())
    finally:
        gc.unfreeze()
    assert model.w[0] == 1


@pytest.mark.parametrize("argument", [lambda m: m, lambda m: m.parameters()], ids=["module", "all"])
def test_a_compiled_step_follows_freezing_and_reuses_its_traces(argument):
    model, optimizer = module(a=mx.zeros(2), b=mx.zeros(2)), optim.SGD(1.0)
    step, runs = stepper(optimizer, model, compiled=True)
    for frozen in [[], ["a"], ["b"], []] * 5:
        optimizer.init(argument(model.unfreeze().freeze(keys=frozen)))
        step()
    assert (model.a[0], model.b[0]) == (-15, -15)
    assert len(runs) <= (5 if argument(model) is model else 20)


def test_a_trace_of_other_parameters_than_init_got_is_not_reused():
    model, optimizer = module(a=mx.zeros(2), b=mx.zeros(2)), optim.SGD(1.0)
    optimizer.init(model)
    optimizer.update(model, {"b": mx.ones(2)})
    optimizer.init(model)
    step, _ = stepper(optimizer, model.freeze(keys="a"), compiled=True)
    step()
    optimizer.init(model.unfreeze())
    step()
    assert (model.a[0], model.b[0]) == (-1, -3)


def warm_up(peak, delay=0):
    return optim.join_schedules([lambda _: 0.0, optim.linear_schedule(0, peak, 100)], [delay])


@pytest.mark.parametrize("delay", [0, 10])
def test_a_multi_optimizer_keeps_its_ratios_through_a_warm_up_from_zero(delay):
    parts = [optim.Muon(warm_up(0.02, delay)), optim.AdamW(warm_up(3e-4, delay))]
    multi = optim.MultiOptimizer(parts, [optim.not_a_matrix])
    for rate in (0.0, warm_up(1.0), 0.04):
        multi.learning_rate = rate
    assert [part.learning_rate.item() for part in parts] == pytest.approx([0.04, 6e-4])


@pytest.mark.parametrize(
    ("parts", "error"),
    [
        (lambda: [optim.SGD(0.0), optim.SGD(0.5)], ValueError),
        (lambda: [optim.SGD(warm_up(1.0)), optim.SGD(0.5)], ValueError),
        (lambda: [optim.SGD(1.0), mlx.optimizers.SGD(optim.cosine_decay(0.5, 9))], TypeError),
    ],
)
def test_a_multi_optimizer_refuses_a_rate_that_it_cannot_share_out(parts, error):
    multi = optim.MultiOptimizer(parts(), [optim.not_a_matrix])
    with pytest.raises(error):
        multi.learning_rate = 0.25
    assert multi.optimizers[1].learning_rate == 0.5


@pytest.mark.parametrize("device", ["cpu", "metal"])
def test_the_hundredth_skipped_step_in_a_row_raises(device):
    model, optimizer = module(w=mx.ones(2)), optim.SGD(0.5, skip_nonfinite=True)
    with on(device):
        for size in [1.0] * 7 + [mx.nan] * 99 + [1.0] + [mx.inf] * 99:
            optimizer.update(model, {"w": mx.full(2, size)})
        with pytest.raises(FloatingPointError, match="last 100 steps were all skipped"):
            optimizer.update(model, {"w": mx.full(2, mx.nan)})
        optimizer.update(model, {"w": mx.ones(2)})
    assert (model.w[0], optimizer.step, optimizer.skipped_steps) == (-3.5, 9, 199)


def test_watching_for_skips_evaluates_no_recent_step(monkeypatch):
    model, optimizer = module(w=mx.ones(2)), optim.SGD(0.5, skip_nonfinite=True)
    counts, evaluate, ages = [], mx.eval, []

    def noting_age(arrays):
        ages.extend(len(counts) - i for i, c in enumerate(counts) for a in arrays if a is c)
        evaluate(arrays)

    with on("metal"):
        optimizer.update(model, ones_for(model))
        monkeypatch.setattr(mx, "eval", noting_age)
        for _ in range(130):
            optimizer.update(model, ones_for(model))
            counts.append(optimizer.skipped_steps)
    assert min(ages) >= 49


class Overriding(optim.SGD):
    def apply_gradients(self, gradients, parameters):
        return super().apply_gradients(gradients, parameters)


@pytest.mark.parametrize(
    "build",
    [
        lambda: optim.SGD(0.5, 0.5, max_grad_norm=1e6),
        lambda: Overriding(0.5, 0.5),
        lambda: optim.MultiOptimizer(
            [optim.SGD(0.5, 0.5), mlx.optimizers.SGD(0.5, 0.5)], [optim.not_a_matrix]
        ),
    ],
    ids=["plain", "overridden", "multi"],
)
def test_ctrl_c_leaves_an_update_done_or_not_done(build):
    model, optimizer = module(a=mx.zeros(2), b=mx.zeros((256, 256))), build()
    expected_model, expected = module(a=mx.zeros(2), b=mx.zeros((256, 256))), build()
    gradients = ones_for(model)
    optimizer.update(model, gradients)
    for line in itertools.count():
        was_interrupted = interrupted(lambda: optimizer.update(model, gradients), line)
        while expected.step < optimizer.step:
            expected.update(expected_model, gradients)
        assert same_bits(
            snapshot([model.parameters(), optimizer.state]),
            snapshot([expected_model.parameters(), expected.state]),
        )
        if not was_interrupted:
            break
    assert line > 100
