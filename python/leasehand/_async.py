"""The client for asyncio."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncGenerator, Awaitable, Coroutine, Mapping, Sequence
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


class AsyncClient:
    """`Client` for asyncio. It connects at `async with`, or else at its first call, and a callback may be async.

    Cancelling a task drops its call, and cancels no run.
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

    async def __aenter__(self) -> Self:
        try:
            await self._finish(Call("connect"))
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Ends the connection, and the calls that are under way."""
        self._bridge.close()

    async def run(self, hosts: Hosts, argv: Sequence[StrPath] | None = None, **options: Unpack[RunOptions]) -> Run:
        """Runs a program, or `shell=` text, on each host, and waits for the end unless `detach` is set."""
        return (await self._finish(_calls.run(hosts, argv, options))).run()

    async def apply(self, workflow: StrPath | Mapping[str, object], **options: Unpack[ApplyOptions]) -> Run:
        """Runs a workflow file, or a mapping with the same keys, and waits for the end."""
        return (await self._finish(_calls.apply(workflow, options))).run()

    async def submit(self, workflow: StrPath | Mapping[str, object], **options: Unpack[WorkflowOptions]) -> Run:
        """Like `apply`, but returns as soon as the cluster has accepted the run."""
        return (await self._finish(_calls.apply(workflow, options, detach=True))).run()

    async def start(self, runbook: str, **options: Unpack[StartOptions]) -> Run:
        """Runs a stored runbook, and waits for the end unless `detach` is set."""
        return (await self._finish(_calls.start(runbook, options))).run()

    async def sync(self, src: StrPath, hosts: Hosts, dest: StrPath, **options: Unpack[SyncOptions]) -> Run:
        """Puts a local file, or the contents of a directory, at `dest` on each host. `Job.changed` tells where it differed."""
        return (await self._finish(_calls.sync(src, hosts, dest, options))).run()

    async def fetch(self, hosts: Hosts, src: StrPath, dest: StrPath, **options: Unpack[FetchOptions]) -> Run:
        """Takes a file or a tree from each host, into the local directory `dest/HOST`."""
        return (await self._finish(_calls.fetch(hosts, src, dest, options))).run()

    async def wait(self, run: Run | str, **options: Unpack[Waiting]) -> Run:
        """Waits for a run to end, however it ends. Callbacks hear of it from its beginning."""
        return (await self._finish(_calls.wait(run, options))).run()

    async def show(self, run: Run | str) -> Run:
        """A run as it stands, with its jobs and their output."""
        return (await self._finish(_calls.about("show", run))).run()

    async def cancel(self, run: Run | str, *, after_batch: bool = False) -> bool:
        """Stops a run, and says whether it was still live. Its jobs end soon after."""
        return bool((await self._finish(_calls.about("cancel", run, after_batch=after_batch))).value)

    async def hosts(self, hosts: Hosts = "all", *, behind: bool = False) -> list[Host]:
        """The hosts that match, or with `behind` those of them whose agents are older than the controller."""
        return (await self._finish(_calls.hosts(hosts, behind))).hosts()

    async def runs(self, **options: Unpack[RunFilter]) -> list[Run]:
        """The newest runs that match, without their jobs: at most `limit`, or 50."""
        return (await self._finish(_calls.runs(options))).runs()

    async def emit(self, tag: str, data: object = None, *, key: str | None = None) -> int:
        """Adds an event to the log, and returns its number."""
        return int((await self._finish(_calls.emit(tag, data, key))).value)

    @overload
    def follow(self, run: Run | str, *, progress: Duration | None = None) -> AsyncGenerator[Update, None]: ...
    @overload
    def follow(
        self, run: Run | str, *, progress: Duration | None = None, **callbacks: Unpack[Callbacks]
    ) -> Coroutine[object, object, Run]: ...
    def follow(
        self, run: Run | str, *, progress: Duration | None = None, **callbacks: Unpack[Callbacks]
    ) -> AsyncGenerator[Update, None] | Coroutine[object, object, Run]:
        """Yields a run's events and output from its beginning, each once, and a `Progress` every `progress`.

        With callbacks, it is `wait`.
        """
        if callbacks:
            return self.wait(run, progress=progress, **callbacks)
        return self._updates(_calls.about("follow", run).with_updates(progress))

    async def events(
        self, tag: str | None = None, *, after: int = 0, follow: bool = False
    ) -> AsyncGenerator[Event, None]:
        """Yields the log's events after the number `after`: to its end, or with `follow` for ever."""
        async with contextlib.aclosing(self._updates(_calls.events(tag, after, follow))) as updates:
            async for update in updates:
                if isinstance(update, Event):
                    yield update

    async def _finish(self, call: Call) -> Call:
        async with contextlib.aclosing(self._updates(call)) as updates:
            async for update in updates:
                if isinstance(result := call.callback(update)(update), Awaitable):
                    await result
        return call

    async def _updates(self, call: Call) -> AsyncGenerator[Update, None]:
        # It takes longer to import than all of this package, and a blocking program has no use for it.
        import asyncio

        request, pid, loop, unread = call.request(), os.getpid(), asyncio.get_running_loop(), bytearray()
        with self._bridge.open() as socket:
            socket.setblocking(False)
            # If the bridge has gone, reading says so.
            with contextlib.suppress(ConnectionError):
                await loop.sock_sendall(socket, request)
            while not call.ended:
                check_process(pid)
                try:
                    received = await loop.sock_recv(socket, 256 << 10)
                except ConnectionError:
                    received = b""
                if not received:
                    call.read(b"")
                unread += received
                if b"\n" in received:
                    *lines, unread = unread.split(b"\n")
                    for line in lines:
                        if (update := call.read(bytes(line) + b"\n")) is not None:
                            yield update
                # While data keeps coming, `sock_recv` returns at once and gives no other task a turn.
                await asyncio.sleep(0)
