"""The methods that average micro-batches, for one optimizer and for several."""

import mlx.core as mx

from mlx_backend.engine.stepper import Stepper
from mlx_backend.kernels import device
from refopt.trees import Tree


class Accumulates:
    """The part of an optimizer that gathers the gradients of several batches for one step."""

    def _steppers(self) -> list[Stepper]:
        raise NotImplementedError

    def accumulate(self, gradients: Tree, weight: float | mx.array = 1.0) -> None:
        """Add one micro-batch to a float32 mean, which is part of `state` and is saved with it.

        Args:
            weight: How much it counts, such as its number of tokens. With 0, it is left out.
        """
        stepper = self._first_stepper()
        with device.entered(stepper.place):
            stepper.accumulator.add(gradients, weight)

    def pop_accumulated(self) -> Tree:
        """The mean of the micro-batches since the last call, to pass to `update`."""
        stepper = self._first_stepper()
        with device.entered(stepper.place):
            return stepper.accumulator.pop()

    def _first_stepper(self) -> Stepper:
        if steppers := self._steppers():
            return steppers[0]
        raise TypeError("accumulating needs a part that is an optimizer of mlx_backend")
