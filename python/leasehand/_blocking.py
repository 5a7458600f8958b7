"""The client whose calls block."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, overload

from . import _calls
from ._bridge import Bridge, check_process
from ._calls import Call
from ._options import (
    ApplyOptions,
    Callbacks,
    Duration,
    FetchOptions,
    Hosts,
    RunFilter,
    RunOptions,
    StartOptions,
    StrPath,
    SyncOptions,
    Waiting,
    WorkflowOptions,
)
from ._values import Event, Host, Run, Update

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Client:
    """One user's connection to a cluster, made at once. Threads may share it, and a forked child may go on using it.

    The defaults are those of the command line. Runs belong to the cluster: an exception, Ctrl-C or `close` cancels none.
    """

    def __init__(
        self,
        profile: StrPath | None = None,
        controllers: str | Sequence[str] | None = None,
        *,
        proxy: str | None = None,
        patience: Duration | None = None,
    ) -> None:
        self._bridge = Bridge(profile, controllers, proxy, patience)
        try:
            self._finish(Call("connect"))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the connection, and the calls that are under way."""
        self._bridge.close()

    def run(self, hosts: Hosts, argv: Sequence[StrPath] | None = None, **options: Unpack[RunOptions]) -> Run:
        """Runs a program, or `shell=` text, on each host, and waits for the end unless `detach` is set."""
        return self._finish(_calls.run(hosts, argv, options)).run()

    def apply(self, workflow: StrPath | Mapping[str, object], **options: Unpack[ApplyOptions]) -> Run:
        """Runs a workflow file, or a mapping with the same keys, and waits for the end."""
        return self._finish(_calls.apply(workflow, options)).run()

    def submit(self, workflow: StrPath | Mapping[str, object], **options: Unpack[WorkflowOptions]) -> Run:
        """Like `apply`, but returns as soon as the cluster has accepted the run."""
        return self._finish(_calls.apply(workflow, options, detach=True)).run()

    def start(self, runbook: str, **options: Unpack[StartOptions]) -> Run:
        """Runs a stored runbook, and waits for the end unless `detach` is set."""
        return self._finish(_calls.start(runbook, options)).run()

    def sync(self, src: StrPath, hosts: Hosts, dest: StrPath, **options: Unpack[SyncOptions]) -> Run:
        """Puts a local file, or the contents of a directory, at `dest` on each host. `Job.changed` tells where it differed."""
        return self._finish(_calls.sync(src, hosts, dest, options)).run()

    def fetch(self, hosts: Hosts, src: StrPath, dest: StrPath, **options: Unpack[FetchOptions]) -> Run:
        """Takes a file or a tree from each host, into the local directory `dest/HOST`."""
        return self._finish(_calls.fetch(hosts, src, dest, options)).run()

    def wait(self, run: Run | str, **options: Unpack[Waiting]) -> Run:
        """Waits for a run to end, however it ends. Callbacks hear of it from its beginning."""
        return self._finish(_calls.wait(run, options)).run()

    def show(self, run: Run | str) -> Run:
        """A run as it stands, with its jobs and their output."""
        return self._finish(_calls.about("show", run)).run()

    def cancel(self, run: Run | str, *, after_batch: bool = False) -> bool:
        """Stops a run, and says whether it was still live. Its jobs end soon after."""
        return bool(self._finish(_calls.about("cancel", run, after_batch=after_batch)).value)

    def hosts(self, hosts: Hosts = "all", *, behind: bool = False) -> list[Host]:
        """The hosts that match, or with `behind` those of them whose agents are older than the controller."""
        return self._finish(_calls.hosts(hosts, behind)).hosts()

    def runs(self, **options: Unpack[RunFilter]) -> list[Run]:
        """The newest runs that match, without their jobs: at most `limit`, or 50."""
        return self._finish(_calls.runs(options)).runs()

    def emit(self, tag: str, data: object = None, *, key: str | None = None) -> int:
        """Adds an event to the log, and returns its number."""
        return int(self._finish(_calls.emit(tag, data, key)).value)

    @overload
    def follow(self, run: Run | str, *, progress: Duration | None = None) -> Generator[Update, None, None]: ...
    @overload
    def follow(self, run: Run | str, *, progress: Duration | None = None, **callbacks: Unpack[Callbacks]) -> Run: ...
    def follow(
        self, run: Run | str, *, progress: Duration | None = None, **callbacks: Unpack[Callbacks]
    ) -> Generator[Update, None, None] | Run:
        """Yields a run's events and output from its beginning, each once, and a `Progress` every `progress`.

        With callbacks, it is `wait`.
        """
        if callbacks:
            return self.wait(run, progress=progress, **callbacks)
        return self._updates(_calls.about("follow", run).with_updates(progress))

    def events(self, tag: str | None = None, *, after: int = 0, follow: bool = False) -> Generator[Event, None, None]:
        """Yields the log's events after the number `after`: to its end, or with `follow` for ever."""
        with contextlib.closing(self._updates(_calls.events(tag, after, follow))) as updates:
            yield from (update for update in updates if isinstance(update, Event))

    def _finish(self, call: Call) -> Call:
        for callback in call.callbacks():
            import inspect

            if inspect.iscoroutinefunction(callback):
                raise TypeError("an async callback needs AsyncClient")
        with contextlib.closing(self._updates(call)) as updates:
            for update in updates:
                call.callback(update)(update)
        return call

    def _updates(self, call: Call) -> Generator[Update, None, None]:
        request, pid = call.request(), os.getpid()
        with self._bridge.open() as socket, socket.makefile("rb") as lines:
            # If the bridge has gone, reading says so.
            with contextlib.suppress(ConnectionError):
                socket.sendall(request)
            while not call.ended:
                check_process(pid)
                try:
                    line = lines.readline()
                except ConnectionError:
                    line = b""
                if (update := call.read(line)) is not None:
                    yield update
