"""One optimizer for the twiddles of an encoder and a decoder."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from refopt.arrays import Array
from refopt.records.items import Recordable
from refopt.rules.twiddle import Method, Twiddle, TwiddleState
from refopt.trees import naming
from refopt.validation import DecayRate, NonNegative, PositiveCount


@dataclass(eq=False)
class TwiddleOptState(Recordable):
    """The `Twiddle` rule for two flat (re, im) buffers, with their state.

    Args:
        optimizer: "sgd", "adam" or "diag_precond".
        enc_len: The number of floats in the encoder, two per twiddle.
        dec_len: The same for the decoder.
        on_angles: Make "sgd" turn the twiddles instead of stepping in the plane.
        encoder: The encoder's state, once it has taken a step.
        decoder: The decoder's.
    """

    optimizer: Method
    enc_len: PositiveCount
    dec_len: PositiveCount
    _: KW_ONLY
    beta1: DecayRate = 0.9
    beta2: DecayRate = 0.999
    eps: NonNegative = 1e-8
    on_angles: bool = False
    encoder: TwiddleState | None = None
    decoder: TwiddleState | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, length in self.lengths.items():
            with naming(name):
                self.rule().check_parameter((length,), "float32")
                if state := getattr(self, name):
                    self.rule().check_state((length,), state)

    @property
    def lengths(self) -> dict[str, int]:
        """The length of each buffer, by name."""
        return {"encoder": self.enc_len, "decoder": self.dec_len}

    @property
    def step(self) -> int:
        """How many steps the pair has taken."""
        return self.encoder.step if self.encoder else 0

    def rule(self, lr: float = 0.0, grad_clip: float = 0.0, project: bool = True) -> Twiddle:
        """The rule that a step with these arguments applies to each buffer."""
        return Twiddle(
            lr,
            self.optimizer,
            betas=(self.beta1, self.beta2),
            eps=self.eps,
            on_angles=self.on_angles,
            grad_clip=grad_clip,
            project=project,
        )

    def check_lengths(self, encoder: Any, decoder: Any) -> None:
        """Raise unless the buffers have the lengths that this state was made for."""
        for (name, length), buffer in zip(self.lengths.items(), (encoder, decoder), strict=True):
            if buffer.size != length:
                raise ValueError(f"the {name} has {buffer.size} floats, expected {length}")

    def step_pair(
        self,
        encoder: Array,
        decoder: Array,
        enc_grad: Array,
        dec_grad: Array,
        lr: float,
        grad_clip: float = 0.0,
        project: bool = True,
    ) -> tuple[Array, Array]:
        """The new encoder and decoder. Each is clipped on its own. The state here advances."""
        self.check_lengths(encoder, decoder)
        rule = self.rule(lr, grad_clip, project)
        with naming("encoder"):
            encoder, first = rule.step(encoder, enc_grad, self.encoder or rule.init(encoder))
        with naming("decoder"):
            decoder, second = rule.step(decoder, dec_grad, self.decoder or rule.init(decoder))
        self.encoder, self.decoder = first, second
        return encoder, decoder
