"""What calls return. Each value is a view of the JSON that the command line prints, which is its `raw`."""

from __future__ import annotations

from binascii import a2b_base64
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from ._errors import RunFailedError

if TYPE_CHECKING:
    from pathlib import Path

T = TypeVar("T")
_FAILURES = ("failed", "timed_out", "lost", "unreachable")


class _Value:
    _shown: tuple[str, ...]

    def __init__(self, raw: Mapping[str, Any]) -> None:
        self.raw = raw

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self._shown)})"


class _Field(Generic[T]):
    """A read-only attribute that gives one key of `raw`: its own name, unless another is given."""

    def __init__(self, convert: Callable[[Any], Any] | None = None, key: str = "") -> None:
        self._convert, self._key = convert, key

    def __set_name__(self, owner: type, name: str) -> None:
        self._key = self._key or name

    @overload
    def __get__(self, value: None, owner: type) -> _Field[T]: ...
    @overload
    def __get__(self, value: _Value, owner: type) -> T: ...
    def __get__(self, value: _Value | None, owner: type) -> object:
        if value is None:
            return self
        found = value.raw.get(self._key)
        return found if found is None or self._convert is None else self._convert(found)


def _time(text: str) -> datetime:
    # Python 3.10 does not read the Z.
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def _span(milliseconds: int) -> timedelta:
    return timedelta(milliseconds=milliseconds)


class Job(_Value):
    """One step, or one item of its loop, on one host. Its result and output are those of its last attempt."""

    _shown = ("host", "step", "state", "exit_code")

    host: _Field[str | None] = _Field()
    """None if no host has had it, as for a `wait` step."""
    step: _Field[str] = _Field()
    stage: _Field[str | None] = _Field()
    item: _Field[Any] = _Field()
    state: _Field[str] = _Field()
    """pending, running, succeeded, failed, timed_out, cancelled, lost, unreachable or skipped."""
    reason: _Field[str | None] = _Field()
    exit_code: _Field[int | None] = _Field()
    signal: _Field[int | None] = _Field()
    changed: _Field[bool] = _Field()
    attempts: _Field[int] = _Field(len)

    @property
    def outputs(self) -> Mapping[str, str]:
        """What it wrote to `$LEASEHAND_OUTPUT`."""
        return self.raw["outputs"] or {}

    @property
    def stdout(self) -> str:
        """`stdout_bytes` as UTF-8, with U+FFFD for what is not."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """`stderr_bytes` as UTF-8, with U+FFFD for what is not."""
        return self.stderr_bytes.decode(errors="replace")

    @property
    def stdout_bytes(self) -> bytes:
        """Up to 1 MiB of its standard output; see `truncated`."""
        return self._bytes("stdout")

    @property
    def stderr_bytes(self) -> bytes:
        """Up to 1 MiB of its standard error; see `truncated`."""
        return self._bytes("stderr")

    @property
    def truncated(self) -> bool:
        """Whether some of its output is missing here. `follow` gives all that the cluster has."""
        return bool(self.raw.get("stdout_truncated") or self.raw.get("stderr_truncated"))

    @property
    def fetched(self) -> Path | None:
        """After `fetch`, the directory that holds this host's files."""
        from pathlib import Path

        return Path(self.raw["fetched"]) if "fetched" in self.raw else None

    def _cause(self) -> str:
        ending = f"signal {self.signal}" if self.exit_code is None else f"exit code {self.exit_code}"
        cause = self.reason or (self.state if self.exit_code is None and self.signal is None else ending)
        last_line = "" if self.raw.get("stderr_truncated") else self.stderr.strip().rpartition("\n")[2]
        return f"{cause}, after {last_line[:200]!r}" if last_line else cause

    def _bytes(self, stream: str) -> bytes:
        encoded = self.raw.get(f"{stream}_base64")
        return a2b_base64(encoded) if encoded else str(self.raw.get(stream, "")).encode()


class Run(_Value):
    """One submission, as it stood when the call returned."""

    _shown = ("id", "state", "name", "counts")

    id: _Field[str] = _Field()
    state: _Field[str] = _Field()
    """pending, running, succeeded, failed or cancelled."""
    reason: _Field[str | None] = _Field()
    name: _Field[str] = _Field()
    target: _Field[str] = _Field()
    user: _Field[str] = _Field()
    counts: _Field[Mapping[str, int]] = _Field()
    """How many jobs are in each state."""
    submitted_at: _Field[datetime] = _Field(_time)
    started_at: _Field[datetime | None] = _Field(_time)
    finished_at: _Field[datetime | None] = _Field(_time)

    def __init__(self, raw: Mapping[str, Any], jobs: Sequence[Job] = ()) -> None:
        super().__init__(raw)
        self.jobs = jobs
        """Empty in a listing, and for a run that was not waited for."""

    @property
    def ok(self) -> bool:
        """Whether it has succeeded."""
        return self.state == "succeeded"

    def check(self) -> Run:
        """Returns the run if it has succeeded, and otherwise raises `RunFailedError`."""
        if self.ok:
            return self
        failed = [job for job in self.jobs if job.state in _FAILURES and not job.raw["ignored"]]
        causes = [f"{job.host or job.step}: {job._cause()}" for job in failed[:3]] or [self.reason or ""]
        error = RunFailedError("; ".join(filter(None, [f"run {self.id} is {self.state}", *causes])))
        error.run = self.id
        raise error


class Host(_Value):
    """A machine with an enrolled agent."""

    _shown = ("name", "state", "labels")

    name: _Field[str] = _Field()
    state: _Field[str] = _Field()
    """online, offline, draining or revoked."""
    labels: _Field[Mapping[str, str]] = _Field()
    facts: _Field[Mapping[str, str]] = _Field()
    behind: _Field[bool] = _Field()
    """Whether its agent is of an older release than the controller."""


class Event(_Value):
    """An entry of the cluster's log."""

    _shown = ("seq", "tag")

    seq: _Field[int] = _Field()
    time: _Field[datetime] = _Field(_time)
    tag: _Field[str] = _Field()
    kind: _Field[str] = _Field()
    """The first and last segment of a system event's tag, such as `job/finished`, or else `emitted`."""
    source: _Field[str] = _Field()
    data: _Field[Any] = _Field()


class Output(_Value):
    """A piece of a job's output. It need not end with a line."""

    _shown = ("host", "stream", "text")

    run: _Field[str] = _Field()
    host: _Field[str] = _Field()
    step: _Field[str] = _Field()
    item: _Field[Any] = _Field()
    attempt: _Field[int] = _Field()
    stream: _Field[str] = _Field()
    """stdout or stderr."""
    offset: _Field[int] = _Field()
    dropped: _Field[int] = _Field()
    """How many bytes are missing just before it."""

    def __init__(self, raw: Mapping[str, Any], data: bytes, text: str) -> None:
        super().__init__(raw)
        self.data = data
        self.text = text
        """`data` as UTF-8. A character that spans two pieces is in the later one."""


class Progress(_Value):
    """A report that a job is still running."""

    _shown = ("host", "step", "spent")

    run: _Field[str] = _Field()
    host: _Field[str] = _Field()
    step: _Field[str] = _Field()
    item: _Field[Any] = _Field()
    attempt: _Field[int] = _Field()
    spent: _Field[timedelta] = _Field(_span, "spent_ms")
    left: _Field[timedelta | None] = _Field(_span, "left_ms")
    """How long until its time-out, if it has one."""


Update = Event | Output | Progress
