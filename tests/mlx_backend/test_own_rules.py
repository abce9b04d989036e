"""A rule that a user has written once, without a twin."""

from __future__ import annotations

import copy
import inspect

import mlx.core as mx
import numpy as np
import pytest
from numpy.linalg import norm

import mlx_backend as optim
import refopt
from tests.mlx_backend.beside import SHAPES, assert_close, in_numpy, random_tree
from tests.mlx_backend.helpers import on
from tests.mlx_backend.own_rules import registered
from tests.pages import ROOT

pytestmark = pytest.mark.usefixtures("unfused")


def rule_with(step, name="Mine", annotations=None, **attributes):
    own = {"apply_single": step, "__annotations__": annotations or {}, "__module__": __name__}
    return type(name, (optim.Rule,), own | attributes)


def my_adam():
    class MyAdam(optim.Rule):
        learning_rate: float = 0.1
        betas: tuple[optim.DecayRate, optim.DecayRate] = (0.5, 0.75)
        eps: optim.NonNegative = 1e-8
        corrected: bool = True
        exp_avg: optim.FirstMoment
        second: optim.SecondMoment

        def apply_single(self, gradient, parameter, state):
            m = self.average(state, "exp_avg", gradient, self.betas[0])
            v = self.average(state, "second", gradient**2, self.betas[1])
            return parameter - self.learning_rate * m / (mx.sqrt(v) + self.eps)

        def average(self, state, name, value, beta):
            state[name] = beta * state[name] + (1 - beta) * value
            return state[name] / (1 - beta**self.step) if self.corrected else state[name]

    return MyAdam


@pytest.mark.parametrize("device", ["cpu", "metal-simulator"])
def test_it_gets_kernels_schedules_groups_and_checkpoints(device, tmp_path):
    with registered(kind := my_adam()), on(device):
        settings = {"betas": (0.25, 0.5), "groups": [optim.Group("w3", eps=0.5, lr_scale=2)]}
        own, known = (k(optim.step_decay(0.1, 0.5, 1), **settings) for k in (kind, optim.Adam))
        xs = [random_tree(0)] * 2
        for step in range(3):
            own.save(tmp_path / "run.cbor")
            own = copy.deepcopy(own)
            own.load(tmp_path / "run.cbor")
            own.eps = known.eps = 0.1 * step
            xs = [
                o.apply_gradients(random_tree(step), x)
                for o, x in zip((own, known), xs, strict=True)
            ]
        assert_close(xs[0], in_numpy(xs[1]))
        assert own.kernels == known.kernels != "graph"
        assert list(own.state["w0"]) == ["exp_avg", "second"]
        assert list(inspect.signature(kind).parameters)[:4] == [
            "learning_rate",
            "betas",
            "eps",
            "corrected",
        ]


@pytest.mark.parametrize(
    "direction",
    [
        lambda xp, g: g / xp.sqrt(xp.sum(g * g)),
        lambda xp, g: g - xp.mean(g, axis=0) if g.ndim else g,
        lambda xp, g: g / xp.max(xp.abs(g), axis=-1, keepdims=True) if g.ndim else g,
        lambda xp, g: g if g.ndim < 2 else 2 * g,
        lambda xp, g: g if g.ndim < 3 else 2 * g,
        lambda xp, g: g if g.shape != (3, 3, 4) else 2 * g,
        lambda xp, g: g if g.shape[-1:] != (256,) else 2 * g,
        lambda xp, g: g if g.size != 354 else 2 * g,
        lambda xp, g: g / g.size,
        lambda xp, g: g if g.size < 320 else 0 * g,
        lambda xp, g: 3 * g if g.shape == (5,) else g,
        lambda xp, g: g[::-1] if g.ndim else g,
        lambda xp, g: g + xp.arange(g.size).reshape(g.shape).astype(g.dtype),
        lambda xp, g: xp.cumsum(g).reshape(g.shape),
    ],
)
@pytest.mark.parametrize("device", ["graph", "metal"])
@pytest.mark.parametrize("shapes", [SHAPES, SHAPES[:3]], ids=["mixed", "equal"])
def test_it_sees_one_parameter_whatever_the_packing(direction, device, shapes):
    with registered(kind := rule_with(lambda _, g, x, state: x - direction(mx, g))), on(device):
        x, g = random_tree(0, shapes), random_tree(1, shapes)
        expected = {k: in_numpy(x)[k] - direction(np, own) for k, own in in_numpy(g).items()}
        assert_close(kind().apply_gradients(g, x), expected)


