"""Files mapped into memory, whose pages are given back as they are read.

A page that was read counts as the process's memory for as long as it is mapped. Giving it back is
always safe, since reading it again brings it back.
"""

import mmap
from typing import Any

import numpy as np

PIECE = 1 << 22  # the bytes that are read between two releases, at the least
RELEASES = 256  # in one pass over a large file, since each takes time in proportion to its size
LEAST_READ = 1 << 16  # the system maps this much around any byte that is read


class MappedFile(mmap.mmap):
    """A file that is mapped for reading."""

    resident = 0


def done_with(view: Any, size: int, places: int = 1) -> None:
    """If this array or memoryview shows a file, note that `size` bytes of the file were read."""
    while type(view) is np.ndarray:
        view = view.base
    file = view.obj if type(view) is memoryview else view
    if type(file) is MappedFile:
        file.resident += size + places * LEAST_READ
        if file.resident >= max(PIECE, len(file) // RELEASES) and hasattr(mmap, "MADV_DONTNEED"):
            file.madvise(mmap.MADV_DONTNEED)
            file.resident = 0
