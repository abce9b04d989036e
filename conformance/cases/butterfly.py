"""Cases and mistakes for the butterfly network and its gradient."""

from conformance.protocol.case import Case
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import call, generator, ordinary
from refopt import butterfly

MISTAKES = [
    *mistakes_in(
        butterfly._backward,
        (
            "butterfly-gradient-no-conjugate",
            "The twiddle's gradient accumulates e·q, without the conjugate of q.",
            "np.conj(q)",
            "q",
        ),
        (
            "butterfly-reversal-not-undone",
            "The bit reversal is not undone between the decoder's backward pass and the encoder's.",
            "g[..., bit_reversal(n)]",
            "g",
        ),
    ),
    *mistakes_in(
        butterfly._forward,
        (
            "butterfly-no-bit-reversal",
            "The input is not put in bit-reversed order.",
            "signal[..., bit_reversal(signal.shape[-1])]",
            "signal",
        ),
    ),
    *mistakes_in(
        butterfly.inverse,
        (
            "butterfly-inverse-normalized",
            "The inverse divides by n. It must not.",
            "np.conj(spectrum)",
            "np.conj(spectrum) / spectrum.shape[-1]",
        ),
    ),
    *mistakes_in(
        butterfly.loss,
        (
            "butterfly-loss-doubled",
            "The loss lacks its factor 1/2.",
            "2 * signal.size",
            "signal.size",
        ),
    ),
]


def cases() -> list[Case]:
    rng = generator("butterfly")
    encoder, decoder = (butterfly.exact_twiddles(8) + ordinary(rng, (24,)) / 8 for _ in range(2))
    signal, weight = ordinary(rng, (3, 8)), {"spectrum_weight": 1 / 2}
    pair = {"encoder": encoder, "decoder": decoder, "signal": signal}
    rows = [
        ("transform", "butterfly-no-bit-reversal", {"twiddles": encoder, "signal": signal}, {}),
        ("inverse", "butterfly-inverse-normalized", {"twiddles": decoder, "spectrum": signal}, {}),
        ("loss", "butterfly-loss-doubled", pair, weight),
        (
            "loss_gradient",
            "butterfly-gradient-no-conjugate butterfly-reversal-not-undone",
            pair,
            weight,
        ),
    ]
    return [
        call(
            f"butterfly/{name.replace('_', '-')}",
            "Butterfly",
            catches,
            f"butterfly.{name}",
            arguments,
            settings,
            [name],
        )
        for name, catches, arguments, settings in rows
    ]