@pytest.mark.parametrize("device", ["graph", "metal"])
def test_the_guides_example_is_right_for_1_to_100_tensors(device):
    page = (ROOT / "docs/own-rules.md").read_text(encoding="utf-8")
    exec(page.partition("```python\n")[2].partition("```")[0], defined := {"__name__": __name__})
    try:
        for count in range(1, 101):
            shapes = [(2, 3) if i % 4 else (5,) for i in range(count)]
            x, g = random_tree(0, shapes), random_tree(count, shapes)
            pairs = zip(in_numpy(x).items(), in_numpy(g).values(), strict=True)
            moved = {k: a - a.dtype.type(0.5) * norm(a) / norm(b) * b for (k, a), b in pairs}
            with on(device):
                assert_close(defined["RelativeStep"](0.5).apply_gradients(g, x), moved)
    finally:
        optim.unregister("RelativeStep")


def test_state_starts_from_what_init_single_says():
    def init_single(self, x, state):
        state["signs"], state["table"] = mx.where(x > 0, 1.0, -1.0), mx.arange(3.0) * self.gain

    def step(self, g, x, state):
        return state["signs"] * state["table"].sum() + state["level"]

    marks = {"gain": float, "signs": optim.Exact, "table": optim.Exact, "level": optim.FirstMoment}
    with registered(
        kind := rule_with(step, "Mine", marks, gain=1.0, level=0.5, init_single=init_single)
    ):
        optimizer, x = kind(gain=2.0), {"a": mx.array([-3.0, 4.0]), "b": mx.array([5.0, -6.0])}
        for _ in range(2):
            new = optimizer.apply_gradients(x, x)
            assert (new["a"].tolist(), new["b"].tolist()) == ([-5.5, 6.5], [6.5, -5.5])
            x = {path: -own for path, own in x.items()}


def test_the_step_number_is_a_float_and_periodic_work_keeps_other_references():
    def step(self, g, x, state):
        total = state["total"]
        state.every(2, lambda: {"latest": mx.maximum(self.step - 2, 0)})
        total += g
        return state["total"] + state["latest"]

    with registered(
        kind := rule_with(step, "Mine", dict.fromkeys(["total", "latest"], optim.Exact))
    ):
        optimizer = kind()
        assert [optimizer.apply_gradients(mx.ones(1), mx.ones(1)).item() for _ in range(4)] == [
            1,
            2,
            4,
            5,
        ]


def test_a_setting_that_would_resize_the_state_or_do_nothing_is_refused():
    def init_single(self, x, state):
        state["table"] = mx.zeros((self.rank, x.shape[2]))

    marks = {"rank": int, "table": optim.Exact}
    with registered(
        kind := rule_with(plain, "Mine", marks, rank=2, beta=0.5, init_single=init_single)
    ):
        (optimizer := kind()).init({"w": mx.ones((1, 1, 3))})
        with pytest.raises(ValueError, match="shape of table"):
            optimizer.rank = 1
        with pytest.raises(AttributeError, match="annotate it"):
            optimizer.beta = 0.25
        assert (optimizer.rank, optimizer.state["w"]["table"].shape) == (2, (2, 3))


def summing(measure, combine=lambda self, totals, state: state.update(totals)):
    marks = {"n": optim.TreeValue}
    return rule_with(lambda _, g, x, s: x * s["n"], "Mine", marks, measure=measure, combine=combine)


@pytest.mark.parametrize("device", ["graph", "metal"])
def test_a_term_that_is_one_number_counts_once_for_each_parameter(device):
    with registered(kind := summing(lambda *_: {"n": 1.0})), on(device):
        (optimizer := kind()).apply_gradients(random_tree(0), random_tree(0))
        assert optimizer.state["tree_values"]["n"] == len(SHAPES)


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ([lambda self, g, x, _: {"n" if g.ndim else "k": g}], "every term for every parameter"),
        ([lambda self, g, x, _: g], "terms by name"),
        ([lambda self, g, x, _: {"n": g}, lambda self, totals, _: totals], "returns nothing"),
        ([lambda self, g, x, state: state.update(n=g)], "can only be read here"),
    ],
)
def test_sums_that_would_be_lost_are_refused(methods, words):
    with registered(kind := summing(*methods)), pytest.raises(Exception, match=words):
        kind().apply_gradients(random_tree(0), random_tree(0))


