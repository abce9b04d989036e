"""Small targets that differ from the reference on purpose, as real libraries do."""

from dataclasses import replace

import numpy as np

from conformance.protocol.requests import given_settings, with_switches
from conformance.targets.reference import ReferenceRun
from conformance.targets.target import Target
from refopt.arrays import dtype_named

BFLOAT16 = dtype_named("bfloat16")
FEATURES = ["float32", "bfloat16", "missing-gradient", "any-rank", "read-state"]


class Library(Target):
    """One rule. It takes the settings in `takes`, and has these values for all that are not given.

    `store` rounds a moment between steps. `deaf` are settings that it takes and ignores.
    """

    def __init__(self, rule, takes="", store=None, overwrites=False, deaf=(), **own):
        self.supports = {rule: {*FEATURES, *takes.split()}}
        self.own, self.store, self.overwrites, self.deaf = own, store, overwrites, deaf

    def run(self, request):
        (features,) = self.supports.values()
        assert features | {"learning_rate"} >= set(request["given"])
        given = {k: v for k, v in given_settings(request).items() if k not in self.deaf}
        request = with_switches(request | {"settings": {}}, self.own | given)
        reply = StoringRun(request, self.store).finish()
        if self.overwrites:
            reply["gradients"] = {name: 0 * g for name, g in reply["gradients"].items()}
        return reply


class StoringRun(ReferenceRun):
    def __init__(self, request, store):
        super().__init__(request)
        self.store = store

    def step(self, learning_rate, step):
        gradients = super().step(learning_rate, step)
        for path, state in self.state.parameters.items() if self.store else ():
            orders = state.moment_orders()
            stored = {
                k: self.store(m, orders[k] == 1) for k, m in state.arrays().items() if k in orders
            }
            self.state.parameters[path] = replace(state, **stored)
        return gradients


def in_bfloat16(moment, signed):
    return moment.astype(BFLOAT16).astype(moment.dtype)


def in_8_bits(least, block=256):
    """Rounds to the nearest of the codes of Dettmers et al. (2022), block by block."""

    def store(moment, signed):
        if moment.size < max(least, 1):
            return moment
        counts = 2 ** np.arange(not signed, 7 + (not signed))
        decades = [0.1 + 0.9 * (np.arange(n) + 0.5) / n for n in counts]
        codes = np.concatenate([[0], *(d / 10 ** (6 - i) for i, d in enumerate(decades)), [1]])
        blocks = np.pad(abs(moment).ravel(), (0, -moment.size % block)).reshape(-1, block)
        top = np.maximum(blocks.max(axis=1, keepdims=True), 1e-37)
        nearest = codes[np.searchsorted((codes[1:] + codes[:-1]) / 2, blocks / top)] * top
        magnitude = nearest.ravel()[: moment.size].reshape(moment.shape)
        return np.asarray(np.sign(moment) * magnitude, moment.dtype)

    return store


class Float32Rope(Target):
    """Rotary encoding with float32 throughout, and with linear scaling as its only one."""

    supports = {"Rotary": ["float32", "bfloat16", "linear", "offset-per-row"]}  # noqa: RUF012

    def __init__(self, adjacent=False, base_error=0.0):
        self.adjacent, self.base_error = adjacent, base_error

    def run(self, request):
        config, x = request["settings"]["config"], request["arguments"]["x"]
        dims, offset = config["head_dim"], request["arguments"]["offset"]
        base = np.float32(config["rope_theta"] + self.base_error)
        theta = 1 / base ** (np.arange(0, dims, 2, dtype=np.float32) / dims)
        theta /= (config["rope_scaling"] or {"factor": 1})["factor"]
        positions = offset.reshape(offset.shape + (1,) * (x.ndim - 2) * offset.ndim)
        angle = (positions + np.arange(x.shape[-2]))[..., None].astype(np.float32) * theta
        pairs = np.arange(dims // 2)
        a, b = (2 * pairs, 2 * pairs + 1) if self.adjacent else (pairs, pairs + dims // 2)
        y, cos, sin = x.astype(np.float32), np.cos(angle), np.sin(angle)
        y[..., a], y[..., b] = y[..., a] * cos - y[..., b] * sin, y[..., b] * cos + y[..., a] * sin
        return {"results": {"0": y.astype(x.dtype)}}


LION = Library("Lion", "betas weight_decay")
ADJACENT_ROPE = Float32Rope(adjacent=True)
