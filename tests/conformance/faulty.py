"""The reference with faults of the kinds that kernels have. None of them is in the catalogue."""

import fnmatch
from dataclasses import replace

import numpy as np

from conformance.checking import runner
from conformance.checking.diagnosis import diagnose
from conformance.checking.experiments import Bench
from conformance.protocol.requests import LATER_FEATURES
from conformance.targets.reference import ReferenceRun, ReferenceTarget

GOLDEN = runner.select()


def chosen(*patterns):
    return [case for case in GOLDEN if any(fnmatch.fnmatch(case.id, own) for own in patterns)]


def diagnosis_of(target, *patterns):
    cases = [case for case in chosen(*patterns) if not case.pinned]
    (found,) = diagnose(runner.check(target, cases), Bench([target], cases))
    return found


class Faulty(ReferenceTarget):
    """Changes each request before it is run, or the run after each step."""

    name = "faulty"
    supports = {"*": {"*", *LATER_FEATURES}}  # noqa: RUF012

    def __init__(self, request=None, after_step=None):
        self.changed, self.after_step = request or (lambda request: request), after_step

    def run(self, request):
        after_step = self.after_step

        class Run(ReferenceRun):
            def step(self, learning_rate, step):
                before = self.parameters
                gradients = super().step(learning_rate, step)
                if after_step:
                    after_step(self, before, step)
                return gradients

        with np.errstate(all="ignore"):
            return Run(self.changed(request)).finish()


def spoiling(where, value=lambda old, new: old):
    """Gives another value to the elements that `where(run, position, x, flat index)` picks."""

    def after_step(run, before, step):
        for position, (name, old) in enumerate(before.items()):
            new, index = run.parameters[name], np.arange(old.size).reshape(old.shape)
            picked = where(run, position, old, index)
            run.parameters[name] = np.where(picked, value(old, new), new).astype(old.dtype)

    return Faulty(after_step=after_step)


def damped(where):
    """Makes the chosen elements' updates too short, by an amount that no setting explains."""
    return spoiling(where, lambda old, new: new + (old - new) * np.sin(old.astype(float)) ** 2 / 2)


def using(name, law):
    """Uses another value of a setting than it is given."""

    def changed(request):
        def within(settings):
            return settings | {name: law(settings[name])} if name in settings else settings

        groups = [own | {"settings": within(own["settings"])} for own in request.get("groups", ())]
        steps = [within(step) for step in request["steps"]]
        return request | {"settings": within(request["settings"]), "groups": groups, "steps": steps}

    return Faulty(changed)


def overlapping(chunk):
    """Steps the first element of each later chunk twice."""

    def after_step(run, before, step):
        once, state = run.parameters, run.state
        earlier = {k: replace(own, step=own.step - 1) for k, own in state.parameters.items()}
        run.state = replace(state, parameters=earlier)
        ReferenceRun.step(run, step["learning_rate"], step)

        def merged(first, second):
            index = np.arange(first.size).reshape(first.shape)
            return np.where((index % chunk == 0) & (index > 0), second, first)

        run.parameters = {k: merged(x, run.parameters[k]) for k, x in once.items()}
        twice = {k: own.arrays() for k, own in run.state.parameters.items()}
        states = {
            k: replace(own, **{n: merged(m, twice[k][n]) for n, m in own.arrays().items()})
            for k, own in state.parameters.items()
        }
        run.state = replace(state, parameters=states)

    return Faulty(after_step=after_step)


class MisreportsState(Faulty):
    def run(self, request):
        reply = super().run(request)
        for own in reply["state"].values():
            own["exp_avg_sq"] = np.sqrt(own["exp_avg_sq"])
        return reply


def _raise_on_scalars(request):
    if any(not x.ndim for x in request["parameters"].values()):
        raise IndexError(f"none of {len(request['parameters'])} tensors may be a scalar")
    return request


def _follows(run, position, test):
    return any(map(test, list(run.parameters.values())[:position]))


def _was_reloaded(run):
    return any(step["reload"] for step in run.request["steps"][: run.state.step])


