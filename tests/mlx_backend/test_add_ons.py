"""`maximize`, `cautious`, `cautious_decay`, `lookahead` and `ema`, under every rule."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_backend as optim
import refopt
from tests.mlx_backend.beside import Beside, in_numpy, random_tree
from tests.mlx_backend.helpers import module, network, on, ones_for, snapshot
from tests.support import EUCLIDEAN, RIEMANNIAN, same_bits, settings_for

pytestmark = pytest.mark.usefixtures("unfused")
ALL = {"maximize": True, "cautious": True, "lookahead": (3, 0.25), "ema": 0.75}
SHAPES = [(4, 4), (4, 4), (5,), ()]


@pytest.mark.parametrize("rule", EUCLIDEAN)
@pytest.mark.parametrize("cautious", [True, "rescaled"])
def test_every_rule_takes_them_all(rule, cautious):
    kind, settings = getattr(optim, rule), settings_for(rule) | ALL | {"cautious": cautious}
    if hasattr(kind.SPEC, "weight_decay"):
        settings |= {"weight_decay": 0.5, "cautious_decay": True}
    with on("metal"):
        Beside(kind(0.125, **settings), random_tree(0, SHAPES)).step(4).check(2e-4)


@pytest.mark.parametrize("rule", EUCLIDEAN)
def test_mlx_can_compile_a_cautious_step_although_it_repeats_operations(rule):
    mx.enable_compile()
    kind, settings = getattr(optim, rule), settings_for(rule) | ALL
    if hasattr(kind.SPEC, "weight_decay"):
        settings |= {"weight_decay": 0.5, "cautious_decay": True}
    (optimizer := kind(0.125, max_grad_norm=1.0, **settings)).init(x := random_tree(0, SHAPES))
    step = mx.compile(optimizer.apply_gradients, optimizer.state, optimizer.state)
    assert [new.shape for new in step(random_tree(1, SHAPES), x).values()] == SHAPES


@pytest.mark.parametrize("device", ["cpu", "metal-simulator"])
def test_they_are_part_of_the_generated_kernel(device):
    optimizer = optim.AdamW(0.1, weight_decay=0.5, cautious_decay=True, **ALL)
    with on(device):
        Beside(optimizer, random_tree(0)).step(4).check()
    assert optimizer.kernels != "graph"


def reference_run(rule, x, gradients):
    x, state = np.array(x, float), rule.init(np.array(x, float))
    for g in gradients:
        x, state = rule.step(x, np.array(g, float), state)
    return x.tolist(), rule.evaluation_parameters(x, state).tolist()


def test_their_values():
    assert reference_run(refopt.SGD(1, maximize=True), [0], [[2]])[0] == [2]
    # In the second step, the velocity is (1, 3, 2, 3) and the gradient (−1, 1, 0, 1).
    turning = [[4, 4, 4, 4], [-1, 1, 0, 1]]
    assert reference_run(refopt.SGD(1, 0.5, cautious=True), [4] * 4, turning)[0] == [0, -3, 0, -3]
    rescaled = refopt.SGD(1, 0.5, cautious="rescaled")
    assert reference_run(rescaled, [4] * 4, turning)[0] == [0, -6, 0, -6]
    decaying = refopt.Lion(1, weight_decay=0.25, cautious_decay=True)
    assert reference_run(decaying, [4, 4, -4, 4], [[1, -1, 1, 0]])[0] == [2, 5, -5, 3]
    assert reference_run(refopt.SGD(1, lookahead=(2, 0.25)), [0], [[2]] * 3) == ([-3], [-1])
    assert reference_run(refopt.SGD(1, ema=0.5), [8], [[4]] * 2) == ([0], [3])


@pytest.mark.parametrize("rule", [*RIEMANNIAN, "Twiddle"])
def test_an_average_of_points_is_a_point(rule):
    kind, settings = getattr(optim, rule), settings_for(rule)
    x = {"w0": mx.array([[0.6, 0.8], [1.0, 0.0]])}
    run = Beside(kind(0.5, maximize=True, ema=0.5, **settings), x).step(3).check()
    average = run.optimizer.evaluation_parameters(run.parameters)["w0"]
    assert mx.allclose(mx.linalg.norm(average, axis=1), mx.ones(2))
    for refused in ({"cautious": True}, {"lookahead": (2, 0.5)}):
        with pytest.raises(ValueError, match="off their manifold"):
            kind(**settings, **refused)


def test_they_can_be_switched_on_and_changed_in_a_run_and_reach_every_group():
    optimizer = optim.SGD(0.1, groups=[optim.Group("w3", optim.Adam)])
    run = Beside(optimizer, random_tree(0))
    for ema, lookahead in (
        (None, None),
        (0.5, (2, 0.5)),
        (0.25, (3, 1)),
        (None, None),
        (0, (2, 0)),
    ):
        optimizer.ema, optimizer.lookahead = ema, lookahead
        run.step(2).check()
        assert optimizer.groups[0].ema == ema
        assert ("ema" in optimizer.state["w3"]) == (ema is not None)


def test_an_average_of_16_bit_weights_keeps_moving_and_spares_infinities():
    model = module(w=mx.array([1.0, -mx.inf], mx.bfloat16))
    optimizer = optim.SGD(0.5, ema=0.999, lookahead=(1, 1), cautious=True)
    with on("metal"):
        optimizer.update(model, ones_for(model))
        optimizer.learning_rate = 0
        for _ in range(99):
            optimizer.update(model, ones_for(model))
            mx.eval(model, optimizer.state)
    assert optimizer.state["w"]["ema"][0].item() == pytest.approx(0.5 + 0.5 * 0.999**100, 1e-5)
    average = optimizer.evaluation_parameters(model)["w"]
    assert (average.dtype, average.tolist()) == (mx.bfloat16, [0.953125, -np.inf])
    assert model.w.tolist() == [0.5, -np.inf]


@pytest.mark.parametrize("several", [False, True])
def test_evaluating_puts_the_trained_weights_back(several):
    model, optimizer = network(), optim.SGD(1.0, ema=0.5)
    if several:
        optimizer = optim.MultiOptimizer([optim.SGD(1.0, ema=0.5), optimizer], [optim.not_a_matrix])
    model.layers[0].freeze()
    model.layers[3].scale = mx.array([1 + 2j])
    start = dict(tree_flatten(snapshot(model.parameters())))
    optimizer.update(model, ones_for(model))
    trained = snapshot(model.parameters())
    with pytest.raises(KeyError), optimizer.evaluating(model):
        for path, x in in_numpy(dict(tree_flatten(model.parameters()))).items():
            assert np.allclose(x, start[path] - 0.5 * ("layers.0" not in path), atol=1e-6)
        with pytest.raises(RuntimeError, match="a step must wait"):
            optimizer.update(model, ones_for(model))
        with pytest.raises(RuntimeError, match="saving the run must wait"):
            optimizer.checkpoint(model)
        raise KeyError
    assert same_bits(snapshot(model.parameters()), trained)
    with pytest.raises(ValueError, match="none of these parameters"):
        optimizer.evaluation_parameters(model.layers[2])


def test_a_shared_module_has_its_average_under_every_path_after_a_load():
    model = module(a=(layer := module(w=mx.zeros(1))), b=layer)
    trained, loaded = (optim.SGD(1.0, ema=0.5, groups=[optim.Group("a.*")]) for _ in range(2))
    trained.update(model, ones_for(model))
    loaded.restore(trained.checkpoint())
    assert [x.item() for _, x in tree_flatten(loaded.evaluation_parameters(model))] == [-1, -1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"ema": 1.0}, "ema must lie in"),
        ({"ema": True}, "ema must be of type float"),
        ({"lookahead": 5}, "lookahead must be a list"),
        ({"lookahead": (0.5, 5)}, r"lookahead\[0\] must lie in"),
        ({"lookahead": (2.5, 0.5)}, "whole number"),
        ({"cautious": "yes"}, "cautious must be one of"),
    ],
)
def test_bad_values_are_named(settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        optim.AdamW(**settings)


@pytest.mark.parametrize("settings", [{"ema": 0.5}, {"lookahead": (2, 0.5)}])
def test_an_average_takes_no_row_gradient(settings):
    rows = refopt.RowGradient(mx.array([1]), mx.ones((1, 2)))
    with pytest.raises(ValueError, match="every row's step"):
        optim.SGD(**settings).apply_gradients({"w": rows}, {"w": mx.ones((3, 2))})
