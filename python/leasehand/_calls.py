"""Builds the request of each call and reads its answer, with no I/O, for the blocking and the async client alike."""

from __future__ import annotations

import codecs
import json
import os
import re
import warnings
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from . import _errors, _options
from ._errors import DisconnectedError, Error, InDoubtError, InvalidError
from ._options import Duration, Hosts, StrPath, flags, operand, path, target
from ._values import Event, Host, Job, Output, Progress, Run, Update

MAX_LINE_BYTES = 96 << 20
_MAX_BODY_BYTES = 64 << 20
_CHANGES = ("run", "apply", "start", "sync", "fetch", "cancel", "emit")
_CALLBACKS = {Event: "on_event", Output: "on_output", Progress: "on_progress"}
_DEFAULT_PROGRESS = "10s"


class Call:
    """One request to the bridge, and what has come of it so far."""

    def __init__(self, name: str, words: Sequence[str] = (), body: str | bytes | bytearray | None = None) -> None:
        self._name, self._words, self._body = name, words, body
        self._wanted: dict[str, object] = {"events": False, "output": False, "progress": None, "jobs": True}
        self._callbacks: Mapping[str, Any] = {}
        self._run: str | None = None
        self._unfinished: dict[tuple[str, str], bytes] = {}
        self._jobs: list[Job] = []
        self._items: list[Any] = []
        self.value: Any = None
        self.ended = False

    def with_callbacks(self, options: Mapping[str, Any]) -> Call:
        self._callbacks = {name: options.get(name) for name in _CALLBACKS.values()}
        for name, callback in self._callbacks.items():
            if callback is not None and not callable(callback):
                raise TypeError(f"{name} must be callable")
        self._wanted.update(events=options.get("on_event") is not None, output=options.get("on_output") is not None)
        if options.get("on_progress") is not None:
            self._wanted["progress"] = _options.duration("progress", options.get("progress") or _DEFAULT_PROGRESS)
        elif options.get("progress") is not None:
            raise InvalidError("progress is the period of on_progress, which is not given")
        return self

    def with_updates(self, progress: Duration | None) -> Call:
        period = None if progress is None else _options.duration("progress", progress)
        self._wanted.update(events=True, output=True, progress=period, jobs=False)
        return self

    def callbacks(self) -> list[Callable[[Any], object]]:
        return [callback for callback in self._callbacks.values() if callback is not None]

    def callback(self, update: Update) -> Callable[[Any], object]:
        callback: Callable[[Any], object] = self._callbacks[_CALLBACKS[type(update)]]
        return callback

    def request(self) -> bytes:
        request = {"call": self._name, "words": self._words, **self._wanted}
        try:
            if self._body is not None:
                body = self._body.encode() if isinstance(self._body, str) else self._body
                if len(body) > _MAX_BODY_BYTES:
                    raise InvalidError("the data is larger than the limit of 64 MiB; give stdin as a pathlib.Path")
                request["body"] = b2a_base64(body, newline=False).decode()
            # The operands, and `--hosts`, may hold a target.
            targets = [
                word for word in takewhile("--".__ne__, self._words) if word[:1] != "-" or word[:8] == "--hosts="
            ]
            if any("@" in word for word in targets):
                request["cwd"] = _options.working_directory()
            line = json.dumps(request, ensure_ascii=False).encode() + b"\n"
        except UnicodeEncodeError:
            raise InvalidError("an argument is not valid Unicode; only stdin takes other bytes") from None
        if len(line) > MAX_LINE_BYTES:
            raise InvalidError("the arguments together are larger than the limit of 96 MiB")
        return line

    def read(self, line: bytes) -> Update | None:
        """Takes the next line of the answer. One without its end means that the bridge has gone."""
        if not line.endswith(b"\n"):
            raise self._interruption()
        kind, value = json.loads(line)
        match kind:
            case "event":
                return Event(value)
            case "output":
                return self._output(value)
            case "progress":
                return Progress(value)
            case "job":
                self._jobs.append(Job(value))
            case "item":
                self._items.append(value)
            case "submitted":
                self._run = value
            case "warning":
                warnings.warn(value, stacklevel=5)
            case "error":
                raise _errors.from_json(value)
            case _:
                self.value, self.ended = value, True
        return None

    def run(self) -> Run:
        return Run(self.value, self._jobs)

    def runs(self) -> list[Run]:
        return [Run(item) for item in self._items]

    def hosts(self) -> list[Host]:
        return [Host(item) for item in self._items]

    def _output(self, view: dict[str, Any]) -> Output:
        data, source = a2b_base64(view.pop("data")), (view.pop("id"), view["stream"])
        pending = self._unfinished.pop(source, b"")
        whole = data if view["dropped"] else pending + data
        text, used = codecs.utf_8_decode(whole, "replace", False)
        if used < len(whole):
            self._unfinished[source] = whole[used:]
        return Output(view, data, text)

    def _interruption(self) -> Error:
        kind = InDoubtError if self._name in _CHANGES and self._run is None else DisconnectedError
        error = kind("the client was closed, or its `leasehand bridge` process ended, before the call did")
        error.run = self._run
        return error


