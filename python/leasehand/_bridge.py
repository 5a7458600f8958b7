"""Keeps one `leasehand bridge` process for a client, and opens a socket to it for each call.

That process holds the connection to the cluster, and does the failover, the renewal and the reading of files. Its side of
the protocol is in `cli/src/commands/bridge/`.
"""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sysconfig
import threading
import weakref
from collections.abc import Iterator, Sequence

from . import _options
from ._errors import DisconnectedError, InternalError, InvalidError
from ._options import Duration, StrPath

_bridges: weakref.WeakSet[Bridge] = weakref.WeakSet()


class Bridge:
    """Starts the process at the first call, and again after its death or a fork."""

    def __init__(
        self,
        profile: StrPath | None,
        controllers: str | Sequence[str] | None,
        proxy: str | None,
        patience: Duration | None,
    ) -> None:
        self._argv = [_binary(), "bridge", *_options.flags({"controller": controllers})]
        # The proxy may have a password, which an argument would show to every user of this machine.
        self._env = dict(os.environ)
        if profile is not None or self._env.get("LEASEHAND_PROFILE"):
            given = self._env["LEASEHAND_PROFILE"] if profile is None else profile
            self._env["LEASEHAND_PROFILE"] = _options.path("profile", given)
        if proxy is not None:
            self._env["LEASEHAND_PROXY"] = proxy
        if patience is not None:
            self._env["LEASEHAND_PATIENCE"] = _options.duration("patience", patience)
        self._lock = threading.RLock()
        self._process: _Process | None = None
        self._closed = False
        _bridges.add(self)

    @contextlib.contextmanager
    def open(self) -> Iterator[socket.socket]:
        """The socket of a new call. Leaving the block drops the call."""
        pid = os.getpid()
        try:
            ours, theirs = socket.socketpair()
        except OSError as cause:
            raise InternalError(f"cannot open a socket for the call, which was not made: {cause}") from cause
        with ours:
            # The program's default time-out for sockets would end a call that waits for a long job.
            ours.settimeout(None)
            with theirs:
                self._hand_over(theirs)
            try:
                yield ours
            finally:
                # A forked child may hold a copy, so closing alone would tell the bridge nothing.
                if os.getpid() == pid:
                    with contextlib.suppress(OSError):
                        ours.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()

    def _hand_over(self, end: socket.socket) -> None:
        with self._lock:
            if self._closed:
                raise InvalidError("the client is closed")
            if self._process is not None:
                with contextlib.suppress(ConnectionError):
                    return self._process.send(end)
                self._stop()
            try:
                self._process = _Process(self._argv, self._env)
                self._process.send(end)
            except OSError as cause:
                raise InternalError(f"cannot start {self._argv[0]}: {cause}") from cause

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.stop()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._stop()


class _Process:
    def __init__(self, argv: list[str], env: dict[str, str]) -> None:
        self._control, theirs = socket.socketpair()
        self._control.settimeout(None)
        with theirs:
            # In a session of its own it gets no Ctrl-C, so the program can still cancel a run afterwards.
            child = subprocess.Popen(
                argv, env=env, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
            )
        self.stop = weakref.finalize(self, _end, self._control, child, os.getpid())
        # The program's own exit handlers may make calls, and its exit closes the socket anyway.
        self.stop.atexit = False

    def send(self, end: socket.socket) -> None:
        socket.send_fds(self._control, [b"."], [end.fileno()], getattr(socket, "MSG_NOSIGNAL", 0))


def _end(control: socket.socket, child: subprocess.Popen[bytes], parent: int) -> None:
    with control:
        if os.getpid() != parent:
            # The process is the parent's, to use and to reap.
            child.returncode = 0
            return
        with contextlib.suppress(OSError):
            control.shutdown(socket.SHUT_RDWR)
    try:
        child.wait(5)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()


def check_process(pid: int) -> None:
    """A forked child that read on would take lines that its parent is waiting for."""
    if os.getpid() != pid:
        raise DisconnectedError("this call began before a fork, and is the parent's; make it again in the child")


def _binary() -> str:
    """The program that came with this package, wherever pip put it: in an environment, for a user, or in a target."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    own = [
        scheme
        for scheme in schemes
        if os.path.realpath(sysconfig.get_path("platlib", scheme)) == os.path.realpath(package)
    ]
    places = [sysconfig.get_path("scripts", scheme) for scheme in own]
    # With --target it is beside the package, and with --prefix above lib/pythonX.Y/site-packages.
    places += [os.path.join(package, "bin"), os.path.normpath(os.path.join(package, "../../../bin"))]
    for place in places:
        if os.path.isfile(binary := os.path.join(place, "leasehand")):
            return binary
    raise InternalError(f"the leasehand program is in none of {', '.join(places)}; install the package again")


def _after_fork() -> None:
    for bridge in list(_bridges):
        bridge._after_fork()


os.register_at_fork(after_in_child=_after_fork)
