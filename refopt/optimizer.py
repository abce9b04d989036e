"""An optimizer over a tree of parameters: clipping, groups, a schedule and a rule for each leaf."""

import functools
import glob
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import numpy as np

from refopt import tree_values, trees
from refopt.arrays import Array, as_floats, as_pairs, from_pairs
from refopt.clipping import Clipping, global_norm
from refopt.groups import Group, matches
from refopt.manifolds import Euclidean, LearnedCurvature, Manifold
from refopt.manifolds.stand_ins import check_log_curvature, refuse_frozen_points
from refopt.records.items import Recordable
from refopt.rows import RowGradient, gradient_as_pairs, summed
from refopt.rule import Rule
from refopt.rules.muon import Muon
from refopt.rules.riemannian import RiemannianRule
from refopt.schedules import Schedule
from refopt.state import State
from refopt.stepping import check_gradient_shape
from refopt.trees import Tree, naming
from refopt.validation import Count


@dataclass(frozen=True, eq=False)
class OptimizerState(Recordable):
    """The state of a whole run.

    Attributes:
        step: How many steps were taken. Schedules read this.
        parameters: The state of each parameter, by path, with its own step count.
        skipped_steps: How many steps were skipped because a gradient was not finite or too large.
        skipped_rows: How many rows out of range a compiled step of the backend has ignored.
        grad_norm: The norm of the latest gradients before clipping, if it was measured.
    """

    step: Count = 0
    parameters: dict[str, State] = field(default_factory=dict)
    skipped_steps: Count = 0
    skipped_rows: Count = 0
    grad_norm: Array | None = None