def _submitting(options: Mapping[str, Any], known: type, *own: str) -> list[str]:
    """The flags for the options of a call that makes a run, but for those that the call deals with itself."""
    _options.check_names(options, known)
    waiting = _options.Waiting.__annotations__
    if options.get("detach") and any(options.get(name) is not None for name in waiting):
        raise InvalidError("with detach, no callback would be called; give them to follow")
    return flags({name: value for name, value in options.items() if name not in waiting and name not in own})


def _place(hosts: Hosts, name: str, remote: StrPath) -> str:
    chosen = target(hosts)
    # The command would take the first colon outside a range for the end of the target.
    if ":" in re.sub(r"\[[0-9a-zA-Z:]*]", "", chosen):
        raise InvalidError("hosts holds a colon; match it with ?")
    return f"{chosen}:{_options.text(name, remote)}"


def run(hosts: Hosts, argv: Sequence[StrPath] | None, options: Mapping[str, Any]) -> Call:
    if isinstance(argv, str | bytes):
        raise InvalidError("argv is a list, such as ['uname', '-r']; give a command line as shell='...'")
    program = [_options.text("argv", word) for word in argv or ()]
    if bool(program) == (options.get("shell") is not None):
        raise InvalidError("give either argv or shell")
    words, stdin = [target(hosts), *_submitting(options, _options.RunOptions, "stdin")], options.get("stdin")
    if isinstance(stdin, os.PathLike):
        words, stdin = [*words, f"--stdin={path('stdin', stdin)}"], None
    elif not isinstance(stdin, str | bytes | bytearray | None):
        raise TypeError("stdin must be text, bytes or a pathlib.Path")
    return Call("run", [*words, "--", *program], stdin).with_callbacks(options)


def apply(workflow: StrPath | Mapping[str, object], options: Mapping[str, Any], detach: bool = False) -> Call:
    words = _submitting(options, _options.WorkflowOptions if detach else _options.ApplyOptions) + ["--detach"] * detach
    if isinstance(workflow, Mapping):
        file, body = (
            path("workflow", "<workflow>"),
            _options.to_json("the workflow", _options.with_octal_modes(workflow)),
        )
    else:
        file, body = path("workflow", workflow), None
    return Call("apply", [file, *words], body).with_callbacks(options)


def start(runbook: str, options: Mapping[str, Any]) -> Call:
    words = [operand("runbook", runbook), *_submitting(options, _options.StartOptions)]
    return Call("start", words).with_callbacks(options)


def sync(src: StrPath, hosts: Hosts, dest: StrPath, options: Mapping[str, Any]) -> Call:
    words = [path("src", src), _place(hosts, "dest", dest), *_submitting(options, _options.SyncOptions)]
    return Call("sync", words).with_callbacks(options)


def fetch(hosts: Hosts, src: StrPath, dest: StrPath, options: Mapping[str, Any]) -> Call:
    if options.get("on_output") is not None:
        raise InvalidError("a fetch has no output for on_output")
    words = [_place(hosts, "src", src), path("dest", dest), *_submitting(options, _options.FetchOptions)]
    return Call("fetch", words).with_callbacks(options)


def about(name: str, run: Run | str, **options: object) -> Call:
    return Call(name, [run.id if isinstance(run, Run) else operand("run", run), *flags(options)])


def wait(run: Run | str, options: Mapping[str, Any]) -> Call:
    _options.check_names(options, _options.Waiting)
    return about("follow", run).with_callbacks(options)


def hosts(chosen: Hosts, behind: bool) -> Call:
    return Call("hosts", flags({"behind": behind}) + ([] if chosen == "all" else [target(chosen)]))


def runs(options: Mapping[str, Any]) -> Call:
    _options.check_names(options, _options.RunFilter)
    return Call("runs", flags(options))


def emit(tag: str, data: object, key: str | None) -> Call:
    body = None if data is None else _options.to_json("data", data)
    return Call("emit", [*flags({"key": key}), "--", _options.text("tag", tag)], body)


def events(tag: str | None, after: int, follow: bool) -> Call:
    return Call("events", flags({"tag": tag, "after": str(after), "follow": follow}))
