"""Cases and mistakes for clipping and for skipped steps."""

import numpy as np

import refopt
from conformance.cases.adam import LOUD
from conformance.protocol.case import Case
from conformance.suite import at_scale
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import Recipes
from refopt.clipping import Clipping, global_norm

MISTAKES = [
    *mistakes_in(
        Clipping.apply,
        (
            "clip-per-tensor",
            "Each tensor is clipped by its own norm where the joint norm is asked for.",
            "g * factor for",
            "g * self.factor(limit, global_norm([g])) for",
        ),
        (
            "clip-jointly",
            "The joint norm is used where each tensor's own is asked for.",
            "global_norm([g])",
            "global_norm(gradients.values())",
        ),
        (
            "clip-value-one-sided",
            "Only positive elements are clipped.",
            "np.maximum(g, -limit)",
            "g",
        ),
    ),
    *mistakes_in(
        Clipping.factor,
        (
            "clip-scales-up",
            "Gradients below the limit are scaled up to it.",
            "np.maximum(norm + self.clip_eps, limit)",
            "(norm + self.clip_eps)",
        ),
        (
            "clip-eps-added",
            "1e-6 is added to the norm, which shows for small gradients.",
            "self.clip_eps",
            "1e-06",
        ),
    ),
    *mistakes_in(
        global_norm,
        (
            "clip-norm-overflows",
            "The squares overflow float32, so huge gradients are clipped to zero.",
            "largest * np.sqrt(np.sum((elements / largest) ** 2))",
            "np.sqrt(np.sum(elements.astype(np.float32) ** 2))",
        ),
        (
            "clip-norm-truncated",
            "The norm leaves out the end of a long tensor.",
            "np.ravel(g)",
            "np.ravel(g)[:32768]",
        ),
        (
            "clip-norm-of-first-batch",
            "Of many tensors, only the first batch counts toward the norm.",
            "for g in gradients",
            "for g in list(gradients)[:29]",
        ),
        (
            "clip-norm-in-16-bits",
            "The norm is summed in bfloat16, where the sum stops growing.",
            "np.sum((elements / largest) ** 2)",
            "float(sum((b := ((elements / largest) ** 2).astype('bfloat16'))[1:], b[0]))",
        ),
    ),
    *mistakes_in(
        refopt.Optimizer.step,
        (
            "nonfinite-step-taken",
            "A step with a non-finite gradient is taken.",
            "self.clipping.refuses(norm)",
            "False",
        ),
        (
            "skipped-step-counted",
            "A skipped step advances the step counts.",
            "skipped_steps=state.skipped_steps + 1",
            "parameters={k: replace(s, step=s.step + 1) for k, s in state.parameters.items()}",
        ),
        (
            "clip-rows-before-summing",
            "The norm is measured before repeated rows are summed. It must be the dense gradient's.",
            "self.clipping.apply(values)",
            "{k: g * self.clipping.factor(self.clipping.limits[0], global_norm([gradients[k].values])) if k in rows and self.clipping.limits else self.clipping.apply(values)[k] for k, g in values.items()}",
        ),
    ),
]


def cases() -> list[Case]:
    r, pair = Recipes(refopt.SGD, subject="Clipping"), [(3, 5), (7,)]

    def limit(**limits: float) -> Clipping:
        return Clipping(**limits, skip_nonfinite=False)

    adam, guard = (
        Recipes(refopt.Adam, LOUD, subject="Clipping"),
        Clipping(max_grad_norm=1.0, skip_nonfinite=True),
    )
    skips = []
    for name, value in (("infinity", np.inf), ("nan", np.nan)):
        skips.append(
            adam.case(
                f"skip-{name}",
                "nonfinite-step-taken skipped-step-counted",
                shapes=pair,
                steps=3,
                clipping=guard,
            )
        )
        skips[-1].request["steps"][1]["gradients"]["w1"][5] = value
    values = np.array([[3, 1], [-1, 2], [4, 1], [1, -2], [2, 3]]) / 2
    repeats = {"indices": np.array([4, 1, 4, 0, 4], np.int32), "values": values}
    row_cases = [
        r.case(
            f"repeated-rows-{name}",
            "clip-rows-before-summing repeated-rows-overwritten",
            shapes=[(6, 2)],
            g=repeats,
            clipping=limit(**{setting: 1}),
        )
        for name, setting in (("norm", "max_grad_norm"), ("tensor-norm", "max_tensor_norm"))
    ]
    return [
        *skips,
        *row_cases,
        *at_scale.clipped(r),
        r.case("global-norm", "clip-per-tensor", shapes=pair, clipping=limit(max_grad_norm=1)),
        at_scale.large(
            r,
            "long-norm",
            "clip-norm-truncated",
            [(0, (35_001,)), (1, (7,))],
            [(64,), (7,)],
            1,
            clipping=limit(max_grad_norm=64),
        ),
        r.case(
            "many-tensors-norm",
            "clip-norm-of-first-batch",
            shapes=[(9,)] * 33 + [(n,) for n in range(1, 9)],
            clipping=limit(max_grad_norm=8),
        ),
        at_scale.large(
            r,
            "many-tensor-norms",
            "clip-jointly",
            list(enumerate((n,) for n in (1, 7, 8, 9, 33, 1025, 2051))),
            [(n,) for n in (1, 7, 8, 9, 33, 64, 64)],
            1,
            clipping=limit(max_tensor_norm=2),
        ),
        r.case("below-limit", "clip-scales-up", shapes=pair, clipping=limit(max_grad_norm=64)),
        r.case(
            "tensor-norm", "clip-jointly", shapes=[(3, 5)] * 2, clipping=limit(max_tensor_norm=1)
        ),
        r.case("value", "clip-value-one-sided", clipping=limit(max_grad_value=1 / 2)),
        r.case(
            "tiny", "clip-eps-added", x=[0, 0], g=[3e-6, 4e-6], clipping=limit(max_grad_norm=1e-6)
        ),
        r.case(
            "huge", "clip-norm-overflows", x=[0, 0], g=[3e30, 4e30], clipping=limit(max_grad_norm=1)
        ),
        r.case(
            "bfloat16",
            "clip-norm-in-16-bits",
            dtype="bfloat16",
            x=np.zeros(600),
            g=np.ones(600),
            clipping=limit(max_grad_norm=1),
        ),
    ]
