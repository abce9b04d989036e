"""What an optimizer accepts takes effect, and what goes wrong does not pass unnoticed."""

import itertools
import sys

import mlx.core as mx
import mlx.optimizers
import pytest

import mlx_backend as optim
from tests.mlx_backend.helpers import module, on, ones_for, snapshot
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
    x = {"w": mx.ones(2)}
    with pytest.raises(ValueError, match="distributed_group"):
        optim.Adam(distributed_group=mx.distributed.init()).apply_gradients(x, x)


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


def interrupted(action, line):
    """Whether the action came to its line with this number, where Ctrl-C then arrived."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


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
