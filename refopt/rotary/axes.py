"""Which coordinate of a position turns each pair, when a position has several (M-RoPE).

A patch of a video has a time, a row and a column. A token of text has one number as all three.
Wang et al. (2024), "Qwen2-VL: Enhancing Vision-Language Model's Perception of the World at Any
Resolution".
"""

from collections.abc import Sequence
from typing import Annotated

from refopt.validation import Range, conform

Axis = Annotated[int, Range(0, 64)]
Sections = tuple[Annotated[int, Range(1, 2**16)], ...]


def sectioned(sections: Sequence[int]) -> tuple[int, ...]:
    """Each coordinate turns a run of neighbouring pairs, of the length given in `sections`.

    >>> sectioned([3, 2, 1])
    (0, 0, 0, 1, 1, 2)
    """
    sizes = conform("sections", sections, Sections)
    return tuple(axis for axis, size in enumerate(sizes) for _ in range(size))


def interleaved(sections: Sequence[int], pairs: int | None = None) -> tuple[int, ...]:
    """The coordinates take turns. Once one has had its share, the first takes its turns.

    There are as many pairs as the sections add up to, unless `pairs` is given.

    >>> interleaved([3, 2, 1])
    (0, 1, 2, 0, 1, 0)
    """
    sizes = conform("sections", sections, Sections)
    (count,) = conform("pairs", [sum(sizes) if pairs is None else pairs], Sections)
    turns = (divmod(pair, len(sizes)) for pair in range(count))
    return tuple(axis if round < sizes[axis] else 0 for round, axis in turns)
