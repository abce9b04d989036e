"""The reference as a target. With a mistake planted in it, it shows what that mistake does."""

from dataclasses import replace
from typing import Any

import numpy as np

import refopt
from conformance.protocol import requests
from conformance.protocol.case import Reply, Request
from conformance.targets.calls import answer_call
from conformance.targets.run import Run
from conformance.targets.target import Target
from refopt.arrays import Array


class ReferenceRun(Run):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.optimizer, self.state = requests.optimizer_of(request), requests.state_of(request)
        self.parameters = {
            path: self.laid_out("parameters", x, np.asanyarray)
            for path, x in request["parameters"].items()
        }

    def step(self, learning_rate: float, step: dict[str, Any]) -> dict[str, Array]:
        rule = self.optimizer.rule
        if rule.READS_RATE_ONCE:
            optimizer = replace(self.optimizer, rule=replace(rule, learning_rate=learning_rate))
        else:
            optimizer = replace(self.optimizer, schedule=lambda _: learning_rate)
        gradients = requests.gradients_of(
            step, lambda g: self.laid_out("gradients", g, np.asanyarray)
        )
        self.parameters, self.state = optimizer.step(self.parameters, gradients, self.state)
        return {path: g for path, g in gradients.items() if isinstance(g, np.ndarray)}

    def saved(self) -> refopt.OptimizerState:
        return self.state

    def restore(self, saved: refopt.OptimizerState) -> None:
        self.state = saved

    def change(self, settings: dict[str, Any]) -> None:
        self.optimizer = requests.optimizer_of(self.request)

    def edit(self, parameters: dict[str, Array]) -> None:
        self.parameters = self.parameters | parameters

    def reload(self) -> None:
        self.state = refopt.from_item(refopt.into_item(self.state))

    def evaluation_parameters(self) -> dict[str, Array]:
        return self.optimizer.evaluation_parameters(self.parameters, self.state)

    def outputs(self) -> Reply:
        return {"parameters": self.parameters} | requests.reply_of(self.state)


class ReferenceTarget(Target):
    name = "refopt"
    version = f"NumPy {np.__version__}"
    supports = {"*": requests.EVERYTHING}  # noqa: RUF012

    def run(self, request: Request) -> Reply:
        if request["kind"] == "call":
            return answer_call(request, refopt, refopt.schedules, lambda a: a, np.asanyarray)
        return ReferenceRun(request).finish()


def targets(device: str | None) -> list[Target]:
    """The one variant."""
    target = ReferenceTarget()
    target.require_device(device)
    return [target]
