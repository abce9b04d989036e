"""Records on disk: 55799(["refopt", format version, item, CRC-32]), written atomically."""

import errno
import itertools
import mmap
import os
import secrets
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from refopt.records import cbor
from refopt.records.items import Precision, RecordError, from_item, loadable_item
from refopt.records.mapped import PIECE, MappedFile, done_with

if sys.platform != "win32":
    import fcntl

FORMAT_VERSION = 1
MAGIC = b"\xd9\xd9\xf7\x84\x66refopt"
CHECKSUM_HEAD = b"\x44"

FilePath = str | os.PathLike[str]


def save(path: FilePath, value: Any, precision: Precision | None = None) -> None:
    """Write a state, or any other record. Until the new file is whole, the old one stays.

    `precision` converts the moments, as in `into_item`. The default keeps every bit.
    A value that `load` would refuse raises TypeError or ValueError, and nothing is written.
    """
    with blaming(path):
        write_item(path, loadable_item(value, precision))


def load(path: FilePath) -> Any:
    """What `save` wrote. A file that is not such a record raises RecordError."""
    with blaming(path):
        return from_item(read_item(path))


def expanded(path: FilePath) -> Path:
    """The path with the home folder in place of a leading `~`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for the name "~old")


@contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """Put the file's name in front of the message of a RecordError."""
    try:
        yield
    except RecordError as error:
        raise RecordError(f"{os.fspath(path)}: {error}") from None


def write_item(path: FilePath, item: Any) -> None:
    """Write a plain item as a record."""
    pieces = itertools.chain([MAGIC, cbor.encode(FORMAT_VERSION)], cbor.chunks(item))
    write_atomically(expanded(path).resolve(), _with_checksum(pieces))


def read_item(path: FilePath, copy: bool = True) -> Any:
    """The plain item in a record. Without `copy`, its arrays are views of the file."""
    try:
        with expanded(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
    except OSError as error:
        raise RecordError(f"cannot be read: {error.strerror}") from None
    return parse(memoryview(data), copy)


def parse(data: memoryview, copy: bool = True) -> Any:
    """The plain item in the bytes of a record."""
    if not data or not MAGIC.startswith(data[: len(MAGIC)]):
        raise RecordError("not a refopt record" if data else "it is empty")
    if len(data) < len(MAGIC) + 7:
        raise RecordError("it is truncated")
    if (version := data[len(MAGIC)]) != FORMAT_VERSION:
        raise RecordError(f"its format version is {version}; this refopt reads {FORMAT_VERSION}")
    if data[-5:] != CHECKSUM_HEAD + _checksum(data[:-5]).to_bytes(4):
        raise RecordError("its checksum is wrong: the file is truncated or corrupt")
    return cbor.decode(data[len(MAGIC) + 1 : -5], copy)


def _checksum(data: memoryview) -> int:
    checksum = 0
    for start in range(0, len(data), PIECE):
        checksum = zlib.crc32(data[start : start + PIECE], checksum)
        done_with(data, PIECE)
    return checksum


def _with_checksum(pieces: Iterable[cbor.Bytes]) -> Iterator[cbor.Bytes]:
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
        yield piece
    yield CHECKSUM_HEAD + checksum.to_bytes(4)


def write_atomically(path: Path, pieces: Iterable[cbor.Bytes]) -> None:
    """Replace the file with these bytes, or else leave it as it is."""
    with replacing(path) as file:
        file.writelines(pieces)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file beside `path` that is then synced and renamed. The old file's permissions stay."""
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    # A rename needs no permission on the file that it replaces.
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "the file is write-protected", str(path))
    partial = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb", buffering=1 << 20) as file:
            if path.exists():
                partial.chmod(stat.S_IMODE(path.stat().st_mode))
            yield file
            file.flush()
            _sync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # elsewhere a directory cannot be opened
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            _sync(directory)
        finally:
            os.close(directory)


def _sync(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's cache, where a power cut loses it."""
    if sys.platform != "win32" and (command := getattr(fcntl, "F_FULLFSYNC", None)):
        with suppress(OSError):  # not every file system has it
            fcntl.fcntl(descriptor, command)
            return
    os.fsync(descriptor)
