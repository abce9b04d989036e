"""Random sequences of what users do to an optimizer, beside the reference and `mlx.optimizers`."""

import copy
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import mlx.optimizers
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_backend as optim
import refopt
from tests.mlx_backend.helpers import module, on

SHAPES = {"a": (2, 3), "b": (2, 3), "bias": (4,)}
paths = st.sampled_from(list(SHAPES))
fractions = st.sampled_from([0.0, 0.25, 0.5])
# For each setup: the rule, its settings, a number to change, and the reference's name for "v".
SETUPS = {
    "SGD as in MLX": ("SGD", {"momentum": 0.5, "dialect": "mlx"}, "momentum", "velocity"),
    "AdamW as in MLX": ("AdamW", {"dialect": "mlx"}, "weight_decay", "exp_avg_sq"),
    "AdamW": ("AdamW", {"max_grad_norm": 2.0}, "weight_decay", "exp_avg_sq"),
    "RMSprop": ("RMSprop", {"momentum": 0.5, "skip_nonfinite": True}, "momentum", "square_avg"),
}


class Run:
    """A model, an optimizer of ours or of MLX, and a step that may be compiled."""

    def __init__(self, build, compiled):
        self.build, self.compiled = build, compiled
        self.model = module(**{path: mx.ones(shape) for path, shape in SHAPES.items()})
        self.use(build())

    def use(self, optimizer):
        self.optimizer, state = optimizer, [self.model.state, optimizer.state]

        def step(gradients):
            if not isinstance(optimizer, optim.RuleOptimizer):
                optimizer.init(gradients)
            optimizer.update(self.model, gradients)

        self.step = mx.compile(step, state, state) if self.compiled else step


