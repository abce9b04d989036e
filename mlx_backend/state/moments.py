"""A rule's view of its state in one step: float32 arrays, whatever they are stored in."""

import mlx.core as mx

from mlx_backend.kernels import narrow
from mlx_backend.kernels.dtypes import widened
from mlx_backend.state.fields import RESIDUAL, Fields, decoded, encoded
from refopt.arrays import Shape


class Moments:
    """Reads the stored arrays, and collects their successors in `new`.

    Attributes:
        shape: That of one parameter. The arrays may have a batch axis in front of it.
        step: The number of this step, counted from 1.
        index: Each element's row-major index in its parameter, for stochastic rounding.
    """

    def __init__(self, shape: Shape, fields: Fields, step: mx.array, index: mx.array) -> None:
        self.shape, self.step, self.index = shape, step, index
        self.old, self.new = fields, dict(fields)

    def __getitem__(self, name: str) -> mx.array:
        return decoded(self.old, name, self.shape)

    def put(self, name: str, value: mx.array) -> mx.array:
        """Store a moment, and return it as it was given."""
        kept = self.old[name].dtype
        if kept.size >= 4:
            self.new[name] = value.astype(kept)
        else:
            self.new |= encoded(name, value, self.shape, kept, self._random(name))
        return value

    def master(self, x: mx.array) -> mx.array:
        """The parameter with all the bits that are known of it."""
        return narrow.join(x, self.old[RESIDUAL]) if RESIDUAL in self.old else widened(x)

    def rounded(self, master: mx.array, dtype: mx.Dtype) -> mx.array:
        """The parameter to hand back, from its new `master`."""
        if dtype.size > 2:
            return master.astype(dtype)
        if RESIDUAL not in self.old:
            return narrow.round_stochastically(master, dtype, self._random("parameter"))
        x, self.new[RESIDUAL] = narrow.split(master, dtype)
        return x

    def _random(self, name: str) -> mx.array:
        return narrow.random_bits(self.index, self.step, name)
