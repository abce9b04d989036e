"""A program in any language as a target: length-prefixed CBOR on its standard input and output."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from typing import IO, Any

from conformance.protocol.case import SPEC_VERSION, Reply, Request
from conformance.targets.pipes import Pipes
from conformance.targets.target import CannotRunError, Target
from refopt import RecordError
from refopt.records import cbor
from refopt.validation import conform

PROTOCOL = 1
# In bytes. It holds a large case with its state in float64, and no text begins with such a length.
MAX_REPLY = 1 << 27


class ChildError(Exception):
    """The child did not answer as the protocol says."""


def read_message(stream: IO[bytes] | Pipes) -> dict[str, Any]:
    """One message, or a ChildError."""
    prefix = stream.read(4)
    length = int.from_bytes(prefix)
    if length > MAX_REPLY:
        raise ChildError(
            f"it printed {prefix!r}… where a length belongs. Logs go to standard error, "
            f"and a reply has at most {MAX_REPLY} bytes"
        )
    body = stream.read(length)
    if len(prefix) < 4 or len(body) < length:
        raise ChildError("it ended without a whole reply")
    try:
        message = cbor.decode(body)
    except RecordError as error:
        raise ChildError(f"its reply is no valid CBOR: {error}") from None
    if not isinstance(message, dict):
        raise ChildError("its reply is not a map")
    return message


class ProcessTarget(Target):
    """One long-lived child. After a crash, a hang or noise it is started again.

    Args:
        command: Split as a shell would, but run without one.
        timeout: Seconds for each reply. The first, which includes start-up, gets six times that.
    """

    def __init__(self, command: str, timeout: float = 10.0) -> None:
        if not timeout > 0:
            raise CannotRunError(f"the timeout must be a positive number of seconds, not {timeout}")
        self.command, self.timeout = shlex.split(command), timeout
        self.child: subprocess.Popen[bytes] | None = None
        try:
            hello = self._start()
            self.name = conform("name", hello.get("name", command), str)
            self.version = conform("version", hello.get("version", ""), str)
            self.device = conform("device", hello.get("device") or "cpu", str)
            self.like = conform("like", hello.get("like"), str | None)
            self.supports = conform("supports", hello.get("supports"), dict[str, tuple[str, ...]])
            self.declare(conform("declarations", hello.get("declarations") or {}, dict[str, Any]))
        except (ChildError, OSError, TypeError, ValueError, IndexError) as error:
            self.close()
            raise CannotRunError(f"no handshake with {command!r}: {error}") from None

    def run(self, request: Request) -> Reply:
        if self.child is None:
            self._start()
        reply = self._exchange(request, self.timeout)
        if not isinstance(reply.get("status"), str):
            raise ChildError('its reply has no "status" of ok, unsupported or error')
        return reply

    def close(self) -> None:
        if self.child is None:
            return
        child, self.child = self.child, None
        # The whole group, since the command may be a launcher with children of its own.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), child, self.log:
            pass

    def _start(self) -> dict[str, Any]:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        pipe = subprocess.PIPE
        self.child = subprocess.Popen(
            self.command, stdin=pipe, stdout=pipe, stderr=self.log, start_new_session=True
        )
        hello = {"kind": "hello", "protocol": PROTOCOL, "spec_version": SPEC_VERSION}
        return self._exchange(hello, 6 * self.timeout)

    def _exchange(self, message: dict[str, Any], timeout: float) -> dict[str, Any]:
        assert self.child
        body = cbor.encode(message)
        pipes = Pipes(self.child, timeout)
        try:
            with contextlib.suppress(BrokenPipeError):  # reading then tells more
                pipes.write(len(body).to_bytes(4) + body)
            return read_message(pipes)
        except (ChildError, TimeoutError) as error:
            problem = (str(error) or f"it did not reply within {timeout:g} s") + self._remains()
            self.close()
            raise ChildError(problem) from None
        except KeyboardInterrupt:
            self.close()
            raise

    def _remains(self) -> str:
        """The child's exit status, and the end of what it wrote to standard error."""
        assert self.child
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(0.1)
        status = "" if self.child.returncode is None else f" (exit status {self.child.returncode})"
        size = os.fstat(self.log.fileno()).st_size
        tail = os.pread(self.log.fileno(), 600, max(size - 600, 0)).decode(errors="replace").strip()
        return status + (f". Its standard error ends: {tail}" if tail else "")
