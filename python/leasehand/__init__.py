"""A client of Leasehand, which runs jobs on a fleet of hosts.

    import leasehand

    with leasehand.Client() as client:
        for job in client.run("role=web", ["uname", "-r"], timeout="30s").jobs:
            print(job.host, job.state, job.stdout)

Only the names that this module exports are promised.
"""

from ._async import AsyncClient
from ._blocking import Client
from ._errors import (
    ConflictError,
    DeniedError,
    DisconnectedError,
    Error,
    FullError,
    InDoubtError,
    InternalError,
    InvalidError,
    NotFoundError,
    ProfileError,
    RunFailedError,
    UnavailableError,
)
from ._values import Event, Host, Job, Output, Progress, Run, Update

__all__ = [
    "AsyncClient",
    "Client",
    "ConflictError",
    "DeniedError",
    "DisconnectedError",
    "Error",
    "Event",
    "FullError",
    "Host",
    "InDoubtError",
    "InternalError",
    "InvalidError",
    "Job",
    "NotFoundError",
    "Output",
    "ProfileError",
    "Progress",
    "Run",
    "RunFailedError",
    "UnavailableError",
    "Update",
]