@dataclass(frozen=True)
class Optimizer(Recordable):
    """Applies a rule to every parameter that has a gradient. Both methods are pure.

    Args:
        rule: The rule for parameters in no group.
        groups: A parameter belongs to the first one that matches it.
        manifolds: For a Riemannian rule, manifolds by path pattern. The first match counts.
        batch_axes: By path, those that the backend has found for a Muon that has none of its own.
            None marks a parameter whose module it has not seen yet, and which cannot step.
        clipping: Limits on the gradients.
        schedule: Gives the learning rate in place of the rule's.

    >>> from refopt import SGD
    >>> optimizer = Optimizer(SGD(0.5), groups=(Group("*.bias", lr_scale=0.5),))
    >>> params = {"layer": {"weight": np.ones(1), "bias": np.ones(1)}}
    >>> optimizer.step(params, params, optimizer.init(params))[0]
    {'layer': {'weight': array([0.5]), 'bias': array([0.75])}}
    """

    rule: Rule[Any]
    _: KW_ONLY
    groups: tuple[Group, ...] = ()
    manifolds: tuple[tuple[str, Manifold], ...] = ()
    batch_axes: tuple[tuple[str, Count | None], ...] = ()
    clipping: Clipping = field(default_factory=Clipping)
    schedule: Schedule | None = None

    def __post_init__(self) -> None:
        if isinstance(self.manifolds, Mapping):
            object.__setattr__(self, "manifolds", tuple(self.manifolds.items()))
        super().__post_init__()
        tree_values.check_settings([self.rule, *(g.rule_beside(self.rule) for g in self.groups)])
        if self.schedule:
            following = (g for g in self.groups if "learning_rate" not in g.settings)
            for rule in (self.rule, *(group.rule_beside(self.rule) for group in following)):
                rule.check_rate_may_change("learning_rate cannot follow a schedule")

    def init(self, parameters: Tree) -> OptimizerState:
        """The state before the first step. A parameter left out here may still join later."""
        leaves = trees.flatten(parameters)
        self.check_patterns(leaves)
        states = {}
        for path, x in leaves.items():
            with naming(path):
                states[path] = self._rule_in_step(0, path, leaves).init(x)
        return OptimizerState(parameters=states)

    def step(
        self, parameters: Tree, gradients: Tree, state: OptimizerState
    ) -> tuple[Tree, OptimizerState]:
        """One step. A parameter without a gradient keeps its value, moments and step count."""
        leaves = trees.flatten(parameters)
        values, rows = _read_gradients(trees.flatten(gradients), leaves)
        before, following = dict(leaves), self._following(leaves, values)
        for path, (learned, curvature) in following.items():
            points = leaves[path][rows[path]] if path in rows else leaves[path]
            values[curvature] = values[curvature] + learned.gradient_through(points, values[path])
        if self.clipping.measures:
            norm = global_norm(values.values())
            state = replace(state, grad_norm=norm)
            if self.clipping.refuses(norm):
                return parameters, replace(state, skipped_steps=state.skipped_steps + 1)
        states, stepping = dict(state.parameters), {}
        for path, g in self.clipping.apply(values).items():
            with naming(path):
                rule = self._rule_in_step(state.step, path, before)
                if path in self.found_batch_axes and _has_open_batch_axes(rule):
                    raise ValueError("its run has not yet found its batch_axes: give the rule some")
                own = states[path] if path in states else rule.init(leaves[path])
                if rule.shared_step:
                    own = replace(own, step=state.step)
                if path in rows:
                    shape = np.shape(leaves[path])
                    rule.check_row_gradient(shape, rule.works_by_row(shape))
                own = tree_values.as_among(state.parameters.values(), own)
                stepping[path] = rule, leaves[path], g, own
        totals = tree_values.totals_by_rule(stepping.values())
        for path, (rule, x, g, own) in stepping.items():
            with naming(path):
                g = from_pairs(g) if np.iscomplexobj(x) else g
                gradient: Any = RowGradient(rows[path], g) if path in rows else g
                leaves[path], states[path] = rule.step(x, gradient, own, totals.get(type(rule)))  # type: ignore[call-arg]
        stepped = [states[path] for path in stepping]
        states = {path: tree_values.as_among(stepped, own) for path, own in states.items()}
        for path, (learned, curvature) in following.items():
            leaves[path] = learned.rescaled(leaves[path], before[curvature], leaves[curvature])
        state = replace(state, step=state.step + 1, parameters=states)
        return trees.with_leaves(parameters, leaves), state

    def evaluation_parameters(self, parameters: Tree, state: OptimizerState) -> Tree:
        """The values to evaluate or to ship. See `Rule.evaluation_parameters`."""
        leaves = trees.flatten(parameters)
        for path in leaves.keys() & state.parameters.keys():
            with naming(path):
                rule = self.rule_for(path, self.group_of(path, leaves[path]))[0]
                leaves[path] = rule.evaluation_parameters(leaves[path], state.parameters[path])
        return trees.with_leaves(parameters, leaves)

    def _rule_in_step(self, taken: int, path: str, leaves: dict[str, Any]) -> Rule[Any]:
        """A parameter's rule, with its rate and curvature after this many steps."""
        group = self.group_of(path, leaves[path])
        rule, lr_scale = self.rule_for(path, group)
        rate = self.rate_in(
            group, self.schedule(taken) if self.schedule else self.rule.learning_rate
        )
        return replace(_at_curvature(rule, leaves), learning_rate=rate * lr_scale)

    def _following(
        self, leaves: dict[str, Any], gradients: dict[str, Array]
    ) -> dict[str, tuple[LearnedCurvature, str]]:
        """For the points whose curvature has a gradient, their manifold and that one's path."""
        following = {}
        for path, learned in self.on_learned_curvatures(leaves).items():
            refuse_frozen_points(curvature := learned.path_among(leaves), [path], gradients)
            if curvature in gradients:
                following[path] = learned, curvature
        return following

    def on_learned_curvatures(self, leaves: dict[str, Any]) -> dict[str, LearnedCurvature]:
        """The manifold of each of these parameters that lies on a learned curvature."""
        found = {}
        for path, x in leaves.items() if self.curvature_names else ():
            with naming(path):
                rule = self.rule_for(path, self.group_of(path, x))[0]
            if isinstance(rule, RiemannianRule) and isinstance(rule.manifold, LearnedCurvature):
                found[path] = rule.manifold
        return found

    def all_manifolds(self) -> dict[str | int | None, Manifold]:
        """Each manifold by its pattern, by the number of its group, or for the rule's by None."""
        parts: dict[Any, Any] = dict(enumerate(group.settings for group in self.groups))
        parts[None] = self.rule.settings()
        own = {place: part["manifold"] for place, part in parts.items() if "manifold" in part}
        return own | dict(self.manifolds)

    @functools.cached_property
    def curvature_names(self) -> frozenset[str]:
        """The names of the parameters that are learned curvatures."""
        manifolds = self.all_manifolds().values()
        return frozenset(m.name for m in manifolds if isinstance(m, LearnedCurvature))

    @functools.cached_property
    def found_batch_axes(self) -> dict[str, int | None]:
        """`batch_axes` as a dict."""
        return dict(self.batch_axes)

    def leaves_batch_axes_open(self, group: int | None) -> bool:
        """Whether a group's rule is one that takes its batch axes from `batch_axes`."""
        own = self.rule if group is None else self.groups[group].rule_beside(self.rule)
        return _has_open_batch_axes(own)

    @property
    def goes_by_path(self) -> bool:
        """Whether `rule_for` depends on the path, and not only on the group."""
        return bool(self.manifolds or self.curvature_names or self.batch_axes)

    def group_of(self, path: str, parameter: Any) -> int | None:
        """The number of the parameter's group."""
        return next((i for i, g in enumerate(self.groups) if g.matches(path, parameter)), None)

    def rate_in(self, group: int | None, rate: float) -> float:
        """The rate that a group's `lr_scale` multiplies, when the optimizer's is `rate`."""
        return rate if group is None else self.groups[group].settings.get("learning_rate", rate)

    def rule_for(self, path: str, group: int | None) -> tuple[Rule[Any], float]:
        """The rule of a parameter in this group, and its multiple of the learning rate."""
        rule, lr_scale = self.rule, 1.0
        if group is not None:
            rule, lr_scale = self.groups[group].rule_beside(rule), self.groups[group].lr_scale
        if path in self.found_batch_axes and _has_open_batch_axes(rule):
            rule = replace(rule, batch_axes=self.found_batch_axes[path])  # type: ignore[call-arg]
        if trees.last_key(path) in self.curvature_names:
            if isinstance(rule, RiemannianRule):
                rule = replace(rule, manifold=Euclidean())
            return rule, lr_scale
        for pattern, manifold in self.manifolds:
            if matches(path, pattern):
                if not isinstance(rule, RiemannianRule):
                    raise ValueError(f"it has a manifold, which {type(rule).__name__} ignores")
                return replace(rule, manifold=manifold), lr_scale
        return rule, lr_scale

    def check_patterns(self, paths: Iterable[str]) -> None:
        """Raise if a pattern matches none of these paths, as a typo would."""
        paths = dict.fromkeys(paths)
        patterns = [p for group in self.groups if not callable(group.match) for p in group.match]
        for pattern in [*patterns, *dict(self.manifolds)]:
            if pattern not in paths and not any(matches(path, pattern) for path in paths):
                some = ", ".join(list(paths)[:5])
                raise ValueError(f"the pattern {pattern!r} matches no parameter; some are: {some}")

    def without_code(self, group_of: Mapping[str, int | None]) -> Self:
        """What a record can hold: no schedule, and for each predicate the paths that it picked."""
        groups = tuple(
            group.matching(sorted(glob.escape(path) for path, g in group_of.items() if g == i))
            if callable(group.match)
            else group
            for i, group in enumerate(self.groups)
        )
        return replace(self, groups=groups, schedule=None)