def _tile_corner(x, index):
    if x.ndim != 2 or min(x.shape) < 32:
        return False
    row, column = divmod(index, x.shape[1])
    return (row >= x.shape[0] // 32 * 32) & (column >= x.shape[1] // 32 * 32)


# For each fault: the target, its rule, and what the diagnosis must say.
FAULTS = {
    "tail-of-4": (
        spoiling(lambda run, n, x, i: i >= x.size // 4 * 4),
        "adamw",
        ["left untouched", "last whole block of 4."],
    ),
    "tail-of-long-tensors": (
        spoiling(lambda run, n, x, i: (i >= x.size // 256 * 256) & (x.size > 4096)),
        "adamw",
        ["left untouched", "block of 256", "size is at least 4,097"],
    ),
    "tail-in-bfloat16": (
        damped(lambda run, n, x, i: (i >= x.size // 8 * 8) & (x.dtype.name == "bfloat16")),
        "adamw",
        ["block of 8.", "dtype is bfloat16"],
    ),
    "second-chunk-on": (
        damped(lambda run, n, x, i: i >= 65536),
        "adamw",
        ["from index 65,536 on"],
    ),
    "last-of-each-chunk": (
        spoiling(lambda run, n, x, i: i % 2048 == 2047),
        "sgd",
        ["left untouched", "the last element of each block of 2,048"],
    ),
    "overlap": (
        overlapping(1024),
        "adamw",
        ["stepped twice", "first element of each block of 1,024 after the first"],
    ),
    "one-lane": (
        spoiling(lambda run, n, x, i: (i % 4 == 2) & (i < x.size // 4 * 4)),
        "sgd",
        ["element 2 of each block of 4"],
    ),
    "exact-multiple": (
        spoiling(lambda run, n, x, i: (i >= x.size - 512) & (x.size % 512 == 0)),
        "sgd",
        ["512 elements", "multiple of 512"],
    ),
    "from-tensor-110": (
        spoiling(lambda run, n, x, i: n >= 110),
        "adamw",
        ["Whole tensors are left untouched", "counted from 0, is at least 110 (right at 109)"],
    ),
    "every-36th-tensor": (
        spoiling(lambda run, n, x, i: n % 36 == 35),
        "sgd",
        ["35, 71", "36 apart"],
    ),
    "after-an-empty-tensor": (
        damped(lambda run, n, x, i: _follows(run, n, lambda x: not x.size)),
        "adamw",
        ["comes after an empty one"],
    ),
    "next-to-a-scalar": (
        spoiling(lambda run, n, x, i: n and not list(run.parameters.values())[n - 1].ndim),
        "sgd",
        ["directly follows a scalar"],
    ),
    "above-a-size": (
        damped(lambda run, n, x, i: x.size >= 4096),
        "adamw",
        ["size is at least 4,096 (right at 4,095)"],
    ),
    "corner-tile": (
        spoiling(lambda run, n, x, i: _tile_corner(x, i)),
        "muon",
        ["left untouched", "in the last corner"],
    ),
    "tall-matrices": (
        damped(lambda run, n, x, i: x.ndim == 2 and x.shape[0] > x.shape[1]),
        "muon",
        ["more rows than columns"],
    ),
    "channels-last": (
        damped(lambda run, n, x, i: "channels-last" in run.request.get("layout", {}).values()),
        "adamw",
        ["channels-last view", "is right with contiguous arrays"],
    ),
    "float16": (damped(lambda run, n, x, i: x.dtype == np.float16), "sgd", ["dtype is float16"]),
    "reload": (
        damped(lambda run, n, x, i: _was_reloaded(run)),
        "adamw",
        ["saved and loaded", "is right without the reload", "just after the reload"],
    ),
    "group": (
        Faulty(lambda r: r | {"groups": [g | {"settings": {}} for g in r.get("groups", ())]}),
        "adamw",
        ["in a group other than the first", "is right without groups"],
    ),
    "reused-buffers": (
        damped(lambda run, n, x, i: run.request.get("reuses_gradients", False)),
        "sgd",
        ["gradient buffers are reused"],
    ),
    "maximize-with-nesterov": (
        Faulty(lambda r: r | {"maximize": r.get("maximize") and not r["settings"]["nesterov"]}),
        "sgd",
        ["maximize is on", "nesterov is on"],
    ),
    "late-steps": (
        damped(lambda run, n, x, i: run.state.step > 256),
        "adamw",
        ["step's number is at least 257", "(t = 257)"],
    ),
    "amsgrad": (
        damped(lambda run, n, x, i: run.request["settings"]["amsgrad"]),
        "adamw",
        ["amsgrad is on"],
    ),
    "state-only": (MisreportsState(), "adamw", ["parameters are right", "wrong in exp_avg_sq"]),
    "eps-clamped": (
        using("eps", lambda eps: max(eps, 3e-9)),
        "adamw",
        ["eps is clamped from below"],
    ),
    "beta-clamped": (
        using("betas", lambda betas: [betas[0], min(betas[1], 0.9995)]),
        "adamw",
        ["betas[1] is clamped from above", "acts as 0.9995."],
    ),
    "rate-clamped": (
        using("learning_rate", lambda rate: min(rate, 10.0)),
        "sgd",
        ["learning_rate is clamped from above", "acts as 10."],
    ),
    "eps-ignored": (using("eps", lambda _: 1e-8), "adamw", ["eps is ignored", "acts as 1e-08"]),
    "decay-halved": (
        using("weight_decay", lambda decay: decay / 2),
        "sgd",
        ["weight_decay acts as 0.5 times"],
    ),
    "raises-on-scalars": (Faulty(_raise_on_scalars), "sgd", ["IndexError", "is a scalar"]),
}
