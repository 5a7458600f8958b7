"""The keyword arguments of calls, and how they are spelled as the command line's flags, whose meanings they have."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict

from ._errors import InvalidError
from ._values import Event, Output, Progress

Duration = str | float | timedelta
"""Text such as `1h30m`, or seconds."""
Hosts = str | Sequence[str]
"""A target such as `web-*&env=prod`, or several, of which a host must match one."""
StrPath = str | os.PathLike[str]


class Callbacks(TypedDict, total=False):
    on_event: Callable[[Event], object] | None
    on_output: Callable[[Output], object] | None
    on_progress: Callable[[Progress], object] | None


class Submission(TypedDict, total=False):
    key: str | None
    max_hosts: int | None
    with_parent: bool
    override: str | None


class Waiting(Callbacks, total=False):
    progress: Duration | None


class WorkflowOptions(Submission, total=False):
    inputs: Mapping[str, object] | None
    hosts: Hosts | None
    offline: Literal["skip", "fail"] | None
    delay: Duration | None
    after: str | None


class ApplyOptions(WorkflowOptions, Waiting, total=False):
    budget: str | None


class StartOptions(WorkflowOptions, Waiting, total=False):
    version: int | None
    detach: bool


class JobOptions(Submission, Waiting, total=False):
    user: str | None
    timeout: Duration | None
    retries: int | None
    batch: str | int | None
    max_failures: str | int | None
    wait_online: Duration | None
    offline: Literal["skip", "fail"] | None
    budget: str | None


class RunOptions(JobOptions, total=False):
    shell: str | None
    stdin: str | bytes | os.PathLike[str] | None
    name: str | None
    env: Mapping[str, str] | None
    secrets: Mapping[str, str] | None
    cwd: str | None
    grace: Duration | None
    max_output: str | int | None
    any: bool
    lost_after: Duration | None
    retry_delay: Duration | None
    retry_max_delay: Duration | None
    retry_lost: bool
    lock: str | Sequence[str] | None
    run_lock: str | None
    priority: int | None
    delay: Duration | None
    expire: Duration | None
    after: str | None
    not_during: str | Sequence[str] | None
    only_during: str | Sequence[str] | None
    detach: bool


class FetchOptions(JobOptions, total=False):
    exclude: str | Sequence[str] | None
    follow_unsafe_links: bool


class SyncOptions(FetchOptions, total=False):
    delete: bool
    owner: str | None
    mode: str | int | None
    template: bool
    dry_run: bool
    diff: bool
    keep_modes: bool
    in_place: bool
    checksum: bool
    detach: bool


class RunFilter(TypedDict, total=False):
    state: str | Sequence[str] | None
    schedule: str | None
    rule: str | None
    user: str | None
    host: str | None
    since: Duration | None
    name: str | None
    parent: str | None
    limit: int | None


_DURATIONS = {
    "timeout",
    "grace",
    "wait_online",
    "lost_after",
    "retry_delay",
    "retry_max_delay",
    "delay",
    "expire",
    "since",
}
_LISTS_OF_STEPS = {"stages", "steps", "rescue", "rollback", "on_failure", "always"}
_FLAGS_OF_MAPS = {"env": "env", "secrets": "secret", "inputs": "input"}


def check_names(options: Mapping[str, object], known: type) -> None:
    for name in options.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")


def flags(options: Mapping[str, Any]) -> list[str]:
    """Each value is joined to its flag by `=`, so that none can be taken for a flag itself."""
    words = []
    for name, value in options.items():
        flag = "--" + _FLAGS_OF_MAPS.get(name, name).replace("_", "-")
        if value is None or value is False:
            continue
        if value is True:
            words.append(flag)
        else:
            words.extend(f"{flag}={text}" for text in _texts(name, value))
    return words


def _texts(name: str, value: object) -> Iterable[object]:
    if name in _DURATIONS:
        return [duration(name, value)]
    if name == "hosts":
        return [target(value)]
    if name == "mode":
        return [text(name, mode(value))]
    if name in _FLAGS_OF_MAPS:
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a mapping")
        return [_pair(name, key, entry) for key, entry in value.items() if entry is not None or name != "inputs"]
    if isinstance(value, list | tuple | set | frozenset):
        return [text(name, one) for one in value]
    return [text(name, value)]


def _pair(name: str, key: str, value: object) -> str:
    if "=" in key:
        raise InvalidError(f"{name}: the name {key!r} holds `=`")
    if name == "inputs" and not isinstance(value, str | os.PathLike):
        return f"{key}={to_json(f'inputs[{key!r}]', value)}"
    return f"{key}={text(f'{name}[{key!r}]', value)}"


def text(name: str, value: object) -> str:
    """Refuses what `str` would turn into something that its caller did not mean, such as `None` or `b'x'`."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str | int | float):
        raise TypeError(f"{name} must be text, not {type(value).__name__}")
    return value if isinstance(value, str) else str(value)


