"""Reads the status of a reply, from a program or from a target in Python."""

from collections.abc import Mapping
from typing import Any

from conformance.protocol.case import Reply
from conformance.targets.target import UnsupportedError


class ReplyError(Exception):
    """A target replied with an error, or with something that is no reply."""


def accepted(reply: Any) -> Reply:
    """The reply, if its status is "ok" or it has none. Otherwise raise with its message."""
    if not isinstance(reply, Mapping):
        raise ReplyError(f"the reply must be a dict, not {type(reply).__name__}")
    status, message = str(reply.get("status", "ok")), str(reply.get("message", "no message"))
    if status == "ok":
        return {key: value for key, value in reply.items() if key != "status"}
    if status not in ("unsupported", "error"):
        message = f"its status is {status!r}, and not ok, unsupported or error: {message}"
    raise (UnsupportedError if status == "unsupported" else ReplyError)(message)
