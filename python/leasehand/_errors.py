"""What can go wrong. The classes are promised, and the wording of their messages is not."""

from __future__ import annotations

from typing import Any


class Error(Exception):
    """The base of every error. A job that fails is a result, and raises none."""

    run: str | None = None
    """The id of the run, if the call had made one. It goes on, and `follow` or `cancel` can take it up."""


class ProfileError(Error):
    """The profile is missing or unusable."""


class InvalidError(Error, ValueError):
    """An argument or a file is wrong, or too large."""


class NotFoundError(Error):
    """The call names something that does not exist."""


class ConflictError(Error):
    """The call contradicts something that exists, such as an idempotency key with other content."""


class DeniedError(Error):
    """The user may not do this."""


class FullError(Error):
    """One of the cluster's limits is reached, or `max_hosts`."""


class UnavailableError(Error):
    """No controller could serve the request, and it had no effect."""


class InDoubtError(Error):
    """A change was sent and never answered. With a `key`, the call is safe to repeat."""


class DisconnectedError(Error):
    """Contact was lost, and not regained in time. What was being followed goes on."""


class InternalError(Error):
    """Something went wrong on this machine, or a controller reported a fault of its own."""


class RunFailedError(Error):
    """`Run.check` found that the run has not succeeded."""


_BY_KIND: dict[str, type[Error]] = {
    "profile": ProfileError,
    "usage": InvalidError,
    "invalid": InvalidError,
    "not_found": NotFoundError,
    "conflict": ConflictError,
    "denied": DeniedError,
    "full": FullError,
    "unavailable": UnavailableError,
    "in_doubt": InDoubtError,
    "disconnected": DisconnectedError,
}


def from_json(view: dict[str, Any]) -> Error:
    error = _BY_KIND.get(view["kind"], InternalError)(view["message"])
    error.run = view["run"]
    return error