def to_json(name: str, value: object) -> str:
    try:
        written = json.dumps(value, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as cause:
        raise InvalidError(f"{name} cannot be written as JSON: {cause}") from None
    # A workflow is read as YAML, which takes these only escaped.
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda found: f"\\u{ord(found[0]):04x}", written)


def mode(value: object) -> object:
    """A number means what it does to `os.chmod`. Flags and files take its octal digits."""
    if not isinstance(value, int):
        return value
    if not 0 <= value <= 0o777:
        raise InvalidError(
            f"mode {value} is 0o{value:o}; write it as 0o644, or with special bits as text, such as '4755'"
        )
    return f"{value:04o}"


def with_octal_modes(part: object) -> object:
    """A copy of a workflow, a stage or a step, in which the `mode` of each `sync` is text."""
    if isinstance(part, list | tuple):
        return [with_octal_modes(one) for one in part]
    if not isinstance(part, Mapping):
        return part
    copy = dict(part)
    for key, value in part.items():
        if _plain(key) in _LISTS_OF_STEPS:
            copy[key] = with_octal_modes(value)
        elif _plain(key) == "sync" and isinstance(value, Mapping):
            copy[key] = {name: mode(entry) if _plain(name) == "mode" else entry for name, entry in value.items()}
    return copy


def _plain(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def duration(name: str, value: object) -> str:
    return value if isinstance(value, str) else f"{milliseconds(name, value)}ms"


def milliseconds(name: str, value: object) -> int:
    """Any time above zero gives at least 1, since zero may mean "never"."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float) or not 0 <= seconds < 1e12:
        raise InvalidError(f"{name} must be a number of seconds from 0, a timedelta, or text such as '30s'")
    return max(round(seconds * 1000), int(seconds > 0))


def target(hosts: object) -> str:
    if isinstance(hosts, Iterable) and not isinstance(hosts, str | bytes):
        hosts = ",".join(text("hosts", one) for one in hosts)
    if not text("hosts", hosts).strip():
        raise InvalidError("hosts is empty; write 'all' for every host")
    return operand("hosts", hosts)


def operand(name: str, value: object) -> str:
    """A word that stands by itself, and must not be taken for a flag."""
    word = text(name, value)
    if word.startswith("-"):
        raise InvalidError(f"{name} cannot begin with `-`, as {word[:60]!r} does")
    return word


def path(name: str, value: object) -> str:
    """An absolute path, since the bridge has a working directory of its own. Links and `..` stay as they are."""
    word = text(name, value)
    if not word:
        raise InvalidError(f"{name} is empty; write '.' for the current directory")
    return word if os.path.isabs(word) else os.path.join(working_directory(), word)


def working_directory() -> str:
    try:
        return os.getcwd()
    except OSError as cause:
        raise InvalidError(f"paths start at the current directory, which cannot be found: {cause}") from None
