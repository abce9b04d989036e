"""Mistakes that an implementation of any rule can make. `Recipes` has the cases for most."""

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes
from conformance.targets.reference import ReferenceRun
from refopt import add_ons, optimizer, rows, stepping, storage
from refopt.rules.weight_decay import decay

ARGUMENTS = "np.where(infinite, 0, wide), g.astype(np.float64)"
CALL = f"step(rule, {ARGUMENTS}, state)"
STORE = "storage.store(new, state,"
INDEX = "np.arange(x.size).reshape(x.shape)"
USUAL = {
    "learning_rate": (1e-6, 1),
    "betas": (0.5, 0.999),
    **dict.fromkeys(["momentum", "alpha", "rho"], (0.25, 0.99)),
    "eps": (1e-10, 1),
    "weight_decay": (1e-2, 1),
    "decay_rate": (-0.8, -0.5),
    "clip_threshold": (0.5, 1),
    "ns_steps": (2, 5),
}

MISTAKES = [
    *mistakes_in(
        stepping.checked_step,
        (
            "gradient-sign",
            "The step climbs the gradient instead of descending it.",
            "g.astype(np.float64)",
            "-g.astype(np.float64)",
        ),
        (
            "state-dropped",
            "The moments are not carried from one step to the next.",
            CALL,
            f"step(rule, {ARGUMENTS}, replace(rule.blank_state(x.shape), step=state.step))",
        ),
        (
            "t-off-by-one",
            "The step number t is one too high: the first step must use t = 1.",
            CALL,
            f"step(rule, {ARGUMENTS}, replace(state, step=state.step + 1)); state = replace(state, step=state.step - 1)",
        ),
        (
            "zero-rate-skipped",
            "A step at rate 0 is skipped whole. The moments and the step count must still advance.",
            "if x.size:",
            "if not rule.learning_rate: return (x, state)\n    if x.size:",
        ),
        (
            "tail-skipped",
            "Elements after the last whole block of 16 are not updated.",
            STORE,
            f"storage.store(np.where({INDEX} < x.size // 16 * 16, new, wide), state,",
        ),
        (
            "blocks-skipped",
            "Whole blocks of 16 elements are not updated; only the tail is.",
            STORE,
            f"storage.store(np.where({INDEX} < x.size // 16 * 16, wide, new), state,",
        ),
        (
            "16-bit-blocks-skipped",
            "In 16-bit parameters, whole blocks of 16 elements are not updated; only the tail is.",
            STORE,
            f"storage.store(np.where({INDEX} < x.size // 16 * 16 * (x.itemsize == 2), wide, new), state,",
        ),
        (
            "chunk-tail-skipped",
            "In a long tensor, the elements after the last whole chunk of 65,536 are not updated.",
            STORE,
            f"storage.store(np.where({INDEX} < (x.size >> 16 << 16 or x.size), new, wide), state,",
        ),
        (
            "long-tensor-cut-off",
            "Only the first 2²⁰ elements of a tensor are updated, as when a grid has too few blocks.",
            STORE,
            f"storage.store(np.where({INDEX} < 2**20, new, wide), state,",
        ),
        (
            "last-tile-skipped",
            "In a matrix of several tiles, the last tile of 32 columns is not updated.",
            STORE,
            "storage.store(np.where(np.arange(x.shape[-1]) < ((x.shape[-1] - 1) // 32 * 32 or 32), new, wide) if x.ndim == 2 else new, state,",
        ),
        (
            "scalars-skipped",
            "A parameter of rank 0 is not updated.",
            STORE,
            "storage.store(new if x.ndim else wide, state,",
        ),
        (
            "zero-gradient-skipped",
            "A step whose gradient is all zeros is skipped. Moments, count and decay must go on.",
            "if x.size:",
            "if not g.any(): return (x, state)\n    if x.size:",
        ),
        (
            "settings-clamped",
            "A hyperparameter is clamped to its usual range.",
            CALL,
            f"step(replace(rule, **{{k: np.clip(getattr(rule, k), *ends).tolist() for k, ends in {USUAL}.items() if np.any(getattr(rule, k, 0)) and (k != 'eps' or not np.ndim(rule.eps))}}), {ARGUMENTS}, state)",
        ),
        (
            "strides-ignored",
            "A strided parameter is read as if its elements lay side by side.",
            "x = as_floats('the parameter', x)",
            "x = np.lib.stride_tricks.as_strided(x, x.shape, x.copy('K').strides)",
        ),
        (
            "offset-ignored",
            "A view is read from the start of its buffer, and not from its own first element.",
            "x = as_floats('the parameter', x)",
            "x = x.base[:-1].reshape(x.shape) if np.shape(x.base) == (x.size + 1,) else x",
        ),
        (
            "float32-arithmetic",
            "A float64 parameter is updated in float32.",
            STORE,
            "storage.store(np.asarray(new, np.float32), state,",
        ),
        (
            "parameter-layout",
            "The parameter is read in memory order, ignoring its strides.",
            "storage.widen(x, state)",
            "storage.widen(x.ravel('K').reshape(x.shape), state)",
        ),
        (
            "gradient-layout",
            "The gradient is read in memory order, ignoring its strides.",
            "g.astype(np.float64)",
            "g.ravel('K').reshape(g.shape).astype(np.float64)",
        ),
        (
            "dtype-promoted",
            "A 16-bit parameter comes back as float32.",
            "state, x.dtype,",
            "state, np.promote_types(x.dtype, np.float32),",
        ),
        (
            "16-bit-arithmetic",
            "A 16-bit parameter is updated in its own dtype, where eps and small squares vanish. Use float32.",
            CALL,
            "step(rule, *((x, g.astype(x.dtype), replace(state, **{k: m.astype(x.dtype) for k, m in state.arrays().items()})) if x.itemsize == 2 else (wide, g.astype(np.float64), state)))",
        ),
    ),
    *mistakes_in(
        stepping.checked_evaluation,
        (
            "evaluation-ignored",
            "The parameters that are being trained are also given for evaluation.",
            "x, point)",
            "x, x)",
        ),
    ),
    *mistakes_in(
        storage.widen,
        (
            "residual-dropped",
            "A 16-bit parameter is rounded after every step, so small updates are lost.",
            "narrow.join(x, state.residual)",
            "x",
        ),
    ),
    *mistakes_in(
        refopt.Optimizer._rule_in_step,
        (
            "rate-ignored",
            "A change of the learning rate is ignored: the first rate stays.",
            "rate * lr_scale",
            "self.rule.learning_rate * lr_scale",
        ),
        (
            "groups-ignored",
            "Every group steps with the first one's rate and hyperparameters.",
            "group = self.group_of(path, leaves[path])",
            "group = None",
        ),
    ),
    *mistakes_in(
        refopt.Optimizer.step,
        (
            "step-count-shared",
            "All parameters share one step count, so one that joins late is not bias-corrected.",
            "if rule.shared_step:",
            "if True:",
        ),
        (
            "missing-gradient-as-zero",
            "A parameter without a gradient is stepped with zeros. It must be left alone.",
            "trees.flatten(gradients)",
            "{k: np.zeros_like(x) for k, x in leaves.items()} | trees.flatten(gradients)",
        ),
        (
            "later-tensors-skipped",
            "Of many tensors in one step, only the first batch is updated.",
            "self.clipping.apply(values).items()",
            "list(self.clipping.apply(values).items())[:12]",
        ),
        (
            "stopped-at-empty",
            "The tensors after an empty one are not updated.",
            "g, own)\n    totals",
            "g, own)\n            if not leaves[path].size: break\n    totals",
        ),
        (
            "tensors-swapped",
            "Tensors of one shape that are stepped as a batch come back in the wrong order.",
            "trees.with_leaves(parameters, leaves)",
            "trees.with_leaves(parameters, dict(zip(leaves, reversed(leaves.values()))) if len(leaves) > 7 and len({x.shape for x in leaves.values()}) == 1 else leaves)",
        ),
        (
            "gradient-overwritten",
            "Weight decay is added into the caller's gradient.",
            "g = from_pairs(g) if",
            "path in rows or np.copyto(gradients[path], g + getattr(rule, 'weight_decay', 0) * x, 'unsafe'); g = from_pairs(g) if",
        ),
    ),
    *mistakes_in(
        optimizer._read_gradients,
        (
            "gradient-strides-ignored",
            "A strided gradient is read as if its elements lay side by side.",
            "as_floats('the gradient', g)",
            "np.lib.stride_tricks.as_strided(g, g.shape, g.copy('K').strides)",
        ),
        (
            "idle-rows-step",
            "Rows without a gradient decay and coast. In a row-sparse step they stand still.",
            "rows[path], values[path] = (g.indices, g.values)",
            "values[path] = np.zeros(parameters[path].shape); values[path][g.indices] = g.values",
        ),
    ),
    *mistakes_in(
        rows.summed,
        (
            "repeated-rows-overwritten",
            "Of a row that is named twice, only the last gradient counts. They must be summed.",
            "np.add.at(total,",
            "np.ndarray.__setitem__(total,",
        ),
    ),
    *mistakes_in(
        add_ons.downhill,
        ("maximize-ignored", "`maximize` has no effect.", "rule.maximize", "False"),
    ),
    *mistakes_in(
        ReferenceRun.step,
        (
            "gradient-buffer-kept",
            "A moment starts as the caller's own gradient buffer, which the caller then overwrites.",
            "self.parameters, self.state = optimizer.step(",
            "self.state = replace(self.state, parameters={k: replace(s, **{n: abs(gradients[k]).flat[:m.size].reshape(m.shape) for n, m in list(s.arrays().items())[:1]}) for k, s in self.state.parameters.items()}) if self.request.get('reuses_gradients') and self.state.step == 1 else self.state; self.parameters, self.state = optimizer.step(",
        ),
    ),
    *mistakes_in(
        ReferenceRun.change,
        (
            "changed-settings-ignored",
            "Hyperparameters are read once, so a later change has no effect.",
            "requests.optimizer_of(self.request)",
            "self.optimizer",
        ),
    ),
    *mistakes_in(
        ReferenceRun.restore,
        (
            "state-stale-after-load",
            "An optimizer that has already stepped goes on with its old state after a load.",
            "self.state = saved",
            "pass",
        ),
    ),
    *mistakes_in(
        ReferenceRun.edit,
        (
            "edited-parameters-ignored",
            "The step works on its own copy of a parameter, and misses the caller's changes.",
            " | parameters",
            "",
        ),
    ),
    *mistakes_in(
        ReferenceRun.reload,
        (
            "state-narrowed-on-load",
            "Moments lose bits in saving and loading, as when they are cast to the parameter's dtype.",
            "refopt.into_item(self.state)",
            "refopt.into_item(self.state, 'full' if self.request['dtype'] == 'float64' else 'half' if self.request['dtype'] != 'float32' else None)",
        ),
        (
            "state-lost-on-load",
            "The state starts afresh after it is saved and loaded.",
            "refopt.into_item(self.state)",
            "refopt.into_item(refopt.OptimizerState())",
        ),
        (
            "step-count-lost-on-load",
            "The moments survive saving and loading, but the step count restarts.",
            "refopt.into_item(self.state)",
            "refopt.into_item(refopt.OptimizerState(0, {k: replace(s, step=0) for k, s in self.state.parameters.items()}))",
        ),
    ),
    *mistakes_in(
        decay,
        ("decay-ignored", "Weight decay has no effect.", "not strength", "True"),
        (
            "decay-of-the-other-kind",
            "Weight decay is L2 where it should be decoupled, or the reverse.",
            "if decoupled:",
            "if not decoupled:",
        ),
        (
            "decay-without-rate",
            "Decoupled weight decay is not multiplied by the learning rate.",
            "lr * strength",
            "strength",
        ),
    ),
]


def cases() -> list[Case]:
    """Updates too small for 16 bits, which must still add up."""
    sgd, adam = Recipes(refopt.SGD), Recipes(refopt.Adam)
    return [
        recipes.case(
            f"small-updates-{dtype}",
            "residual-dropped",
            dtype=dtype,
            x=np.linspace(1.25, 1.75, 3),
            g=np.ones(3),
            steps=48,
            rate=0.45 * spacing,
            needs=["residual"],
            omitted=["state"],
        )
        for recipes in (sgd, adam)
        for dtype, spacing in (("bfloat16", 2**-7), ("float16", 2**-10))
    ]