class Machine(RuleBasedStateMachine):
    def __init__(self, setup):
        super().__init__()
        name, given, self.number, self.moment = SETUPS[setup]
        self.has_mlx = "dialect" in given
        groups = [] if self.has_mlx else [optim.Group("bias", lr_scale=0.5)]
        self.ours = [
            Run(lambda: getattr(optim, name)(0.125, groups=groups, **given), compiled)
            for compiled in (False, True)
        ]
        plain = {key: value for key, value in given.items() if key != "dialect"}
        self.runs = self.ours + [
            Run(lambda: getattr(mlx.optimizers, name)(0.125, **plain), False)
            for _ in range(self.has_mlx)
        ]
        self.reference, self.state = self.ours[0].optimizer.settings, refopt.OptimizerState()
        self.x = {path: np.ones(shape) for path, shape in SHAPES.items()}
        self.rng, self.kept = np.random.default_rng(0), None

    def set_rule(self, **changed):
        self.reference = replace(self.reference, rule=replace(self.reference.rule, **changed))

    def set_states(self, states):
        self.state = replace(self.state, parameters=states)

    def carry_numbers_to(self, optimizer):
        """A state brings the rate, and no other hyperparameter."""
        setattr(optimizer, self.number, getattr(self.reference.rule, self.number))
        for number, group in enumerate(self.reference.groups):
            optimizer.groups[number].lr_scale = group.lr_scale
        return optimizer

    @rule(some=st.sets(paths, min_size=1), is_bad=st.sampled_from([False] * 5 + [True]))
    def step(self, some, is_bad):
        gradients = {p: self.rng.uniform(0.5, 2, SHAPES[p]).astype("f") for p in sorted(some)}
        if is_bad and not self.has_mlx:
            gradients[min(some)].flat[0] = np.nan
        for run in self.runs:
            run.step(tree_map(mx.array, gradients))
        self.x, self.state = self.reference.step(self.x, gradients, self.state)

    @rule()
    def step_all(self):
        self.step(SHAPES, False)

    @rule(rate=fractions)
    def set_the_rate(self, rate):
        for run in self.runs:
            run.optimizer.learning_rate = rate
        self.set_rule(learning_rate=rate)

    @rule(value=fractions, as_array=st.booleans())
    def set_a_number(self, value, as_array):
        for run in self.runs:
            setattr(run.optimizer, self.number, mx.array(value) if as_array else value)
        self.set_rule(**{self.number: value})

    @precondition(lambda self: not self.has_mlx)
    @rule(scale=fractions)
    def edit_the_group(self, scale):
        for run in self.runs:
            run.optimizer.groups[0].lr_scale = scale
        self.reference = replace(self.reference, groups=(refopt.Group("bias", lr_scale=scale),))

    @rule(path=paths)
    def edit_a_weight(self, path):
        for run in self.runs:
            run.model[path] = run.model[path] * -0.5
        self.x[path] = self.x[path] * -0.5

    @rule(path=paths, in_place=st.booleans())
    def edit_a_moment(self, path, in_place):
        if own := self.state.parameters.get(path):
            for entries in (run.optimizer.state[path] for run in self.runs):
                if in_place:
                    entries["v"][:] = entries["v"] * 4
                else:
                    entries["v"] = entries["v"] * 4
            if (moment := getattr(own, self.moment)) is not None:
                edited = replace(own, **{self.moment: moment * 4})
                self.set_states(self.state.parameters | {path: edited})

    @rule(path=paths)
    def reset_a_parameter(self, path):
        for run in self.runs:
            run.optimizer.state.pop(path, None)
        self.set_states({p: own for p, own in self.state.parameters.items() if p != path})

    @rule(how=st.sampled_from(["assign", "clear", "pop"]))
    def set_aside_and_put_back(self, how):
        for optimizer in (run.optimizer for run in self.runs):
            if how == "assign":
                saved, optimizer.state = optimizer.state, {}
                optimizer.state = saved
            elif how == "clear":
                saved = dict(optimizer.state)
                optimizer.state.clear()
                optimizer.state.update(saved)
            else:
                state = optimizer.state
                state.update({path: state.pop(path) for path in SHAPES if path in state})

    @rule()
    def remember_the_state(self):
        states = [copy.deepcopy(run.optimizer.state) for run in self.runs]
        self.kept = states, self.state, self.reference.rule.learning_rate

    @precondition(lambda self: self.kept)
    @rule()
    def roll_the_state_back(self):
        states, self.state, rate = self.kept
        for run, state in zip(self.runs, states, strict=True):
            run.optimizer.state = copy.deepcopy(state)
        self.set_rule(learning_rate=rate)

    @rule(by_update=st.booleans())
    def resume_from_the_flattened_state(self, by_update):
        for run in self.ours:
            saved = tree_unflatten(sorted(tree_flatten(run.optimizer.state)))
            run.use(self.carry_numbers_to(run.build()))
            run.optimizer.state.update(saved) if by_update else setattr(
                run.optimizer, "state", saved
            )

    @precondition(lambda self: self.has_mlx)
    @rule()
    def trade_states_with_mlx(self):
        states = [copy.deepcopy(run.optimizer.state) for run in self.runs]
        for run, state in zip(self.runs, states[1:] + states[:1], strict=True):
            run.optimizer.state = state

    @rule(into_a_new_one=st.booleans())
    def save_and_load(self, into_a_new_one):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.filterwarnings("ignore" if into_a_new_one else "error")
            for run in self.ours:
                run.optimizer.save(path := Path(folder) / "run.cbor", run.model)
                if into_a_new_one:
                    run.use(run.build())
                else:
                    run.step(run.model.parameters() | {"bias": mx.ones(4)})
                run.optimizer.load(path, run.model)

    @rule()
    def undo_a_step(self):
        for run in self.ours:
            before = run.model.parameters()
            with pytest.raises(KeyError), run.optimizer.transaction():
                run.step(tree_map(mx.ones_like, before))
                raise KeyError
            run.model.update(before)

    @invariant()
    def all_agree(self):
        for run in self.runs:
            assert run.optimizer.step == self.state.step
            for path, x in self.x.items():
                np.testing.assert_allclose(run.model[path], x, rtol=1e-4, atol=1e-4)
        for run in self.ours:
            assert run.optimizer.skipped_steps == self.state.skipped_steps


@pytest.mark.parametrize("device", ["cpu", "metal"])
@pytest.mark.parametrize("setup", SETUPS)
def test_any_sequence_of_operations_agrees(setup, device):
    with on(device):
        run_state_machine_as_test(
            lambda: Machine(setup), settings=settings(max_examples=8, stateful_step_count=40)
        )
