"""The cases at real sizes, which every rule gets. They follow from how kernels are built.

A kernel loads vectors of 4 to 64 elements and finishes with a scalar tail. It splits a tensor into
blocks or tiles, and a long one into chunks. One launch takes only so many tensors and chunks.
Each of those edges is a separate path in the code, which each option and dtype may take anew.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import refopt
from conformance.protocol.case import Case
from conformance.suite.recipes import Recipes, option_names
from conformance.suite.spreading import BANDS
from refopt.arrays import Shape

# The entries of a pattern. An element that is taken for another in its band of a tensor has the
# same value once in 8 times. A wrong index misplaces many, so one of them shows.
ENTRIES = 32
SIDE = 12  # likewise, along each axis of a matrix
# How large the gradients are in each band of a pattern.
MAGNITUDES = np.array([1, 1 / 16, 4, 1 / 4])

BLOCKS = [2**power + extra for power in range(2, 13) for extra in (-1, 0, 1)]
BLOCKS += [1, 6, 96, 100, 384, 768, 1000, 1028, 3072, 6144]
CHUNKS = [8192, 8193, 16_387, 32_767, 32_769, 65_535, 65_536, 65_537, 131_076, 262_145]
# Several chunks and several blocks, each with a tail and without one.
SOME = [33, 1024, 2051, 4096, 6144, 69_635]
# More chunks than one launch takes, so that a launch ends inside a tensor that is not its first.
LONG = [5, 300_001, 1_700_000, 7, 1_900_003, 1_500_000]
# The same for the chunks of 65,536 elements, 320 to a launch, that PyTorch and Apex have.
HUGE = [70_001, 12_000_000, 9_400_003]
MILLION = (1031, 1021)
# Both orientations and a square, with a ragged last tile and without.
TILED: list[Shape] = [(33, 70), (70, 33), (65, 65), (64, 256), (130, 515), (515, 130), (3, 4100)]
MANY = 400


def large(
    recipes: Recipes,
    name: str,
    catches: str,
    tensors: Sequence[tuple[int, Shape]],
    patterns: Sequence[Shape] = ((ENTRIES,),),
    steps: int = 2,
    **settings: Any,
) -> Case:
    """A case whose tensors, each given as a pattern's number and a shape, repeat small patterns."""
    case = recipes.case(name, catches, shapes=patterns, steps=steps, **settings)
    for number, step in enumerate(case.request["steps"]):
        step["learning_rate"] /= 1 + number % 2
        step["gradients"] = {path: _in_bands(g) for path, g in step["gradients"].items()}
    sources = list(case.request["parameters"])
    return replace(case, tensors=[[sources[source], list(shape)] for source, shape in tensors])


