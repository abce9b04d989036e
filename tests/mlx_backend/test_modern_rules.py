"""What the golden cases cannot show of AdaBelief, Adan, AdEMAMix, ScheduleFreeAdamW and Prodigy."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import mlx_backend as optim
import refopt
from tests.mlx_backend.beside import Beside, assert_close, in_numpy, random_tree
from tests.mlx_backend.helpers import on, snapshot
from tests.support import same_bits

EVERYTHING = {
    "AdaBelief": {"eps_root": 1e-3},
    "Adan": {"eps_root": 1e-3},
    "AdEMAMix": {"alpha_warmup": 5, "beta3_warmup": 7},
    "ScheduleFreeAdamW": {"warmup_steps": 5, "r": 0.5},
    "Prodigy": {"d0": 0.05, "d_coef": 4.0, "growth_rate": 1.5, "bias_correction": True},
}
SHAPES = [(3, 4), (70,), ()]
each_rule = pytest.mark.parametrize("name", EVERYTHING)


def built(name, **settings):
    return getattr(optim, name)(0.125, weight_decay=0.25, **EVERYTHING[name], **settings)


def descended(optimizer, parameters, steps, noise=0.5, scale=1.0):
    """The parameters after these steps in a noisy bowl around 3."""
    for step in steps:
        drawn = random_tree(step, [x.shape for x in parameters.values()])
        gradients = {k: scale * (x - 3 + noise * drawn[k]) for k, x in parameters.items()}
        parameters = optimizer.apply_gradients(gradients, parameters)
    return parameters


def shared(optimizer):
    return {name: value.item() for name, value in optimizer.state["tree_values"].items()}


@each_rule
@pytest.mark.parametrize("through", ["file", "flat state"])
def test_a_run_resumes_bit_for_bit(name, through, tmp_path):
    first, second = built(name), built(name)
    midway = descended(first, random_tree(99, SHAPES), range(4))
    if through == "file":
        first.save(tmp_path / "run")
        second.load(tmp_path / "run")
    else:
        mx.save_safetensors(file := tmp_path / "s.safetensors", dict(tree_flatten(first.state)))
        second.state = tree_unflatten(list(mx.load(file).items()))
    ends = [descended(optimizer, midway, range(4, 9)) for optimizer in (first, second)]
    assert same_bits(*map(snapshot, ends))
    assert same_bits(first.checkpoint(), second.checkpoint())
    assert first.kernels != "graph"


@each_rule
def test_an_infinite_element_stays_and_spoils_nothing(name):
    parameters = {"w0": mx.array([1.0, -mx.inf, 0.5])}
    Beside(built(name), parameters).step(4).check()


@each_rule
@pytest.mark.parametrize("rate", [0.0, 0.125])
def test_zero_gradients_without_eps_move_nothing(name, rate):
    optimizer, x = getattr(optim, name)(rate, eps=0.0), mx.ones(3)
    for _ in range(2):
        x = optimizer.apply_gradients(mx.zeros(3), x)
    assert x.tolist() == optimizer.evaluation_parameters(x).tolist() == [1, 1, 1]


@pytest.mark.parametrize("betas", [(0.0, 0.9, 0.99), (0.9, 0.9, 0.0), (0.0, 0.9, 0.0)])
def test_the_warmup_of_beta3_takes_a_decay_of_zero(betas):
    optimizer = optim.AdEMAMix(0.01, betas, beta3_warmup=3)
    Beside(optimizer, random_tree(0, SHAPES)).step(4).check()


def test_schedule_free_refuses_a_first_beta_of_zero():
    with pytest.raises(ValueError, match=r"betas\[0\] must be above 0"):
        optim.ScheduleFreeAdamW(betas=(0, 0.999))


def test_a_schedule_warms_schedule_free_up_as_warmup_steps_does():
    by_setting = optim.ScheduleFreeAdamW(0.5, warmup_steps=4)
    by_schedule = optim.ScheduleFreeAdamW(optim.linear_schedule(0.125, 0.5, 3))
    ends = [descended(o, random_tree(0, SHAPES), range(8)) for o in (by_setting, by_schedule)]
    assert_close(ends[0], in_numpy(ends[1]), 1e-6)


def test_points_at_rate_zero_do_not_count_in_the_average():
    optimizer = optim.ScheduleFreeAdamW(lambda step: 0.5 * (step >= 3), weight_lr_power=0.25)
    descended(optimizer, random_tree(0, SHAPES), range(5))
    assert optimizer.state["w0"]["points_averaged"].item() == 2


def from_a_start_at_zero(optimizer, steps, **settings):
    start = {"w0": mx.zeros(4096)}
    return np.array(descended(optimizer, start, range(steps), **settings)["w0"])


def test_prodigy_keeps_one_d_through_groups_a_late_parameter_and_a_skipped_step():
    groups = [optim.Group("w1", lr_scale=0.5, weight_decay=0.25), optim.Group("w2", lr_scale=0)]
    optimizer = optim.Prodigy(d0=0.01, groups=groups, skip_nonfinite=True)
    run = Beside(optimizer, random_tree(0, [(3, 4), (70,), (), (5,)]))
    slopes = {path: mx.ones_like(x) for path, x in run.parameters.items()}
    run.step(4, without=["w3"], **slopes).check()
    before = shared(optimizer)
    run.step(**slopes | {"w0": mx.full((3, 4), mx.nan)}).check()
    assert shared(optimizer) == before and before["d"] > 0.01
    run.step(3, **slopes).check()
    assert shared(optimizer)["d"] > before["d"]
    for state in run.state.parameters.values():
        assert shared(optimizer) == pytest.approx(
            {k: float(v) for k, v in state.tree_values().items()}, rel=1e-5
        )


def test_prodigy_refuses_groups_that_would_need_different_estimates():
    with pytest.raises(ValueError, match="cannot differ in d_coef"):
        optim.Prodigy(groups=[optim.Group("w1", d_coef=2.0)])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_zero_denominator_or_a_negative_estimate_leaves_d_alone(compiled):
    optimizer = optim.Prodigy(d0=0.25, beta3=0.0, growth_rate=2.0)
    run = Beside(optimizer, {"w0": mx.ones(3)}, compiled)
    for g, sign_of_numerator in ((0.0, 0), (1.0, 0), (-1.0, -1), (0.0, 0)):
        run.step(w0=mx.full(3, g)).check()
        assert np.sign(shared(optimizer)["d_numerator"]) == sign_of_numerator
        assert shared(optimizer)["d"] == run.state.parameters["w0"].d == 0.25


@pytest.mark.parametrize("device", ["cpu", "metal-simulator"])
def test_prodigy_takes_gradients_so_small_that_the_papers_v_would_underflow(device):
    """(d0 · g)² is 1e-42 here. Without eps, no step depends on the scale of the gradients."""
    with on(device):
        usual, tiny = (
            from_a_start_at_zero(optim.Prodigy(eps=0.0), 12, scale=scale) for scale in (1, 2.0**-50)
        )
    assert usual.min() > 1e-3
    np.testing.assert_allclose(tiny, usual, rtol=1e-4)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_prodigy_finds_the_same_d_and_comes_as_close_with_narrow_state(state_dtype):
    full, narrow = optim.Prodigy(), optim.Prodigy(state_dtype=state_dtype)
    errors = [np.std(from_a_start_at_zero(optimizer, 150) - 3) for optimizer in (full, narrow)]
    assert shared(narrow)["d"] == pytest.approx(shared(full)["d"], rel=0.1)
    assert errors[1] == pytest.approx(errors[0], rel=0.1)


@pytest.mark.parametrize("shape", ["linear", "cosine", "1-sqrt"])
@pytest.mark.parametrize("lengths", [(3, 4, 6), (0, 0, 1), (1000, 2**33, 7)], ids=str)
def test_warmup_stable_decay_plain_and_compiled(shape, lengths):
    own, specified = (
        schedules.warmup_stable_decay(0.3, *lengths, init=0.01, end=0.03, shape=shape)
        for schedules in (optim, refopt.schedules)
    )
    steps = [*range(5), *range(max(sum(lengths) - 8, 0), sum(lengths) + 2)]
    for schedule in (own, mx.compile(own)):
        found = [schedule(mx.array(k, mx.uint64)).item() for k in steps]
        np.testing.assert_allclose(found, [*map(specified, steps)], rtol=1e-6)
    assert own(2).item() == pytest.approx(specified(2))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"decay_steps": 0}, "decay_steps must lie in"),
        ({"stable_steps": -1}, "stable_steps must lie in"),
        ({"end": -0.1}, "end must lie in"),
        ({"shape": "sqrt"}, "shape must be one of"),
    ],
)
def test_warmup_stable_decay_names_a_wrong_argument(wrong, message):
    given = {"peak": 0.1, "warmup_steps": 2, "stable_steps": 2, "decay_steps": 2} | wrong
    with pytest.raises(ValueError, match=message):
        optim.warmup_stable_decay(**given)
