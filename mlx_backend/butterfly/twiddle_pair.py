"""One optimizer for the twiddles of an encoder and a decoder."""

from dataclasses import replace
from typing import Any, Self

import mlx.core as mx

import refopt
from mlx_backend.rules.twiddle import Twiddle
from refopt.checkpoint import Slot
from refopt.records.files import FilePath, blaming, read_item
from refopt.records.items import Precision


class TwiddleOptState:
    """`refopt.TwiddleOptState` on MLX, with the same arguments, which also read as attributes."""

    def __init__(self, optimizer: Any, enc_len: int, dec_len: int, **settings: Any) -> None:
        self._spec = refopt.TwiddleOptState(optimizer, enc_len, dec_len, **settings)
        self._optimizer = Twiddle(**self._spec.rule().settings())
        self._adopt(self._spec)

    def _adopt(self, spec: refopt.TwiddleOptState) -> None:
        rule = spec.rule()
        slots = {name: Slot((length,), "float32") for name, length in spec.lengths.items()}
        states = {k: getattr(spec, k) or rule.blank_state(slot.shape) for k, slot in slots.items()}
        saved = refopt.Checkpoint(
            refopt.Optimizer(rule), refopt.OptimizerState(spec.step, states), slots
        )
        for name in ("method", "betas", "eps", "on_angles"):
            setattr(self._optimizer, name, getattr(rule, name))
        self._optimizer.restore(saved, keep_hyperparameters=True)
        self._spec = replace(spec, encoder=None, decoder=None)

    def step_pair(
        self,
        encoder: mx.array,
        decoder: mx.array,
        enc_grad: mx.array,
        dec_grad: mx.array,
        lr: float | mx.array,
        grad_clip: float = 0.0,
        project: bool = True,
    ) -> tuple[mx.array, mx.array]:
        """The new encoder and decoder. Each is clipped on its own. The state here advances."""
        self._spec.check_lengths(encoder, decoder)
        optimizer = self._optimizer
        optimizer.learning_rate, rule = lr, optimizer.settings.rule
        for name, value in (("grad_clip", grad_clip), ("project", project)):
            if getattr(rule, name) != value:  # checking a setting takes as long as a small step
                setattr(optimizer, name, value)
        new = optimizer.apply_gradients(
            {"encoder": enc_grad.flatten(), "decoder": dec_grad.flatten()},
            {"encoder": encoder.flatten(), "decoder": decoder.flatten()},
        )
        return new["encoder"].reshape(encoder.shape), new["decoder"].reshape(decoder.shape)

    @property
    def state(self) -> dict[str, Any]:
        """The arrays, for `mx.eval` and for the `inputs` and `outputs` of `mx.compile`."""
        return self._optimizer.state

    def recorded(self) -> refopt.TwiddleOptState:
        """The same state in the reference, which is what `refopt.save` writes."""
        states: dict[str, Any] = self._optimizer.checkpoint().state.parameters
        begun = {name: state.copy() for name, state in states.items() if _has_begun(state)}
        return replace(self._spec, **begun)

    def into_item(self, precision: Precision | None = None) -> dict[str, Any]:
        """The item of `refopt.TwiddleOptState`. See `refopt.into_item`."""
        return self.recorded().into_item(precision)

    @classmethod
    def from_item(cls, item: Any) -> Self:
        """The pair that an item of either package describes. Its moments become float32."""
        spec = refopt.TwiddleOptState.from_item(item)
        return cls(**spec.recorded_fields())

    def copy(self) -> Self:
        """A pair that goes on as this one would, and shares nothing with it."""
        return self.from_item(self.into_item())

    def __repr__(self) -> str:
        return repr(self.recorded())

    def save(self, path: FilePath) -> None:
        """Write the state. The twiddles themselves are the caller's."""
        refopt.save(path, self)

    def load(self, path: FilePath) -> Self:
        """Go on from a state that was saved for the same method and lengths."""
        with blaming(path):
            saved = refopt.TwiddleOptState.from_item(read_item(path))
            found, needed = ((s.optimizer, s.enc_len, s.dec_len) for s in (saved, self._spec))
            if found != needed:
                raise refopt.RecordError(f"it holds the state for {found}, not for {needed}")
        self._adopt(saved)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self._adopt(replace(self.recorded(), **{name: value}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.recorded(), name)


def _has_begun(state: refopt.State) -> bool:
    """The reference has None in place of a state that is still blank."""
    return bool(state.step) or any(moment.any() for moment in state.arrays().values())