def _in_bands(g: Any) -> Any:
    scaled = g.astype(np.float64)
    for axis, length in enumerate(g.shape):
        if length >= SIDE:
            factors = MAGNITUDES[BANDS * np.arange(length) // length] ** (1 / g.ndim)
            scaled = scaled * factors.reshape(-1, *[1] * (g.ndim - 1 - axis))
    return scaled.astype(g.dtype)


def _vectors(lengths: Sequence[int]) -> list[tuple[int, Shape]]:
    return [(0, (length,)) for length in lengths]


def _many(special: Shape | None = None) -> list[tuple[int, Shape]]:
    """Small tensors around two long ones, with the special shape first, in the middle and last."""
    shapes: list[Shape] = [(1 + 7 * i % 45,) if i % 5 else (3, 4) for i in range(MANY)]
    shapes[23] = shapes[220] = (66_000,)
    for place in () if special is None else (0, 35, 36, MANY // 2, MANY - 1):
        shapes[place] = special  # type: ignore[assignment]
    return [(0, shape) for shape in shapes]


def elementwise(recipes: Recipes, *options: dict[str, Any]) -> Iterator[Case]:
    """For a rule that steps each element on its own."""
    yield large(recipes, "block-edges", "tail-skipped", _vectors(BLOCKS), steps=3)
    yield large(recipes, "chunk-edges", "chunk-tail-skipped", _vectors(CHUNKS))
    yield large(recipes, "million", "long-tensor-cut-off", [(0, MILLION)], [(2 * ENTRIES,)])
    yield large(
        recipes, "millions", "chunk-tail-skipped", _vectors(LONG), steps=1, omitted=["state"]
    )
    yield _zero_blocks(recipes)
    yield large(recipes, "edges-step-10", "state-dropped", _vectors(SOME), t=10)
    yield large(recipes, "edges-reloaded", "state-lost-on-load", _vectors(SOME), reloads=1)
    for chosen in singly(options):
        name = f"edges-{option_names(chosen)}"
        yield large(recipes, name, "chunk-tail-skipped", _vectors(SOME), steps=3, **chosen)
    yield large(recipes, "edges-float64", "float32-arithmetic", _vectors(SOME), dtype="float64")
    for dtype in ("bfloat16", "float16"):
        narrow: dict[str, Any] = {"dtype": dtype, "rate": 1, "steps": 1, "omitted": ["state"]}
        tensors = _vectors([*BLOCKS, *SOME[-1:]])
        yield large(recipes, f"edges-{dtype}", "16-bit-blocks-skipped", tensors, **narrow)
    yield large(recipes, "hundreds", "later-tensors-skipped", _many())
    yield large(recipes, "hundreds-and-scalars", "scalars-skipped", _many(()), needs=["any-rank"])
    yield large(
        recipes, "hundreds-and-empty", "stopped-at-empty", _many((0,)), needs=["empty-tensor"]
    )
    late = [(int(i % 7 == 3), shape) for i, (_, shape) in enumerate(_many()[:100])]
    patterns = [(ENTRIES,)] * 2
    yield large(recipes, "hundred-late", "missing-gradient-as-zero", late, patterns, 3, joins=1)
    yield _mixed_dtypes(recipes)


def huge(recipes: Recipes) -> Case:
    """It takes a gigabyte, so only the rules that usually have a fused kernel get it."""
    settings: dict[str, Any] = {"steps": 1, "omitted": ["state"], "needs": ["huge-lists"]}
    return large(recipes, "twenty-million", "chunk-tail-skipped", _vectors(HUGE), **settings)


def _zero_blocks(recipes: Recipes) -> Case:
    """A quarter of each gradient is zero, as for the unused rows of an embedding."""
    case = large(recipes, "zero-blocks", "chunk-tail-skipped", _vectors([*SOME, 300_001]), steps=3)
    for band, step in enumerate(case.request["steps"]):
        step["gradients"]["w"].reshape(BANDS, -1)[band] = 0
    return case


def singly(options: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Each set of options. Weight decay also comes alone, for a target that has nothing else."""
    yield from options
    decays = [{"weight_decay": own["weight_decay"]} for own in options if "weight_decay" in own]
    yield from (decay for decay in decays[:1] if decay not in options)


def _mixed_dtypes(recipes: Recipes) -> Case:
    tensors = [(i % 2, (length,)) for i, length in enumerate([33, 33, 8, 4100, 4100, 7])]
    needs = ["mixed-dtypes", "bfloat16"]
    settings: dict[str, Any] = {"steps": 1, "rate": 1, "needs": needs, "omitted": ["state"]}
    case = large(recipes, "mixed-dtypes", "dtype-promoted", tensors, [(ENTRIES,)] * 2, **settings)
    for arrays in (case.request["parameters"], case.request["steps"][0]["gradients"]):
        arrays["w1"] = arrays["w1"].astype("bfloat16")
    return case


def _pattern_for(shape: Shape) -> Shape:
    """A tensor with a single long axis can afford more entries along it."""
    side = SIDE if sum(length > SIDE for length in shape) > 1 else 16
    return tuple(min(length, side) for length in shape)


def whole_tensors(recipes: Recipes, *options: dict[str, Any]) -> Iterator[Case]:
    """For a rule whose step sums over a matrix. Each tensor needs a pattern of its own."""

    def matrices(name: str, catches: str, shapes: Sequence[Shape], **settings: Any) -> Case:
        patterns = [_pattern_for(shape) for shape in shapes]
        return large(recipes, name, catches, list(enumerate(shapes)), patterns, **settings)

    for rows, columns in TILED:
        yield matrices(f"tiles-{rows}x{columns}", "last-tile-skipped", [(rows, columns)])
    yield matrices("million", "long-tensor-cut-off", [(130, 8100)], steps=1)
    yield matrices("tiles-step-10", "state-dropped", TILED[:2], steps=1, t=10)
    yield matrices("tiles-stacked", "tail-skipped", [(3, 35, 67)], needs=["any-rank"])
    yield matrices("long-vector", "chunk-tail-skipped", [(SOME[-1],)], needs=["any-rank"])
    for chosen in singly(options):
        yield matrices(f"tiles-{option_names(chosen)}", "last-tile-skipped", TILED[:1], **chosen)
    for dtype in ("bfloat16", "float16"):
        narrow: dict[str, Any] = {"dtype": dtype, "rate": 1, "steps": 1, "omitted": ["state"]}
        yield matrices(f"tiles-{dtype}", "16-bit-blocks-skipped", TILED[:1], **narrow)
    small: list[Shape] = [(3, 4), (3, 4), (4, 3), (3, 4), (2, 9), (4, 3), (3, 4)]
    for name, catches, special, needs in (
        ("hundreds", "later-tensors-skipped", (5, 5), []),
        ("hundreds-and-scalars", "scalars-skipped", (), ["any-rank"]),
        ("hundreds-and-empty", "stopped-at-empty", (0, 3), ["empty-tensor"]),
    ):
        yield copies(recipes, name, catches, small, special, needs=needs)


def copies(
    recipes: Recipes, name: str, catches: str, small: list[Shape], special: Shape, **settings: Any
) -> Case:
    """Hundreds of copies of a few tensors, with the special one first, in the middle and last."""
    patterns = [*small, special]
    sources = [(i + i // len(small)) % len(small) for i in range(MANY)]
    for place in (0, MANY // 2, MANY - 1):
        sources[place] = len(small)
    return large(recipes, name, catches, [(i, patterns[i]) for i in sources], patterns, **settings)


def rows(recipes: Recipes, prefix: str, width: int) -> Iterator[Case]:
    """For a rule that steps each row of this width on its own."""

    def tables(name: str, catches: str, lengths: Sequence[int]) -> Case:
        tensors = [(0, (length, width)) for length in lengths]
        return large(recipes, prefix + name, catches, tensors, [(4 * BANDS, width)])

    yield tables("block-edges", "tail-skipped", BLOCKS)
    yield tables("million", "long-tensor-cut-off", [2**20 // width + 1001])
    yield tables("hundreds", "later-tensors-skipped", [1 + 7 * i % 13 for i in range(MANY)])


def clipped(recipes: Recipes) -> Iterator[Case]:
    """Norms that take several rounds of sums. The limits are about half of them."""
    for name, lengths, limits in (
        ("million-norm", [1_052_651, 7], {"max_grad_norm": 1024}),
        ("chunked-tensor-norms", [4097, 69_635], {"max_tensor_norm": 64}),
    ):
        clipping = refopt.Clipping(**limits, skip_nonfinite=False)
        tensors = [(number, (length,)) for number, length in enumerate(lengths)]
        patterns = [(min(length, 2 * ENTRIES),) for length in lengths]
        yield large(recipes, name, "chunk-tail-skipped", tensors, patterns, 1, clipping=clipping)
