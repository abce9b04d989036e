"""Cases and mistakes for rotary encoding."""

from typing import Any

import numpy as np

from conformance.protocol.case import Case
from conformance.suite.mistakes import mistakes_in
from conformance.suite.recipes import call, generator, ordinary
from refopt import RotaryEncoding, rotary_scaling
from refopt.arrays import Shape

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
            "self.attention_factor * ",
            "",
        ),
        (
            "rotary-rest-zeroed",
            "The channels beyond dims are not passed through.",
            "return y.",
            "y[..., self.dims:] = 0; return y.",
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
    ),
    *mistakes_in(
        rotary_scaling._scaling,
        (
            "rotary-scaling-dropped",
            "The config's rope scaling is ignored.",
            "kind in (None, 'default')",
            "True",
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


def _case(
    name: str,
    catches: str,
    shape: Shape = (2, 3, 16),
    offset: Any = 5,
    scaling: Any = None,
    dtype: str = "float32",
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
    needs = [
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
    ]