def setting_an_attribute(self, g, x, state):
    self.count = 1


def setting_undeclared_state(self, g, x, state):
    state["m"] = g


@pytest.mark.parametrize(
    ("step", "error", "words"),
    [
        (lambda self, g, x, _: x if self.learning_rate > 0 else g, TypeError, "Use mx.where"),
        (lambda self, g, x, _: x * g.sum().item(), TypeError, "Use mx.where"),
        (lambda self, g, x, _: x + mx.random.normal(x.shape), TypeError, "random numbers"),
        (lambda self, g, x, _: None, ValueError, "must return a parameter"),
        (lambda self, g, x, _: x.sum(), ValueError, "must return a parameter"),
        (lambda self, g, x, _: x * self.lr, AttributeError, "no 'lr'"),
        (lambda self, g, x, state: state.every(2, lambda: g), TypeError, "arrays by name"),
        (lambda self, g, x, s: s.every(self.learning_rate, dict), TypeError, "of type int"),
        (lambda self, g, x, state: setattr(state, "m", g), AttributeError, "no attribute"),
        (setting_an_attribute, AttributeError, "put it in the state"),
        (setting_undeclared_state, KeyError, "Declare each array"),
    ],
)
def test_a_step_that_cannot_be_obeyed_is_refused(step, error, words):
    with registered(kind := rule_with(step)), pytest.raises(error, match=words):
        kind().apply_gradients({"w": mx.ones(3)}, {"w": mx.ones(3)})


def plain(self, g, x, state):
    return x - g


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: rule_with(plain, "SGD"), "name SGD is taken"),
        (lambda: rule_with(plain, "adamw"), "name adamw is taken"),
        (lambda: rule_with(plain, "Clipping"), "name Clipping is taken"),
        (lambda: rule_with(plain, SPEC=refopt.SGD), "implements SGD already"),
        (lambda: rule_with(plain, learning_rate=0.5), "no annotation"),
        (lambda: rule_with(plain, "Mine", {"m": mx.array}), "FirstMoment"),
        (lambda: rule_with(plain, "Mine", {"step": optim.Exact}), "another use"),
        (lambda: rule_with(plain, "Mine", {"ema": float}, ema=0.5), "another use"),
        (lambda: rule_with(plain, "Mine", {"beta": optim.DecayRate}, beta=1.5), "must lie in"),
        (lambda: rule_with(plain, "Mine", {"d": optim.TreeValue}), "must define combine"),
        (lambda: rule_with(plain, "Mine", {"m_top": optim.Exact}), "another use"),
        (lambda: rule_with(plain, "Mine", {"b": tuple[float, ...]}, b=(1.0,)), "two or more"),
        (lambda: rule_with(plain, "Mine", {"b": tuple[float, int]}, b=(1.0, 1)), "two or more"),
        (lambda: rule_with(plain, measure=plain), "never be called"),
        (lambda: rule_with(plain, __init__=lambda self: None), "not in __init__"),
        (lambda: type("Mine", (optim.Rule,), {}), "must define apply_single"),
        (lambda: type("Mine", (optim.SGD,), {"advance": plain}), "never calls advance"),
    ],
)
def test_a_class_that_cannot_be_obeyed_is_refused_and_leaves_no_trace(make, words):
    before = refopt.registry.rules()
    with pytest.raises((TypeError, ValueError), match=words):
        optim.register(make())
    assert refopt.registry.rules() == before
    assert optim.SGD(0.5).apply_gradients(mx.ones(1), mx.ones(1)) == 0.5


def test_only_the_registered_class_runs_and_a_subclass_inherits_its_declarations():
    with registered(base := my_adam()):

        class Halved(base):
            eps = 1.0

            def apply_single(self, gradient, parameter, state):
                return super().apply_single(gradient, parameter, state) / 2

        for use in (Halved, lambda: optim.Group("w", Halved)):
            with pytest.raises((TypeError, ValueError), match="not registered"):
                use()
        with registered(Halved):
            optimizer = optim.SGD(1.0, groups=[optim.Group("w", Halved)])
            assert optimizer.apply_gradients({"w": mx.ones(1)}, {"w": mx.ones(1)})["w"] == 0.25
        with pytest.raises(TypeError, match="unexpected keyword argument 'beta'"):
            base(beta=0.5)