def _has_open_batch_axes(rule: Rule[Any]) -> bool:
    return isinstance(rule, Muon) and rule.batch_axes is None


def _at_curvature(rule: Rule[Any], leaves: dict[str, Any]) -> Rule[Any]:
    """The rule with the present value of a learned curvature."""
    if not (isinstance(rule, RiemannianRule) and isinstance(rule.manifold, LearnedCurvature)):
        return rule
    path = rule.manifold.path_among(leaves)
    check_log_curvature(path, np.shape(leaves[path]), np.asarray(leaves[path]).dtype.name)
    return replace(rule, manifold=rule.manifold.at(leaves[path]))


def _read_gradients(
    gradients: dict[str, Any], parameters: dict[str, Any]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The gradients' values in float64, and the row numbers of those that are row-sparse.

    Those of complex parameters come as pairs of reals, and so are clipped as such.
    """
    trees.check_gradients_have_parameters(gradients, parameters)
    values, rows = {}, {}
    for path, g in gradients.items():
        with naming(path):
            x = parameters[path]
            if np.iscomplexobj(x):
                x, g = as_pairs(x), gradient_as_pairs(g)
            if isinstance(g, RowGradient):
                g = summed(g, np.shape(x))
                rows[path], values[path] = g.indices, g.values
            else:
                values[path] = as_floats("the gradient", g).astype(np.float64)
                check_gradient_shape(np.shape(x), values[path].shape)
    return values, rows
