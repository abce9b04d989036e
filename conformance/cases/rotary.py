"""Cases and mistakes for rotary encoding."""

from typing import Any

import numpy as np

from conformance.protocol.case import Case
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import call, generator, ordinary
from refopt import RotaryEncoding, rotary_scaling
from refopt.arrays import Shape
from refopt.rotary import axes
from refopt.rotary.config import scalings

MISTAKES = [
    *mistakes_in(
        RotaryEncoding.channels,
        (
            "rotary-other-pairing",
            "Adjacent channels are paired where the halves should be, or the reverse.",
            "== 'adjacent'",
            "!= 'adjacent'",
        ),
    ),
    *mistakes_in(
        RotaryEncoding.__call__,
        (
            "rotary-turns-backward",
            "The rotation has the wrong sign.",
            "turns[..., firsts, 1]",
            "-turns[..., firsts, 1]",
        ),
        (
            "rotary-offset-ignored",
            "The offset is ignored.",
            "start + np.arange",
            "0 * start + np.arange",
        ),
        (
            "rotary-one-offset",
            "The first batch row's offset is used for all.",
            "start + np.arange",
            "start.flat[0] + np.arange",
        ),
        (
            "rotary-offset-relative",
            "The offset counts from the table's first row. It is absolute.",
            "start + np.arange",
            "self.start_offset + start + np.arange",
        ),
        (
            "rotary-wrong-axis",
            "Positions run along axis 1, which is right only for rank 3.",
            "np.arange(x.shape[-2])",
            "np.broadcast_to(np.indices(x.shape[:-1])[min(1, x.ndim - 2)], x.shape[:-1])",
        ),
        (
            "rotary-attention-factor-ignored",
            "The attention factor is not applied.",
            "self.attention_factor_at(_length(at)) * ",
            "",
        ),
        (
            "rotary-rest-zeroed",
            "The channels beyond dims are not passed through.",
            "return y.",
            "y[..., self.dims:] = 0; return y.",
        ),
        (
            "rotary-other-side",
            "The first channels turn where the last should.",
            "self.side == 'last'",
            "False",
        ),
        (
            "rotary-positions-ignored",
            "The rows are numbered 0, 1, 2 although their positions are given.",
            "positions is None",
            "True",
        ),
        (
            "rotary-positions-without-offset",
            "The offset is not added to the given positions.",
            "start + given",
            "given",
        ),
    ),
    *mistakes_in(
        RotaryEncoding.along_axes,
        (
            "mrope-one-coordinate",
            "Every pair is turned by the first coordinate of the position.",
            "turns[axis]",
            "turns[0]",
        ),
    ),
    *mistakes_in(
        axes.interleaved,
        (
            "mrope-interleaved-as-sections",
            "Each coordinate takes a run of pairs, where they should take turns.",
            "return tuple(",
            "return sectioned(sizes) or tuple(",
        ),
        (
            "mrope-shares-ignored",
            "The coordinates go on taking turns after one has had its share.",
            "round < sizes[axis]",
            "True",
        ),
    ),
    *mistakes_in(
        RotaryEncoding.theta_at,
        (
            "rotary-length-ignored",
            "The frequencies stay as they are when the sequence outgrows the context.",
            "self.length_scaling.applies_at(length)",
            "False",
        ),
    ),
    *mistakes_in(
        rotary_scaling.LengthScaling.applies_at,
        (
            "longrope-switches-early",
            "A sequence that just fills the context is given the long factors.",
            "length > self.context",
            "length >= self.context",
        ),
        (
            "longrope-switches-late",
            "The farthest position is taken for the length, which is one more.",
            "length > self.context",
            "length - 1 > self.context",
        ),
    ),
    *mistakes_in(
        rotary_scaling.DynamicNtk.theta_at,
        (
            "dynamic-exponent",
            "The base is multiplied by the stretch, without the power dims / (dims − 2).",
            "(len(theta) - 1)",
            "len(theta)",
        ),
        (
            "dynamic-float32-stretch",
            "The stretch is rounded to float32, which shows at far offsets.",
            "theta / stretch",
            "theta / float(np.float32(stretch))",
        ),
    ),
    *mistakes_in(
        rotary_scaling.proportional,
        (
            "proportional-as-partial",
            "The frequencies are spread over the pairs that turn. They belong to the whole head.",
            "slowed(theta)",
            "slowed(theta ** (1 / fraction))",
        ),
    ),
    *mistakes_in(
        RotaryEncoding.compute_turns,
        (
            "rotary-float32-angles",
            "position × frequency is rounded to float32, which shows at far offsets.",
            "self.angles == 'float32'",
            "True",
        ),
        (
            "rotary-exact-angles",
            "Angles are exact where the float32 dialect is asked for.",
            "self.angles == 'float32'",
            "False",
        ),
        (
            "rotary-bfloat16-positions",
            "Positions are rounded to bfloat16.",
            "positions[..., None]",
            "positions[..., None].astype('bfloat16')",
        ),
    ),
    *mistakes_in(
        RotaryEncoding.from_fields,
        (
            "rotary-record-saves-nothing",
            "A scaling and a shift do not survive saving and loading.",
            "return rope",
            "return cls(rope.dims, pairing=rope.pairing)",
        ),
        (
            "rotary-record-forgets-length",
            "A loaded encoding no longer changes with the length of the sequence.",
            "return rope",
            "rope.length_scaling = None; return rope",
        ),
        (
            "rotary-record-forgets-axes",
            "A loaded encoding gives its pairs to other coordinates.",
            "return rope",
            "rope.axes = rope.axes and tuple(sorted(rope.axes)); return rope",
        ),
    ),
    *mistakes_in(
        scalings.scaling_arguments,
        (
            "rotary-scaling-dropped",
            "The config's rope scaling is ignored.",
            "return arguments",
            "return {'base': reading.base}",
        ),
    ),
    *mistakes_in(
        rotary_scaling.yarn,
        ("yarn-always-truncates", "truncate: false is ignored.", "if truncate:", "if True:"),
    ),
    *mistakes_in(
        rotary_scaling.yarn_attention_factor,
        (
            "yarn-given-factor-ignored",
            "The config's attention_factor is ignored.",
            "'attention_factor' in section",
            "False",
        ),
        (
            "yarn-mscale-ignored",
            "The ratio of mscale to mscale_all_dim is ignored.",
            "if section.get('mscale') and",
            "if False and",
        ),
    ),
]

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.0, 1.125, 1.25, 1.5, 1.75, 2.0, 2.5],
    "long_factor": [1.0, 1.5, 2.0, 4.0, 8.0, 16.0, 24.0, 32.0],
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0}
SECTIONED = {"rope_type": "mrope", "mrope_section": [2, 3, 3]}
INTERLEAVED = {"rope_type": "mrope", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
# The time, row and column of three patches, in each of two batch rows.
PATCHES = [[[4, 4, 5], [0, 900, 900]], [[4, 7, 9], [0, 30, 5000]], [[6, 4, 8], [0, 77, 12]]]


def _case(
    name: str,
    catches: str,
    shape: Shape = (2, 3, 16),
    offset: Any = 5,
    scaling: Any = None,
    dtype: str = "float32",
    positions: Any = None,
    **chosen: Any,
) -> Case:
    id = f"rotary/{name}"
    settings = {
        "pairing": "halves",
        "angles": "exact",
        "max_sequence_length": 16,
        "shift": 0,
        "reload": False,
    }
    config = {"head_dim": 16, "rope_theta": 10000.0, "rope_scaling": scaling}
    arguments = {"x": ordinary(generator(id), shape), "offset": np.array(offset, np.int32)}
    if scaling is DYNAMIC:
        config["max_position_embeddings"] = 3000
    if positions is not None:
        arguments["positions"] = np.array(positions, np.int32)
    needs = [
        *arguments.keys() & {"positions"},
        *chosen,
        *([scaling["rope_type"]] if scaling else []),
        *["offset-per-row"] * np.ndim(offset),
    ]
    return call(
        id,
        "Rotary",
        catches,
        "rotary",
        arguments,
        settings | chosen | {"config": config},
        needs,
        dtype,
    )


def cases() -> list[Case]:
    return [
        _case("halves", "rotary-other-pairing rotary-turns-backward"),
        _case("adjacent", "rotary-other-pairing", pairing="adjacent"),
        _case("rank-2", "rotary-offset-ignored", (3, 16)),
        _case("rank-4", "rotary-wrong-axis", (2, 2, 3, 16)),
        _case("decode", "rotary-offset-ignored", (3, 2, 1, 16), 77),
        _case("offset-per-row", "rotary-one-offset", (3, 2, 1, 16), [0, 9, 5000]),
        _case("partial", "rotary-rest-zeroed", (2, 3, 20)),
        _case("position-257", "rotary-bfloat16-positions", offset=257, dtype="bfloat16"),
        *(
            _case(f"offset-{n}", "rotary-float32-angles", (3, 16), n)
            for n in (10**5, 10**7, 2**24 + 1)
        ),
        _case("float32-angles", "rotary-exact-angles", (3, 16), 10**4, angles="float32"),
        _case("shifted", "rotary-offset-relative", offset=105, shift=100),
        _case("before-the-table", "rotary-offset-relative", offset=98, shift=100),
        _case("linear", "rotary-scaling-dropped", scaling={"rope_type": "linear", "factor": 4.0}),
        _case("llama3", "rotary-scaling-dropped", offset=8192, scaling=LLAMA3),
        _case("yarn", "rotary-attention-factor-ignored", offset=5000, scaling=YARN),
        _case(
            "yarn-untruncated",
            "yarn-always-truncates",
            offset=5000,
            scaling=YARN | {"truncate": False},
        ),
        _case(
            "yarn-given-factor",
            "yarn-given-factor-ignored",
            scaling=YARN | {"attention_factor": 1.0},
        ),
        _case(
            "yarn-mscale",
            "yarn-mscale-ignored",
            scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        ),
        _case(
            "save-and-load",
            "rotary-record-saves-nothing",
            offset=105,
            scaling=LLAMA3,
            shift=100,
            reload=True,
        ),
        _case("last-channels", "rotary-other-side", (2, 3, 20), side="last"),
        _case("last-adjacent", "rotary-other-side", (2, 3, 20), side="last", pairing="adjacent"),
        _case("positions", "rotary-positions-ignored", offset=0, positions=[7, 0, 10**6]),
        _case(
            "positions-per-row",
            "rotary-positions-without-offset",
            (2, 2, 3, 16),
            [3, 800],
            positions=PATCHES[1],
        ),
        _case("longrope-full", "longrope-switches-early", offset=4093, scaling=LONGROPE),
        _case("longrope-beyond", "longrope-switches-late", offset=4094, scaling=LONGROPE),
        _case("longrope-batch", "rotary-length-ignored", offset=[2, 5000], scaling=LONGROPE),
        _case(
            "longrope-saved",
            "rotary-record-forgets-length",
            offset=5000,
            scaling=LONGROPE,
            reload=True,
        ),
        _case("dynamic-within", "rotary-offset-ignored", offset=2000, scaling=DYNAMIC),
        _case(
            "dynamic-beyond",
            "rotary-length-ignored dynamic-exponent",
            offset=[2, 7000],
            scaling=DYNAMIC,
        ),
        _case("dynamic-far", "dynamic-float32-stretch", offset=10**7, scaling=DYNAMIC),
        _case(
            "dynamic-saved",
            "rotary-record-forgets-length",
            offset=5000,
            scaling=DYNAMIC,
            reload=True,
        ),
        _case("proportional", "proportional-as-partial", scaling=PROPORTIONAL),
        _case(
            "mrope-sectioned",
            "mrope-one-coordinate",
            (2, 2, 3, 16),
            0,
            SECTIONED,
            positions=PATCHES,
        ),
        _case(
            "mrope-interleaved",
            "mrope-interleaved-as-sections",
            scaling=INTERLEAVED,
            positions=PATCHES,
            pairing="adjacent",
        ),
        _case(
            "mrope-unequal-shares",
            "mrope-shares-ignored",
            scaling=INTERLEAVED | {"mrope_section": [6, 1, 1]},
            positions=PATCHES,
        ),
        _case("mrope-text", "rotary-offset-ignored", scaling=SECTIONED),
        _case(
            "mrope-saved",
            "rotary-record-forgets-axes",
            scaling=INTERLEAVED,
            positions=PATCHES,
            reload=True,
        ),
    ]
