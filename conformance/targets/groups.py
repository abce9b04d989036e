"""Splits a request's parameters into the groups that step with the same settings."""

from typing import NamedTuple

from conformance.protocol.case import Request


class Group(NamedTuple):
    """Some parameters, the factor on their rate, and the request with their settings."""

    paths: list[str]
    lr_scale: float
    request: Request


def groups_of(request: Request) -> list[Group]:
    """The parameters that are in no group, if there are any, and then each group."""
    groups = []
    for group in request.get("groups") or []:
        settings = request["settings"] | group["settings"]
        settings["learning_rate"] *= group["lr_scale"]
        own = {"settings": settings, "given": sorted({*request["given"], *group["settings"]})}
        groups.append(Group(group["parameters"], group["lr_scale"], request | own))
    grouped = {path for group in groups for path in group.paths}
    others = [path for path in request["parameters"] if path not in grouped]
    return [Group(others, 1.0, request), *groups] if others else groups
